"""This rank's connection to another: its state, its links, and the flow control between the two.

A sender spends *credit* on each eager message, and gets it back once the message has met its
receive. That bounds the unexpected messages that a receiver holds. With no credit left, the sender
sends an RTS instead, and the data once a CTS or enough credit comes back. Only that message waits.

An RTS may carry a CMA descriptor. The receiver then reads the data in place, and answers with FIN.
"""

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from ringcomm.support.system import monotonic, yield_cpu
from ringcomm.transport import frames
from ringcomm.transport.frames import NOTHING, Frame, Payload, pack_header
from ringcomm.transport.link import Link

INLINE_SPIN = 0.0002
"""How long a call spins on the one flag or link that it needs, before it polls everything."""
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
        self.frames_heard = 0
        self.suspicion = ""
        """Why the peer is lost, if its hang-up is not explained."""
        self.credit = limit
        self._owed = 0
        self._repay_at = self._batch = max(1, limit // 8)
        self.blocked: OrderedDict[tuple[int, int, int], None] = OrderedDict()
        """The messages that wait for a CTS only because there was no credit for them."""
        self._pings = self._pongs = 0
        self.is_drained = False
        """Whether all that the peer had sent when it got the last `ping` has arrived."""
        self._backlog: list[Frame] = []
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
            self._awaiting_cts.clear()
            self.blocked.clear()
        # A suspect's other links close too, or their frames would overtake those that were dropped.
        while self.links and (self.gone or state is ConnectionState.SUSPECTED):
            self.links.pop().close()
        return state

    def dial(self) -> None:
        if self.change(ConnectionEvent.DIAL):
            self._dial(self.rank)

    def attach(self, link: Link) -> None:
        self.links.append(link)
        backlog, self._backlog = self._backlog, []
        for frame in [frame for frame in backlog if link.send(frame)]:
            frame.sent()

    @property
    def unacknowledged(self) -> bool:
        """Whether the peer has yet to say that some message has met its receive."""
        return self.credit < self._limit

    # Sending

    def send(self, frame: Frame, stripe: int = 0) -> bool:
        """Send outside flow control. True if the frame has left. One stripe keeps its order."""
        if links := self.links:
            return links[stripe % len(links)].send(frame)
        if not self.gone:
            self._backlog.append(frame)
            self.dial()
        return False

    def spend(self, frame: Frame) -> bool:
        """Pay for an eager frame, if there is the credit. The frame then also repays the peer."""
        cost = len(frame.payload) + OVERHEAD
        if cost > self.credit:
            return False
        self.credit -= cost
        frame.credit, self._owed = self._owed, 0
        return True

    def send_on_debt(self, frame: Frame) -> None:
        """Send a frame that cannot wait. If there is no credit for it, later ones wait longer."""
        self.credit -= len(frame.payload) + OVERHEAD
        self.send(frame)

    def send_direct(
        self, kind: int, context: int, call: int, tag: int, fingerprint: int, payload: Payload
    ) -> bool:
        """`spend` and `send` a short frame without making a `Frame`, if the link allows that."""
        length, links = len(payload), self.links
        if not links or length > links[0].direct_limit or length + OVERHEAD > self.credit:
            return False
        header = pack_header(kind, 0, length, context, call, tag, fingerprint, self._owed, 0)
        self.credit, self._owed = self.credit - length - OVERHEAD, 0
        links[0].write_whole(header, payload)
        return True

    def request_to_send(self, frame: Frame, stripe: int, descriptor: memoryview = NOTHING) -> None:
        key = frame.context, frame.call, frame.tag
        self._awaiting_cts[key] = frame, stripe
        self.send(Frame(frames.RTS, *key, frame.fingerprint, descriptor))
        if not descriptor and len(frame.payload) + OVERHEAD <= self._limit:
            if not self.blocked:
                self.send(Frame(frames.BLOCKED))
            self.blocked[key] = None

    def unblock(self) -> None:
        """Credit has come back: send the messages that it pays for, oldest first."""
        while self.blocked:
            frame, _ = self._awaiting_cts[key := next(iter(self.blocked))]
            if not self.spend(frame):
                self.send(Frame(frames.BLOCKED))
                return
            del self.blocked[key], self._awaiting_cts[key]
            if self.send(frame):  # on the link of its RTS, which it must not overtake
                frame.sent()

    def keep_waiting(self, context: int) -> None:
        """The peer has closed that communicator. Its waiting sends are to fail, not be dropped."""
        for key in [key for key in self.blocked if key[0] == context]:
            del self.blocked[key]

    def answered(self, answer: Frame) -> None:
        """Take the CTS or FIN for an earlier RTS."""
        self.blocked.pop(key := (answer.context, answer.call, answer.tag), None)
        if waiting := self._awaiting_cts.pop(key, None):
            frame, stripe = waiting
            frame.kind = frames.DATA
            if answer.kind == frames.FIN or self.send(frame, stripe):
                frame.sent()

    def withdraw(self, context: int, keeps: Callable[[int], bool]) -> None:
        """Drop the messages of `context` that wait for a CTS, unless it `keeps` their call."""
        for key in [key for key in self._awaiting_cts if key[0] == context and not keeps(key[1])]:
            frame, _ = self._awaiting_cts.pop(key)
            self.blocked.pop(key, None)
            frame.payload = NOTHING  # or stopping its transfer would copy it

    def ping(self) -> None:
        self._pings, self._pongs, self.is_drained = self._pings + 1, 0, False
        self.send(Frame(frames.PING, call=self._pings))

    def answer_ping(self, ping: Frame) -> None:
        for link in self.links:
            link.send(Frame(frames.PONG, 0, ping.call, len(self.links)))

    def take_pong(self, pong: Frame) -> None:
        if pong.call == self._pings:
            self._pongs += 1
            self.is_drained = self._pongs == pong.tag

    # Receiving

    def accept(self, rts: Frame, target: memoryview | None) -> bool:
        """Read the data of `rts` into `target` by CMA and return True; or else ask for it."""
        key = rts.context, rts.call, rts.tag
        links = self.links
        if rts.payload and target and links and links[0].read(rts.payload, np.asarray(target)):
            self.send(Frame(frames.FIN, *key))
            return True
        owed, self._owed = self._owed, 0
        self.send(Frame(frames.CTS, *key, credit=owed))
        return False

    def consumed(self, frame: Frame) -> None:
        """A frame from the peer is no longer held, so the credit that it cost is owed."""
        if frame.kind in frames.ON_CREDIT:
            self.owe(len(frame.payload) + OVERHEAD)

    def owe(self, credit: int) -> None:
        self._owed += credit
        if self._owed >= self._repay_at:  # no data has gone the other way for a long time
            self.repay()

    def repay(self) -> None:
        """Give back what is owed; or, if nothing is, the next credit as soon as it is."""
        owed, self._owed = self._owed, 0
        self._repay_at = self._batch if owed else 1
        if owed:
            self.send(Frame(frames.CREDIT, credit=owed))

    def pull_direct(
        self, wanted: frames.Expected, start: bytes, yield_after: float
    ) -> memoryview | None:
        """As `pull`, for a frame that `Link.receive_if` takes. Returns the payload after `start`.

        Any other frame is delivered as usual, and so is this one if messages wait for its credit.
        """
        link, since = self.links[0], 0.0
        while not self.blocked:
            try:
                if not (got := link.receive_if(wanted, start)):
                    break
            except BlockingIOError:
                now = monotonic()
                if (waited := now - (since := since or now)) > INLINE_SPIN:
                    return None
                if waited >= yield_after:
                    yield_cpu()
                continue
            self.frames_heard += 1
            self.credit += got[0]
            self.owe(wanted[2] + OVERHEAD)
            return got[1]
        link.deliver(link.receive())
        return None

    def pull(
        self, kind: int, context: int, call: int, tag: int, yield_after: float
    ) -> Frame | None:
        """Spin briefly on the first link for one frame, which is quicker than polling them all.

        The caller must pass what this returns to `pulled`. Any other frame is delivered as usual.
        """
        links, start = self.links, 0.0
        while links:
            link = links[0]
            if (not link.has_input or link.has_input()) and (frame := link.receive()):
                if (frame.kind, frame.context, frame.call, frame.tag) == (kind, context, call, tag):
                    return frame
                link.deliver(frame)
                break
            now = monotonic()
            if (waited := now - (start := start or now)) > INLINE_SPIN:
                break
            if waited >= yield_after:
                yield_cpu()
        return None

    def pulled(self, frame: Frame, used: bool) -> None:
        """The caller has `used` a frame that it pulled, or else leaves it to be delivered."""
        link = self.links[0]
        if used:
            self.frames_heard += 1
            self.credit += frame.credit
        link.deliver(None if used else frame)
        if used:
            self.owe(len(frame.payload) + OVERHEAD)
            if self.blocked and frame.credit:
                self.unblock()

    def unplace(self) -> None:
        for link in self.links:
            link.unplace()
