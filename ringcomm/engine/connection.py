"""This rank's connection to another: its state, its links, and the flow control between the two.

A sender spends *credit* on each eager message, and gets it back once the message has met its
receive. That bounds the unexpected messages that a receiver holds. With no credit left, the sender
sends an RTS instead, and the data once a CTS or enough credit comes back. Only that message waits.
"""

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from ringcomm.transport import frames
from ringcomm.transport.frames import EAGER, Fields, Frame, Header, Payload
from ringcomm.transport.link import Link

OVERHEAD = 1024
"""The credit that a frame costs besides its payload: no less than what holding one takes."""


class ConnectionState(Enum):
    IDLE = auto()
    DIALLING = auto()
    OPEN = auto()
    DRAINING = auto()
    """The peer is leaving, but some of its links may still have frames to read."""
    SUSPECTED = auto()
    """A link ended without a GOODBYE. The rendezvous server may know why."""
    LEFT = auto()
    LOST = auto()
    CLOSED = auto()
    """This rank's own engine has closed."""


class ConnectionEvent(Enum):
    DIAL = auto()
    ATTACH = auto()
    GOODBYE = auto()
    """A link ended with a GOODBYE frame, or in answer to this rank's own."""
    DRAINED = auto()
    """The last link has ended."""
    HANG_UP = auto()
    """A link ended or broke without a GOODBYE."""
    LEFT_SILENT = auto()
    """The server says that the peer has left, and the peer never sent this rank anything."""
    LEFT_AFTER_SENDING = auto()
    """The same, but it did send something. Its exit is then clean only once its GOODBYE arrives."""
    NO_ANSWER = auto()
    """Dialling failed or a link hung up, and the server has not said that the peer left."""
    LOSS = auto()
    """The server or some rank says that the peer is lost."""
    CLOSE = auto()


TRANSITIONS: dict[ConnectionState, dict[ConnectionEvent, ConnectionState]] = {
    ConnectionState.IDLE: {
        ConnectionEvent.DIAL: ConnectionState.DIALLING,
        ConnectionEvent.ATTACH: ConnectionState.OPEN,
        ConnectionEvent.LEFT_SILENT: ConnectionState.LEFT,
        ConnectionEvent.LEFT_AFTER_SENDING: ConnectionState.LOST,
    },
    ConnectionState.DIALLING: {
        ConnectionEvent.ATTACH: ConnectionState.OPEN,
        ConnectionEvent.LEFT_SILENT: ConnectionState.LEFT,
        ConnectionEvent.LEFT_AFTER_SENDING: ConnectionState.LOST,
        ConnectionEvent.NO_ANSWER: ConnectionState.LOST,
    },
    ConnectionState.OPEN: {
        ConnectionEvent.ATTACH: ConnectionState.OPEN,
        ConnectionEvent.GOODBYE: ConnectionState.DRAINING,
        ConnectionEvent.LEFT_SILENT: ConnectionState.DRAINING,
        ConnectionEvent.HANG_UP: ConnectionState.SUSPECTED,
    },
    ConnectionState.DRAINING: {
        ConnectionEvent.ATTACH: ConnectionState.DRAINING,
        ConnectionEvent.DRAINED: ConnectionState.LEFT,
    },
    ConnectionState.SUSPECTED: {
        ConnectionEvent.LEFT_SILENT: ConnectionState.LEFT,
        ConnectionEvent.LEFT_AFTER_SENDING: ConnectionState.LOST,
        ConnectionEvent.NO_ANSWER: ConnectionState.LOST,
    },
    ConnectionState.LEFT: {},
    ConnectionState.LOST: {},
    ConnectionState.CLOSED: {},
}
"""Whether a peer has left, is lost or is suspected. An event that is not listed changes nothing."""
for _row in TRANSITIONS.values():
    _row |= {
        ConnectionEvent.LOSS: ConnectionState.LOST,
        ConnectionEvent.CLOSE: ConnectionState.CLOSED,
    }


