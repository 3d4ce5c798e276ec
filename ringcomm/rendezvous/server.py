"""The rendezvous server: sockets and a clock around its sessions and its state."""

import asyncio
import dataclasses
import errno
import os
import socket
from typing import Self

from ringcomm.config import Tls
from ringcomm.config.checks import check_range, check_token
from ringcomm.errors import NotInitializedError, ProtocolError, RendezvousError
from ringcomm.rendezvous import commands, presence, watchdog, wire
from ringcomm.rendezvous.keeper import Keeper
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.sessions import Server
from ringcomm.rendezvous.state import ServerState
from ringcomm.support import liveness
from ringcomm.transport.address import Address, is_wildcard
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.interface import is_mine
from ringcomm.transport.listener import Listener, bind_tcp
from ringcomm.transport.service import ServiceLoop, Tasks

_TICK = 0.1
_LINGER = 1.0
"""Seconds for which a closing connection may go on sending what is queued."""
_FIRST_CHECK, _LAST_CHECK = 0.005, 0.1
"""The range of the pauses between checks on a member that has no connection."""
_TRIAL_PATIENCE = 20
StateLocation = str | os.PathLike[str]


class SocketServer(Server):
    """Serves on the running loop."""

    def __init__(
        self, sock: socket.socket, credentials: Credentials, keeper: Keeper | None = None
    ) -> None:
        self.address = Address(*sock.getsockname()[:2])
        super().__init__(ServerState(self.address.host if is_wildcard(self.address.host) else None))
        self._keeper, self._is_closing = keeper, False
        self._writers: set[asyncio.Task[None]] = set()
        self._checked: set[Member] = set()
        self._watch = watchdog.ClientWatch(self._member, self.key_of, self._vouch_for)
        visitors = {liveness.MAGIC: self._watch.serve_stand_in}
        credentials = dataclasses.replace(credentials, visitors=visitors)
        self._listener = Listener(sock, credentials, self._serve)
        self._tasks = Tasks()
        self._tasks.start(self._keep_time)

    @classmethod
    async def start(
        cls, address: Address, credentials: Credentials, state: StateLocation | None = None
    ) -> "SocketServer":
        keeper = None if state is None else Keeper(state, credentials.tls)
        try:
            found = await address.resolve()
            family, target = next((each for each in found if is_mine(each[1][0])), found[0])
            credentials.check_may_listen(target[0])
            server = cls(bind_tcp(family, target, wire.tune), credentials, keeper)
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            reason = f"port {address.port} is already in use" if in_use else error
            raise RendezvousError(f"cannot host the rendezvous at {address}: {reason}") from error
        if keeper:
            try:
                await keeper.start(server, server._check_on_all)
            except BaseException:
                await server.close()
                raise
            server._tasks.start(keeper.run)
        return server

    @property
    def is_active(self) -> bool:
        return not self._is_closing and (not self._keeper or self._keeper.is_active)

    def changed(self) -> None:
        if self._keeper:
            self._keeper.changed.set()

    def _member(self, id: int) -> Member | None:
        return self.state.members.get(id)

    def _vouch_for(self, id: int) -> None:
        if self.is_active:
            self.apply(commands.Alive(id))

    async def _keep_time(self) -> None:
        while True:
            seconds = await wire.tick(_TICK)
            if self.is_active:
                self._watch.check_neighbours()
                self.apply(commands.Tick(seconds))

    async def _serve(self, channel: Channel, first: Message) -> bool:
        if not self.is_active:
            await channel.send({"notice": "standby"})
            return False
        if first.get("do") == "watchdog":
            await self._watch.serve(channel, first)
            return False
        queue = wire.SendQueue(channel)
        watch = self._watch.offer(channel, first)
        member = self.accept(queue, first, watch=watch, port=channel.sock.getpeername()[1])
        writer = asyncio.create_task(queue.drain())
        self._writers.add(writer)
        tasks = [writer]
        try:
            if member is not None:
                self._watch.add(member, watch, first)
                tasks.append(asyncio.create_task(self._read(channel, member, queue)))
            await queue.closed.wait()
            await asyncio.wait([writer], timeout=_LINGER)
        finally:
            self._writers.remove(writer)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return False

    async def _read(self, channel: Channel, id: int, queue: wire.SendQueue) -> None:
        untried = self._member(id)
        try:
            while True:
                self.receive(id, queue, await channel.receive())
                if untried and untried.info:
                    self._tasks.start(self._try_listener, untried)
                    untried = None
        except ProtocolError:
            if self.connections.get(id) is queue:
                self.apply(commands.Disconnect(id))
        finally:
            is_cut_off = self.interrupt(id, queue)
            process = None if id in self.connections else self._watch.remove(id)
            if is_cut_off:
                self._tasks.start(self._check_on, id, process)

    async def _try_listener(self, member: Member) -> None:
        """Learn whether a refusal would show its death. A firewall or a NAT may refuse always."""
        if member.hidden or presence.is_here(info := member.info):
            return
        is_refused = await presence.is_listening(info, _TRIAL_PATIENCE) is False
        if is_refused and member.info is info and member.id in self.connections:
            self.apply(commands.Hidden(member.id))

    def _check_on_all(self) -> None:
        for id in self.state.members:
            self._tasks.start(self._check_on, id)

    async def _check_on(self, id: int, process: liveness.ProcessWatch | None = None) -> None:
        """Until a member resumes, keep asking whether it lives. Only silence takes the timeout.

        If its `process` runs and its listener is mute, it is only too busy to resume.
        """
        if not (member := self.out_of_reach(id)) or member in self._checked:
            return
        self._checked.add(member)
        try:
            pause, tries = _FIRST_CHECK, 0
            while self.is_active and self.out_of_reach(id) is member:
                info, tries = member.info, tries + 1
                listens = None if member.hidden else await presence.is_listening(info, tries)
                if self.is_active and self.out_of_reach(id) is member and member.info is info:
                    if listens is False:
                        self.apply(commands.Disconnect(id))
                    elif listens is None and tries > 1:
                        self.apply(commands.Unreachable(id))
                if process and await presence.is_mute(info) and process.has_run():
                    self._vouch_for(id)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LAST_CHECK)
        finally:
            self._checked.remove(member)

    async def close(self) -> None:
        """With a stored state the jobs go on, for the next server to take up."""
        self._is_closing = True
        await self._tasks.close()
        if self._keeper:
            await self._keeper.stand_by()
        else:
            self.apply(commands.ShutDown())
            self.hang_up("is gone: it has closed")
        if self._writers:
            await asyncio.wait(self._writers, timeout=_LINGER)
        await self._listener.close()
        self._watch.close()


