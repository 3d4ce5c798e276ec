"""Another rank, as the engine sees it: its links, and the flow control between the two.

A sender spends *credit* on each message, and gets it back once the message has met its receive.
So no more than the limit is ever held early. With no credit left it only *offers* a message, and
sends it when invited: that one message waits for its receive, while all others still flow.

An offer may come with a ticket, by which a neighbour reads the message where it lies.
"""

from typing import TYPE_CHECKING

import msgpack
import numpy as np

from ringcomm.engine import kinds
from ringcomm.engine.faults import Fault
from ringcomm.engine.mailbox import Letter
from ringcomm.errors import ProtocolError
from ringcomm.support.arrays import Layout
from ringcomm.transport.frames import NOTHING, Frame
from ringcomm.transport.link import Link

if TYPE_CHECKING:
    from ringcomm.engine.core import Engine

_OVERHEAD = 512  # about what holding a frame costs besides its payload


class Peer:
    def __init__(self, engine: "Engine", rank: int) -> None:
        self.engine, self.rank = engine, rank
        self.links: list[Link] = []
        self.dialling = False
        self.leaving = False
        """It has said goodbye, though some of its links may still have frames to read."""
        self.severed = False
        """It has no link, and will get none."""
        self.gone = False
        """It is severed, and known to have left or to be lost."""
        self.frames_heard = 0
        self._backlog: list[Frame] = []
        self._offered: dict[tuple[int, int, int], tuple[Frame, int]] = {}
        self._invitations: set[tuple[int, int, int]] = set()
        self._credit = engine.settings.early_limit
        self._owed = 0
        self._repay_at = max(1, engine.settings.early_limit // 8)

    @property
    def holds_credit(self) -> bool:
        """It has been sent a message, and has not yet said that the message met its receive."""
        return self._credit < self.engine.settings.early_limit

    # Links

    def dial(self) -> None:
        if not (self.links or self.dialling or self.severed or self.rank == self.engine.rank):
            self.dialling = True
            self.engine.observer.dial(self.rank)

    def attach(self, link: Link) -> None:
        self.links.append(link)
        self.dialling = False
        backlog, self._backlog = self._backlog, []
        for frame in [frame for frame in backlog if link.send(frame)]:
            frame.left()

    def unplace(self) -> None:
        for link in self.links:
            link.unplace()

    def cut_off(self) -> None:
        self.gone = True
        self._backlog.clear()
        self._offered.clear()
        self._sever()

    def _sever(self) -> None:
        self.severed, self.dialling = True, False
        while self.links:
            self.links.pop().close()

    # Sending

    def send(self, frame: Frame, stripe: int = 0) -> bool:
        """Send outside flow control. Frames of one stripe keep their order."""
        if links := self.links:
            return links[stripe % len(links)].send(frame)
        if not self.gone:
            self._backlog.append(frame)
            self.dial()
        return False

    def spend(self, length: int) -> bool:
        """Take the credit for a payload, if there is enough."""
        if length + _OVERHEAD > self._credit:
            return False
        self._credit -= length + _OVERHEAD
        return True

    def send_data(self, frame: Frame, stripe: int) -> bool:
        """Send on credit, which also repays this peer; or else offer."""
        cost = len(frame.payload) + _OVERHEAD
        if cost > self._credit:
            return self._offer(frame, stripe, NOTHING)
        self._credit -= cost
        frame.credit, self._owed = self._owed, 0
        if links := self.links:
            return links[stripe % len(links)].send(frame)
        return self.send(frame)

    def send_ticket(self, frame: Frame, stripe: int) -> bool:
        """Offer to have the payload read where it lies."""
        return self._offer(frame, stripe, self.engine.tickets.issue(frame.payload))

    def _offer(self, frame: Frame, stripe: int, ticket: memoryview) -> bool:
        key = frame.context, frame.call, frame.step
        self._offered[key] = frame, stripe
        self.send(Frame(kinds.OFFER, *key, frame.fingerprint, ticket))
        return False

    def send_paced(self, frame: Frame, stripe: int) -> bool:
        """Send once invited. The receiver knows of this message without an offer."""
        key = frame.context, frame.call, frame.step
        if key not in self._invitations:
            self._offered[key] = frame, stripe
            return False
        self._invitations.remove(key)
        frame.kind = kinds.INVITED
        return self.send(frame, stripe)

    def withdraw_offers(self, context: int) -> None:
        for key in [key for key in self._offered if key[0] == context]:
            frame, _ = self._offered.pop(key)
            frame.payload = NOTHING  # or stopping its transfer would copy it
        self._invitations = {key for key in self._invitations if key[0] != context}

    def invite(self, context: int, call: int, step: int) -> None:
        owed, self._owed = self._owed, 0
        self.send(Frame(kinds.INVITE, context, call, step, credit=owed))

    def accept(self, offer: Frame, target: memoryview | None) -> bool:
        """Read an offered message into `target`, if it has a ticket that holds; else invite it."""
        key, ticket = (offer.context, offer.call, offer.step), offer.payload
        if ticket and target and self.links and self.links[0].redeem(ticket, target):
            self.send(Frame(kinds.TAKEN, *key))
            return True
        self.invite(*key)
        return False

    def consumed(self, frame: Frame) -> None:
        """A frame from this peer is no longer held."""
        if frame.kind == kinds.DATA or (frame.kind == kinds.LETTER and not frame.call):
            self.account(len(frame.payload), 0)

    def account(self, length: int, credit: int) -> None:
        """A message of `length` bytes has met its receive, and brought back `credit`."""
        self._credit += credit
        self._owed += length + _OVERHEAD
        if self._owed >= self._repay_at:  # no data has gone the other way for long
            owed, self._owed = self._owed, 0
            self.send(Frame(kinds.CREDIT, credit=owed))

    # Receiving: the links' sink

    def place(self, frame: Frame, length: int) -> memoryview | None:
        context = self.engine.contexts.get(frame.context)
        return context.place(self, frame, length) if context else None

    def deliver(self, link: Link, frame: Frame, placed: bool) -> None:
        self.frames_heard += 1
        self._credit += frame.credit
        engine = self.engine
        match frame.kind:
            case kinds.DATA | kinds.INVITED | kinds.OFFER:
                context = engine.contexts.get(frame.context) or engine.context(frame.context)
                context.arrived(self, frame, placed)
            case kinds.LETTER:
                self._open_letter(frame)
            case kinds.CREDIT:
                pass
            case kinds.INVITE:
                self._invited(frame)
            case kinds.TAKEN:
                if taken := self._offered.pop((frame.context, frame.call, frame.step), None):
                    taken[0].left()
            case kinds.REQUEST:
                context = engine.context(frame.context)
                if not context.halted and (handler := context.handlers.get(frame.step)):
                    frame.unpin()
                    handler(self, frame)
            case kinds.FAULT:
                engine.context(frame.context).fail(_read_fault(frame))
            case kinds.LOSS:
                engine.lose(_read_fault(frame))
            case kinds.PING:
                self.send(Frame(kinds.CREDIT))
            case kinds.GOODBYE:
                self.leaving = True
                link.close()
                self.disconnected(link, None)
            case _:
                raise ProtocolError(f"a frame is of the unknown kind {frame.kind}")

    def _invited(self, invitation: Frame) -> None:
        key = invitation.context, invitation.call, invitation.step
        if key in self._offered:
            frame, stripe = self._offered.pop(key)
            frame.kind = kinds.INVITED
            if self.send(frame, stripe):
                frame.left()
        elif not self.engine.context(invitation.context).halted:
            self._invitations.add(key)

    def _open_letter(self, frame: Frame) -> None:
        """The payload is a layout, `fingerprint` bytes long, then the data of a small message.

        A message with a stream has nothing there, unless a byte that marks it as held.
        """
        context = self.engine.context(frame.context)
        if context.halted:
            self.consumed(frame)
            return
        frame.unpin()
        layout = Layout.decode(frame.payload[: frame.fingerprint].tobytes())
        data = None if frame.call else np.frombuffer(frame.payload[frame.fingerprint :], np.uint8)
        if data is not None and len(data) != layout.nbytes:
            raise ProtocolError(f"a message of {layout} has {len(data)} bytes")
        letter = Letter(self, layout, bool(frame.step & 1), data, frame.call)
        letter.frame, letter.held = frame, data is None and len(frame.payload) > frame.fingerprint
        context.mailbox.post(frame.step >> 1, letter)

    def disconnected(self, link: Link, error: Exception | None) -> None:
        if link not in self.links:
            return
        self.links.remove(link)
        if isinstance(error, ProtocolError):
            self.engine.lose(Fault("protocol", (self.rank,), f"broke the protocol: {error}"))
        elif not (self.leaving or self.engine.leaving):
            how = f"broke ({error})" if error else "ended without a goodbye"
            text = f"was lost: it has probably died, since its connection {how}"
            self._sever()  # or frames on its other streams would overtake those that were dropped
            self.engine.observer.suspect(Fault("lost", (self.rank,), text))
        elif not self.links:
            self.engine.peer_left(self.rank)


def _read_fault(frame: Frame) -> Fault:
    try:
        return Fault.decode(msgpack.unpackb(frame.payload))
    except ValueError:
        raise ProtocolError("a report of a failure cannot be read") from None