class Connection:
    def __init__(self, rank: int, limit: int, dial: Callable[[int], None]) -> None:
        """`rank` is the peer's in the job, and `limit` the credit that each side starts with."""
        self.rank, self._limit, self._dial = rank, limit, dial
        self.state = ConnectionState.IDLE
        self.gone = False
        """Nothing more will come from the peer, and the reason is known."""
        self.links: list[Link] = []
        self.ring: Link | None = None
        """Its link, if that is in shared memory."""
        self.frames_heard = 0
        self.suspicion = ""
        """Why the peer is lost, if its hang-up is not explained."""
        self.credit = limit
        self.owed = 0
        self.repay_at = self._batch = max(1, limit // 8)
        self.blocked: OrderedDict[tuple[int, int, int], None] = OrderedDict()
        """The messages that wait for a CTS only because there was no credit for them."""
        self._pings = self._pongs = 0
        self.is_drained = False
        """Whether all that the peer had sent when it got the last `ping` has arrived."""
        self.layouts_sent: set[int] = set()
        self.layouts: dict[int, Any] = {}
        """By fingerprint, the descriptions of arrays that the peer has sent."""
        self._backlog: list[Frame] = []
        self._when_linked: list[Callable[[], None]] = []
        self._awaiting_cts: dict[tuple[int, int, int], tuple[Frame, int]] = {}

    def after(self, event: ConnectionEvent) -> ConnectionState | None:
        return TRANSITIONS[self.state].get(event)

    def change(self, event: ConnectionEvent) -> ConnectionState | None:
        """Apply `event`. Returns the new state, or `None` if the event does not apply."""
        if (state := self.after(event)) is None:
            return None
        self.state = state
        if state in (ConnectionState.LEFT, ConnectionState.LOST, ConnectionState.CLOSED):
            self.gone = True
            self._backlog.clear()
            self._when_linked.clear()
            self._awaiting_cts.clear()
            self.blocked.clear()
        # A suspect's other links close too, or their frames would overtake those that were dropped.
        while self.links and (self.gone or state is ConnectionState.SUSPECTED):
            self.ring = None
            self.links.pop().close()
        return state

    def dial(self) -> None:
        if self.change(ConnectionEvent.DIAL):
            self._dial(self.rank)

    def attach(self, link: Link) -> None:
        self.links.append(link)
        self.ring = link if link.transport == "shm" else None
        backlog, self._backlog = self._backlog, []
        for frame in [each for each in backlog if not link.send(each.fields, each.payload, each)]:
            frame.sent()
        while self._when_linked:
            self._when_linked.pop(0)()

    def when_linked(self, callback: Callable[[], None]) -> None:
        if self.links:
            callback()
        elif not self.gone:
            self._when_linked.append(callback)
            self.dial()

    @property
    def unacknowledged(self) -> bool:
        """Whether the peer has yet to say that some message has met its receive."""
        return self.credit < self._limit

    # Sending

    def send(
        self, fields: Fields, payload: Payload = b"", stripe: int = 0, frame: Frame | None = None
    ) -> Frame | None:
        """Send outside flow control. Returns the frame unless it has left. A stripe keeps order."""
        if links := self.links:
            return links[stripe % len(links)].send(fields, payload, frame)
        frame = frame or Frame(fields, payload)
        if not self.gone:
            self._backlog.append(frame)
            self.dial()
        return frame

    def signal(self, kind: int, context: int = 0, call: int = 0, tag: int = 0) -> None:
        """Send a frame that has no payload. As any frame can, it gives back what is owed."""
        owed, self.owed = self.owed, 0
        self.send((kind, context, call, tag, 0, owed))

    def spend(self, length: int) -> int:
        """Pay for a payload, on debt if need be. Returns the credit that its frame gives back."""
        owed, self.owed, self.credit = self.owed, 0, self.credit - length - OVERHEAD
        return owed

    def send_on_credit(
        self, context: int, call: int, tag: int, fingerprint: int, payload: Payload, stripe: int
    ) -> Frame | None:
        """Send a message of a transfer, or else its RTS. Returns the frame unless it has left."""
        if (cost := len(payload) + OVERHEAD) <= self.credit:
            fields = EAGER, context, call, tag, fingerprint, self.owed
            self.credit, self.owed = self.credit - cost, 0
            if links := self.links:
                return links[stripe % len(links)].send(fields, payload)
            return self.send(fields, payload)
        frame = Frame((frames.DATA, context, call, tag, fingerprint, 0), payload)
        self._awaiting_cts[context, call, tag] = frame, stripe
        self.send((frames.RTS, *frame.fields[1:]))
        if cost <= self._limit:
            if not self.blocked:
                self.signal(frames.BLOCKED)
            self.blocked[context, call, tag] = None
        return frame

    def unblock(self) -> None:
        """Credit has come back: send the messages that it pays for, oldest first."""
        while self.blocked:
            frame, _ = self._awaiting_cts[key := next(iter(self.blocked))]
            if len(frame.payload) + OVERHEAD > self.credit:
                self.signal(frames.BLOCKED)
                return
            del self.blocked[key], self._awaiting_cts[key]
            frame.fields = EAGER, *frame.fields[1:5], self.spend(len(frame.payload))
            self._release(frame, 0)  # on the link of its RTS, which it must not overtake

    def cleared(self, key: tuple[int, int, int]) -> None:
        """Take the CTS for the message with that context, call and tag."""
        self.blocked.pop(key, None)
        if waiting := self._awaiting_cts.pop(key, None):
            self._release(*waiting)

    def _release(self, frame: Frame, stripe: int) -> None:
        if not self.send(frame.fields, frame.payload, stripe, frame):
            frame.sent()

    def keep_waiting(self, context: int) -> None:
        """The peer has closed that communicator. Its waiting sends are to fail, not be dropped."""
        for key in [key for key in self.blocked if key[0] == context]:
            del self.blocked[key]

    def withdraw(self, context: int, keeps: Callable[[int], bool]) -> None:
        """Drop the messages of `context` that wait for a CTS, unless it `keeps` their call."""
        for key in [key for key in self._awaiting_cts if key[0] == context and not keeps(key[1])]:
            frame, _ = self._awaiting_cts.pop(key)
            self.blocked.pop(key, None)
            frame.payload = b""  # or stopping its transfer would copy it

    def ping(self) -> None:
        self._pings, self._pongs, self.is_drained = self._pings + 1, 0, False
        self.signal(frames.PING, call=self._pings)

    @property
    def awaits_pong(self) -> bool:
        return bool(self._pings) and not self.is_drained

    def answer_ping(self, number: int) -> None:
        for link in self.links:
            link.send((frames.PONG, 0, number, len(self.links), 0, 0))

    def take_pong(self, number: int, links: int) -> None:
        if number == self._pings:
            self._pongs += 1
            self.is_drained = self._pongs == links

    # Receiving

    def consumed(self, header: Header) -> None:
        """A frame of a transfer is no longer held, so any credit that it cost is owed."""
        if header[0] == EAGER:
            self.owe(header[2] + OVERHEAD)

    def owe(self, credit: int) -> None:
        self.owed += credit
        if self.owed >= self.repay_at:  # no data has gone the other way for a long time
            self.repay()

    def repay(self) -> None:
        """Give back what is owed; or, if nothing is, the next credit as soon as it is."""
        self.repay_at = self._batch if self.owed else 1
        if self.owed:
            self.signal(frames.CREDIT)

    def unplace(self) -> None:
        for link in self.links:
            link.unplace()
