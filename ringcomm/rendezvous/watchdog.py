"""Signs of life from a process that sends no heartbeat, because compiled code holds its GIL.

Both ends of a control connection need them, since a rank may host the server. An end on the same
host asks the kernel whether the other process runs. Otherwise the two open a second connection, and
each hands it to its *watchdog*: a small child process that writes to it for as long as its parent
runs. So a stopped process and a cut-off host still fall silent.

A rank cannot replace a lost connection while it holds the GIL. Its watchdog then dials the servers
for it, and proves the session's key.
"""

import contextlib
import hmac
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ringcomm.errors import AuthenticationError, ProtocolError
from ringcomm.rendezvous import wire
from ringcomm.support import liveness, processes, system
from ringcomm.support.liveness import ProcessWatch
from ringcomm.transport.address import Address, is_loopback
from ringcomm.transport.channel import Channel, Message

if TYPE_CHECKING:
    from ringcomm.rendezvous.member import Member

log = logging.getLogger("ringcomm")
_HAND_OVER_SECONDS = 5.0
_MANY_REMOTE = 100
"""With this many clients of two connections each, a default limit on descriptors is near."""


def process_table() -> str | None:
    """On one host, equal for the processes that can watch each other directly."""
    namespace = liveness.process_namespace()
    return namespace and f"{system.boot_id()}/{namespace}"


class Watchdog:
    """Its process starts with its first task, and ends with `close` or with this one."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._has_warned = False
        self._variables: dict[str, str] = {}

    def stand_in(self, session: list[Any], servers: Sequence[Address], interval: float) -> None:
        """Have it dial the servers whenever `is_awake` has not been called for an interval."""
        id, key = session
        self._variables[liveness.SESSION_VARIABLE] = json.dumps([interval, id, key.hex(), servers])
        self.add(None, interval)

    def is_awake(self) -> None:
        if self._running:
            with contextlib.suppress(OSError):  # this never blocks
                os.write(self._running[1].fileno(), liveness.INTERVAL.pack(0))

    def add(self, channel: Channel | None, interval: float) -> None:
        """From here on the channel carries no messages, and only single bytes beneath any TLS."""
        try:
            self._running = self._running or _start(self._variables)
            if channel:
                liveness.hand_over(self._running[1], channel.sock.fileno(), interval)
        except OSError as error:
            if system.HAS_SENDMSG and not self._has_warned:
                text = (
                    "there is no watchdog, so holding the GIL for heartbeat_timeout is a loss: %s"
                )
                log.warning(text, error)
            self._has_warned = True

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.kill()
            process.wait()


def _start(variables: dict[str, str]) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    if not (system.HAS_SENDMSG and sys.executable) or hasattr(sys, "frozen"):
        raise OSError("this Python cannot start another and hand it a socket")
    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(system.private(ours)).settimeout(_HAND_OVER_SECONDS)
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", liveness.__file__, str(os.getpid())],
            env=os.environ | variables,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        on_failure.pop_all()
    return process, ours


async def listen(channel: Channel, alive: Callable[[], object]) -> None:
    """Call `alive` whenever the other end's watchdog writes, until the connection ends."""
    with contextlib.suppress(OSError):
        while await channel.retry(socket.socket.recv, channel.sock, 4096):
            alive()


def disconnect(channel: Channel) -> None:
    """End the connection, though a watchdog holds it too."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(channel.sock, socket.SHUT_RDWR)


class ClientWatch:
    """The server's end. It calls `alive` with the id of a member whose process is seen to run."""

    def __init__(
        self,
        member: Callable[[int], "Member | None"],
        key: Callable[[int], bytes | None],
        alive: Callable[[int], object],
    ) -> None:
        self._member, self._key, self._alive = member, key, alive
        self._table, self._watchdog = process_table(), Watchdog()
        self._neighbours: dict[int, ProcessWatch] = {}
        self._remote: dict[int, Channel | None] = {}
        """The members on other hosts, each with its second connection once that is open."""

    def offer(self, channel: Channel, hello: Message) -> int | str | None:
        """How the two are to watch each other: by this process's id, or by `"watchdog"`."""
        ip, port = channel.sock.getpeername()[:2]
        # Hosts that were cloned from one snapshot share a table, but not an address.
        here = self._table if is_loopback(ip) or ip == channel.sock.getsockname()[0] else None
        match hello.get("process"):
            case [str(table), pid, _] if (table, pid) == (here, os.getpid()):
                return None
            # Another port shows a proxy, which can fail while both processes run.
            case [str(table), int(), own_port] if (table, own_port) == (here, port):
                return os.getpid()
            case [_, _, _]:
                return "watchdog"
        return None

    def add(self, id: int, offer: int | str | None, hello: Message) -> None:
        self.remove(id)
        if isinstance(offer, int):
            self._neighbours[id] = ProcessWatch(hello["process"][1])
        elif offer:
            self._remote[id] = None
            if len(self._remote) == _MANY_REMOTE:
                processes.raise_descriptor_limit()

    def remove(self, id: int) -> ProcessWatch | None:
        """Returns the watch on a member of this host."""
        if channel := self._remote.pop(id, None):
            disconnect(channel)
        return self._neighbours.pop(id, None)

    def check_neighbours(self) -> None:
        """Look at those on this host whose heartbeat is overdue."""
        for id, watch in self._neighbours.items():
            member = self._member(id)
            if not member or member.silence <= wire.heartbeat_interval(member.heartbeat_timeout):
                watch.reset()
            elif watch.has_run():
                self._alive(id)

    async def serve(self, channel: Channel, request: Message) -> None:
        """Serve a member's second connection."""
        id = request.get("member")
        if type(id) is not int or self._remote.get(id, True) or not (member := self._member(id)):
            raise ProtocolError("a watchdog's connection is for no member that needs one")
        self._remote[id] = channel
        try:
            await channel.send({})
            self._watchdog.add(channel, wire.heartbeat_interval(member.heartbeat_timeout))
            await listen(channel, lambda: self._alive(id))
        finally:
            disconnect(channel)

    async def serve_stand_in(self, channel: Channel, nonce: bytes) -> None:
        """Hear from the watchdog of a rank that holds the GIL. It always ends the connection."""
        id, proof = liveness.MEMBER.unpack(await channel.read(liveness.MEMBER.size))
        if not ((key := self._key(id)) and hmac.compare_digest(proof, liveness.proof(key, nonce))):
            raise AuthenticationError("it is a watchdog of no session here")
        self._alive(id)
        raise ConnectionAbortedError("it is a watchdog, and has vouched for its busy rank")

    def close(self) -> None:
        self._watchdog.close()