class RendezvousServer:
    """Lets the ranks of any number of jobs find each other. Use `async with`, or `with`.

    It runs on a thread of its own, so it goes on serving while its host's loop is busy. Listening
    beyond loopback takes a `token`, or `insecure=True`. `tls` is by default that of the variables
    `RINGCOMM_TLS_CERT`, `RINGCOMM_TLS_KEY` and `RINGCOMM_TLS_CA`.

    With a `state`, which is an SQLite file or `etcd://HOST:PORT/PREFIX`, its jobs outlast it.
    Entering raises `RendezvousError` if that state is damaged, foreign or of a newer format.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool = False,
        state: StateLocation | None = None,
    ) -> None:
        check_range("port", port, 0, 65535)
        check_token(token)
        self._wanted = Address(host.removeprefix("[").removesuffix("]") or "0.0.0.0", port)
        self._credentials = Credentials(token, tls or Tls.from_environment(), insecure)
        self._state = state
        self._running: tuple[ServiceLoop, SocketServer] | None = None

    @property
    def address(self) -> str:
        """`host:port`, for `connect`."""
        if not self._running:
            raise NotInitializedError("the server is not running: enter it with `async with`")
        return str(self._running[1].address)

    def __enter__(self) -> Self:
        if self._running:
            raise RendezvousError("the server is running already")
        thread = ServiceLoop("ringcomm-server")
        try:
            starting = SocketServer.start(self._wanted, self._credentials, self._state)
            service = thread.submit(starting).result()
        except BaseException:
            thread.stop()
            raise
        self._running = thread, service
        return self

    def __exit__(self, *exception: object) -> None:
        if self._running:
            (thread, service), self._running = self._running, None
            try:
                thread.submit(service.close()).result()
            finally:
                thread.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()
