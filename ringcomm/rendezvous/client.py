"""A rank's session with the rendezvous server: requests, notices and heartbeats.

The session outlasts its connection. `sessions` describes how the two ends resume it.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Sequence
from typing import Any, Protocol

from ringcomm.errors import (
    DistributedError,
    PeerLostError,
    ProtocolError,
    RendezvousError,
    printable,
)
from ringcomm.rendezvous import wire
from ringcomm.support import limits
from ringcomm.support.liveness import ProcessWatch
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Message
from ringcomm.transport.service import Tasks

log = logging.getLogger("ringcomm")
_FIRST_PAUSE, _LAST_PAUSE = 0.005, 0.2
_LEAVE_SECONDS = 1.0
_LEFT = "this rank has left its job"


class NoticeHandler(Protocol):
    def notified(self, notice: Message) -> None: ...

    def server_lost(self, reason: str) -> None: ...


class Connection(wire.ControlConnection, Protocol):
    async def receive(self) -> Message:
        """Raises `OSError` once the connection has ended."""


class Client:
    """The protocol, over the connections that a subclass makes. Lives on one loop."""

    def __init__(self, addresses: Sequence[Address], heartbeat_timeout: float) -> None:
        """`addresses` are those of the servers of one state, of which one is active."""
        self._addresses, self._heartbeat_timeout = addresses, heartbeat_timeout
        self.address = addresses[0]
        """Of the server that last answered."""
        self.lost: str | None = None
        """Why the session is over."""
        self.worth_retrying = False
        """Whether the server went away, in which case another may take its place."""
        self.durable = False
        """Whether the server's state outlasts it."""
        self.session: list[Any] = []
        """The member's id and key."""
        self._connection: Connection | None = None
        self._reader: asyncio.Task[Any] | None = None
        self._diallers: dict[asyncio.Task[Any], None] = {}
        self._greetings = 0
        """Unanswered hellos. Each may have made the server drop the present connection."""
        self._troubles: dict[Address, Exception] = {}
        self._opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._requests: dict[int, asyncio.Future[Any]] = {}
        self._kept: dict[int, Message] = {}
        """What may have to be sent again: the unanswered and the unacknowledged."""
        self._ids = itertools.count(1)
        self._received = 0
        self._state_seen: Message = {}
        """Which server last welcomed this client, and how many writes it said were stored."""
        self.heard = 0
        """How many messages have come from the server."""
        self._silence = self._quiet = 0.0
        """Seconds without a sign that the server runs; and without a message from it."""
        self._patience = 1
        self._refusal_is_final = False
        self._neighbour: ProcessWatch | None = None
        """The server's process, if it is another one on this host."""
        self._excluded_as: int | None = None
        self._handler: NoticeHandler | None = None
        self._notices: list[Message] = []
        self.tasks = Tasks()

    # Connections

    def _connect(self, address: Address) -> contextlib.AbstractAsyncContextManager[Connection]:
        raise NotImplementedError

    def _describe(self, connection: Connection) -> Message:
        """More fields for the hello."""
        return {}

    def _welcomed(self, connection: Connection, welcome: Message) -> None:
        """The session goes on over `connection`."""

    def _is_awake(self) -> None:
        """Called at each heartbeat."""

    async def open(self) -> None:
        """Begin the session. Raises `OSError` once each server has been tried in vain."""
        self._start_dialling()
        await self._opened
        self.tasks.start(self._send_heartbeats)

    def _start_dialling(self) -> None:
        """Try all servers at once, since one that is frozen takes a connection and says nothing."""
        if not (self._diallers or self.lost):
            self._troubles = {}
            for address in self._addresses:
                if task := self.tasks.start(self._keep_dialling, address):
                    self._diallers[task] = None

    def _stop_dialling(self) -> None:
        diallers, self._diallers = self._diallers, {}
        for task in diallers:
            if task is not asyncio.current_task():
                task.cancel()

    async def _keep_dialling(self, address: Address) -> None:
        """Once a server has welcomed this client, the same task reads from it."""
        pause = _FIRST_PAUSE
        while asyncio.current_task() in self._diallers:
            try:
                async with (
                    asyncio.timeout(limits.HANDSHAKE_SECONDS) as handshake,
                    self._connect(address) as connection,
                ):
                    welcome = await self._greet(connection)
                    handshake.reschedule(None)
                    self._resume(address, connection, welcome)
                    await self._read(connection)
                    return
            except (OSError, DistributedError) as error:
                self._failed_to_dial(address, error)
            if not self.lost:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LAST_PAUSE)

    def _failed_to_dial(self, address: Address, error: Exception) -> None:
        self._troubles[address] = error
        is_for_good = isinstance(error, DistributedError)
        if not self._opened.done() and (is_for_good or len(self._troubles) == len(self._addresses)):
            self._opened.set_exception(error)
            self._stop_dialling()
        elif self._refusal_is_final and isinstance(error, ConnectionRefusedError):
            self.server_gone("is gone: nothing listens there any more")

    async def _greet(self, connection: Connection) -> Message:
        hello = {"do": "hello", "heartbeat_timeout": self._heartbeat_timeout}
        resuming = {"session": self.session, "ack": self._received} if self.session else {}
        connection.send(hello | resuming | self._state_seen | self._describe(connection))
        self._greetings += 1
        try:
            answer = await connection.receive()
        finally:
            self._greetings -= 1
        match answer:
            case {"notice": "welcome", "session": [_, _], "received": int(), "answered": list()}:
                return answer
            case {"notice": "standby"}:
                raise ConnectionError("it is standing by")
            case {"notice": "closed", "text": str(text)}:
                self.server_gone(text)
                raise ConnectionError(text)
        raise ProtocolError("a message from the server cannot be read")

    def _resume(self, address: Address, connection: Connection, welcome: Message) -> None:
        self._stop_dialling()
        self._hang_up()
        if self.session:
            log.info("resumed the session with the rendezvous server at %s", address)
        if address != self.address:
            self._patience = 1
        self._connection, self._reader = connection, asyncio.current_task()
        self.address, self.session = address, welcome["session"]
        self.durable = bool(welcome.get("durable"))
        self._state_seen = {name: welcome.get(name) for name in ("instance", "stored")}
        self._silence = self._quiet = 0.0
        answered = set(welcome["answered"])
        for id, message in self._kept.items():
            if id > welcome["received"] and id not in answered:
                self._transmit(message)
        self._welcomed(connection, welcome)
        if not self._opened.done():
            self._opened.set_result(None)

    async def _read(self, connection: Connection) -> None:
        try:
            while self._connection is connection:
                self.receive(await connection.receive())
        except OSError as error:
            log.info("reconnecting to the rendezvous server at %s: %s", self.address, error)
            self._hang_up()
            self._start_dialling()
        except ProtocolError as error:
            self.server_gone(f"is gone: {error}")

    def _hang_up(self) -> None:
        if self._reader and self._reader is not asyncio.current_task():
            self._reader.cancel()
        self._connection = self._reader = None
        if not self._refusal_is_final:  # or else the same process serves, and may hold the GIL
            self._neighbour = None

    # Messages

    def set_handler(self, handler: NoticeHandler | None) -> None:
        """Notices are queued while there is no handler, as between a roster and its generation."""
        self._handler = handler
        while handler and self._notices:
            handler.notified(self._notices.pop(0))
        if handler and self.lost:
            handler.server_lost(self.lost)

    def _transmit(self, message: Message) -> None:
        if self._connection:
            self._connection.send(message | {"ack": self._received})

    def send(self, verb: str, /, **fields: Any) -> int:
        """Returns the message's number."""
        id = next(self._ids)
        if not self.lost:
            self._kept[id] = message = {"do": verb, "id": id, **fields}
            self._transmit(message)
        return id

    async def request(self, do: str, /, **fields: Any) -> Any:
        if self.lost:
            raise self._error()
        id = self.send(do, **fields)
        self._requests[id] = future = asyncio.get_running_loop().create_future()
        try:
            return await future
        finally:
            if self._requests.pop(id, None) and do == "store":
                self.send("cancel", request=id)

    async def request_roster(self, verb: str, timeout: float, **fields: Any) -> Message:
        """Join or regroup. The server decides whether that has timed out, so both ends agree."""
        timer = asyncio.get_running_loop().call_later(timeout, self.send, "expire")
        try:
            roster: Message = await self.request(verb, **fields)
            return roster
        finally:
            timer.cancel()

    def receive(self, message: Message) -> None:
        self._silence = self._quiet = 0.0
        self.heard += 1
        self._state_seen["stored"] = message.get("stored")
        if self._diallers and not self._greetings:
            self._stop_dialling()
        if type(number := message.get("n")) is int:
            if number <= self._received:
                return
            self._received = number
        match message:
            case {"notice": "heartbeat", "received": int(received)}:
                self._patience = 1
                self._kept = {
                    id: kept
                    for id, kept in self._kept.items()
                    if id > received or id in self._requests
                }
            case {"notice": "closed", "text": str(text)}:
                self.server_gone(text)
            case {"notice": "ping"}:
                self.send("pong")
            case {"notice": str(kind)}:
                self._notices.append(message)
                self.set_handler(self._handler)
                if kind == "evicted":
                    self.lose(f"this rank was evicted from its job: it {message.get('text')}")
                elif kind == "excluded":
                    self._excluded_as = message["rank"]
                    self.lose(f"rank {message['rank']} {message['text']}")
            case {"id": int(id)}:
                self._patience = 1
                request, future = self._kept.pop(id, {}), self._requests.pop(id, None)
                if future and not future.done():
                    self._settle(future, message)
                if request.get("do") == "leave":  # the server hangs up next, and that is no reset
                    self.lose(_LEFT)
            case _:
                raise ProtocolError("a message from the server cannot be read")

    def _settle(self, future: asyncio.Future[Any], reply: Message) -> None:
        match reply:
            case {"error": str(text), "lost": int(rank)}:
                future.set_exception(PeerLostError(printable(text), ranks=[rank]))
            case {"error": str(text), "limit": True}:
                future.set_exception(ValueError(printable(text)))
            case {"error": str(text)}:
                self.worth_retrying = bool(reply.get("retry"))
                future.set_exception(RendezvousError(printable(text)))
            case {"value": {"nonce": _} as roster}:
                self._handler = None  # what follows is for the generation that is not built yet
                future.set_result(roster)
            case _:
                future.set_result(reply.get("value"))

    async def _send_heartbeats(self) -> None:
        interval = wire.heartbeat_interval(self._heartbeat_timeout)
        while not self.lost:
            heard = self.heard
            passed = await wire.tick(interval)
            self._silence += passed  # read only now: a message may have reset it meanwhile
            self._quiet += passed
            if self._neighbour and self.heard != heard:
                self._neighbour.reset()
            elif self._neighbour and self._neighbour.has_run():
                self._silence = 0.0
            self._transmit({"do": "heartbeat"})
            self._is_awake()
            if self._silence > self._heartbeat_timeout:
                self._transmit({"do": "abandon"})  # if the server wakes, it learns of its fault
                trouble = self._troubles.get(self.address) if self._diallers else None
                why = f" ({trouble})" if str(trouble or "") else ""
                self.server_gone(f"has not answered for {self._heartbeat_timeout:g} s{why}")
            elif self._quiet > 2.5 * interval * self._patience and not self._diallers:
                # The connection may be dead at one end only. Or it carries a long message, which
                # would start again on a new one, so each time it gets twice as long.
                self._patience *= 2
                self._start_dialling()

    # The end

    async def leave(self, timeout: float, **fields: Any) -> None:
        """Unless the server hears this, it takes the rank for lost. So wait out a resumption."""
        loop = asyncio.get_running_loop()
        asking = loop.create_task(self.request("leave", **fields))
        deadline = loop.time() + timeout
        try:
            while not asking.done() and loop.time() < deadline:
                sent_on = self._connection
                await asyncio.wait([asking], timeout=_LEAVE_SECONDS)
                has_arrived = sent_on and sent_on is self._connection and not self._greetings
                if has_arrived and not self.durable:
                    break
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    def server_gone(self, how: str) -> None:
        self.worth_retrying = True
        self.lose(f"the rendezvous server at {self.address} {how}")

    def lose(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = printable(reason)
        self._kept.clear()
        self._stop_dialling()
        self._hang_up()
        self.set_handler(self._handler)
        while self._requests:
            future = self._requests.popitem()[1]
            if not future.done():
                future.set_exception(self._error())

    def _error(self) -> Exception:
        if self._excluded_as is None:
            return RendezvousError(self.lost)
        return PeerLostError(self.lost or "", ranks=[self._excluded_as])

    async def close(self) -> None:
        self._handler = None
        self._transmit({"do": "quit"})
        self.lose(_LEFT)
        await self.tasks.close()
