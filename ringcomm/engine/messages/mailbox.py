"""A communicator's one matching queue: its posted receives, and its unexpected messages."""

from collections import deque
from typing import Any

import numpy as np

from ringcomm.engine.completion import Chain, Completion
from ringcomm.engine.connection import OVERHEAD, Connection
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault
from ringcomm.engine.messages.envelope import Envelope, Unexpected
from ringcomm.engine.request import ANY, Request
from ringcomm.engine.stats import Counters
from ringcomm.engine.transfer import Transfer, stream
from ringcomm.errors import ProtocolError
from ringcomm.support import arrays
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import EAGER, MATCHED, Header
from ringcomm.transport.link import Link

Queues = dict[tuple[int, int], "deque[Posted]"]
"""By source, which is a rank of the job, and tag."""


class Posted(Request[Any], Chain):
    """A receive or a probe, as the mailbox sees it."""

    partner: int
    pattern: tuple[int, int]
    queues: Queues | None = None
    """Where it waits, while it does."""
    order = 0
    """When it was posted, by the mailbox's clock; and then when `fill` gave it its message."""
    sender = -1
    """The rank in the job whose message it has, and `tag` is then that message's."""
    tag: int

    def fill(self, peer: Connection, fingerprint: int, payload: memoryview) -> bool:
        """Make a whole message, straight from its link, the value of this receive, if it can be."""
        return False

    def takes(self, envelope: Envelope) -> bool:
        """Go on with a message; or else end, and leave the message to others."""
        raise NotImplementedError


class Match(Completion):
    """Ends once a receive has matched the message of a synchronous send."""

    def __init__(self, dst: int) -> None:
        self.dst = dst

    def awaited(self) -> set[int]:
        return {self.dst}


class Mailbox:
    def __init__(self, context: Context) -> None:
        self.context, self.progress = context, context.progress
        self.unexpected = Unexpected()
        self.named: Queues = {}
        self.wild: Queues = {}
        """The receives from any rank or with any tag."""
        self.probes: Queues = {}
        self.clock = 0
        """Counts receives and messages, so as to tell which is the older."""
        self.listener = 0
        """The `order` of the receive whose caller is spinning on its links."""
        self.matches: dict[int, Match] = {}
        self.sending: set[Completion] = set()
        """The sends that closing the communicator waits for."""
        self.half_done: dict[tuple[int, int], deque[tuple[object, Completion]]] = {}
        """By receiver and tag, the sends of the `sendrecv`s that a loss has interrupted."""

    def track(self, send: Completion) -> None:
        """Have closing wait for `send`, until it ends or until `untrack`."""
        self.sending.add(send)
        send.then(lambda: self.untrack(send))

    def untrack(self, *sends: Completion) -> None:
        self.sending.difference_update(sends)

    def expect_match(self, number: int, dst: int) -> Match:
        """For the synchronous message with that number."""
        return self.matches.setdefault(number, Match(dst))

    # Arriving

    def fill_posted(
        self, peer: Connection, link: Link, header: Header, payload: memoryview, atomic: bool
    ) -> bool:
        """Put a whole message straight into its posted receive, if it has one that takes it so.

        With `atomic` that must be the listener, whose caller then has to `end` it.
        """
        _, _, length, _, _, tag, fingerprint, credit, _ = header
        sender, owed = peer.rank, peer.owed + length + OVERHEAD
        queue = self._oldest_posted(sender, tag) if self.wild else self.named.get((sender, tag))
        if not queue:
            return False
        receive = queue[0]
        if atomic and (receive.order != self.listener or owed >= peer.repay_at or peer.blocked):
            return False
        if not receive.fill(peer, fingerprint, payload):
            return False
        link.half_taken = True
        if receive is queue[-1]:
            del receive.queues[receive.pattern]  # type: ignore[union-attr]
        else:
            del queue[0]
        receive.queues, receive.sender, receive.tag = None, sender, tag
        receive.order = self.clock = self.clock + 1
        peer.owed = owed
        if atomic:
            peer.credit += credit
            peer.frames_heard += 1
        else:
            peer.owe(0)
            receive.end()
        return True

    def _oldest_posted(self, sender: int, tag: int) -> "deque[Posted] | None":
        oldest = self.named.get((sender, tag))
        for pattern in (ANY, tag), (sender, ANY), (ANY, ANY):
            if (queue := self.wild.get(pattern)) and (
                not oldest or queue[0].order < oldest[0].order
            ):
                oldest = queue
        return oldest

    def arrived(self, peer: Connection, header: Header, payload: memoryview) -> None:
        envelope = Envelope.read(peer, header, payload)
        envelope.credit = len(payload) + OVERHEAD
        self.take_in(envelope)

    def take_in(self, envelope: Envelope) -> None:
        """Take in a new message, which may be from this rank itself."""
        envelope.arrival = self.clock = self.clock + 1
        self._offer(envelope)

    def put_back(self, envelope: Envelope) -> None:
        """Return a message to its place, since the receive that had it has been given up."""
        if not self._keeps(envelope):
            if envelope.sender in self.context.endpoint.losses:
                self.unexpected.add(envelope, named_only=True)
                self._sift(envelope.sender)
        elif not self._offer(envelope):
            self._read_ahead(envelope)

    def _offer(self, envelope: Envelope) -> bool:
        """True if a posted receive has taken it. Otherwise it is queued."""
        while queue := self._oldest_posted(envelope.sender, envelope.tag):
            self.withdraw(receive := queue[0])
            if receive.takes(envelope):
                return True
        self.unexpected.add(envelope, envelope.sender in self.context.endpoint.losses)
        for pattern in envelope.patterns() if self.probes else ():
            for probe in list(self.probes.get(pattern, ())):
                self.withdraw(probe)
                probe.takes(envelope)
        return False

    # Receiving

    def withdraw(self, receive: Posted) -> None:
        queues, receive.queues = receive.queues, None
        if queues and (queue := queues.get(receive.pattern)) is not None:
            if queue and queue[-1] is receive:
                queue.pop()
            elif receive in queue:
                queue.remove(receive)
            if not queue:
                del queues[receive.pattern]

    def sender_of(self, envelope: Envelope) -> int:
        if (sender := self.context.rank_of(envelope.sender)) is None:
            raise ProtocolError("a message is for a group that its sender is not in")
        return sender

    def claim(self, envelope: Envelope, counters: Counters) -> None:
        """A receive has matched `envelope`: give its credit back, and tell a sender that waits."""
        self.unexpected.remove(envelope)
        peer = self.context.peers[sender := self.sender_of(envelope)]
        if envelope.credit:
            peer.owe(envelope.credit)
            if envelope.data is not None and not envelope.body:
                counters.received[sender] += len(envelope.data)
        if envelope.is_synchronous and sender == self.context.rank:
            self.matched(envelope.number)
        elif envelope.is_synchronous:
            peer.signal(MATCHED, self.context.id, envelope.number)
        envelope.credit, envelope.is_synchronous = 0, False

    def matched(self, number: int) -> None:
        if match := self.matches.pop(number, None):
            match.end()

    def start_stream(self, envelope: Envelope, room: Array, counters: Counters) -> Transfer:
        envelope.data, sender = arrays.raw(room), self.sender_of(envelope)
        body = stream(self.context, envelope.number, sender, envelope.data, counters, send=False)
        envelope.body = body
        return body

    def read_ahead(self, sender: int) -> None:
        """`sender` has heard of a loss. Let its sends end, since their receives may never come."""
        for envelope in self.unexpected.of(sender):
            self._read_ahead(envelope)

    def _read_ahead(self, envelope: Envelope) -> None:
        if self.context.lost and envelope.data is None and not envelope.route:
            self.start_stream(envelope, envelope.layout.allocate(), self.context.counters["recv"])

    # Ending

    def last_to_leave(self, partner: int) -> int | None:
        """A rank that has left, if no other is there that `partner` stands for."""
        context, last = self.context, None
        for rank in range(context.size) if partner == ANY else (partner,):
            if rank != context.rank and not context.peers[last := rank].gone:
                return None
        return last

    def _posted(self) -> list[Posted]:
        tables = self.named, self.wild, self.probes
        return [each for queues in tables for queue in queues.values() for each in queue]

    def peer_left(self, rank: int) -> None:
        for receive in self._posted():
            if (last := self.last_to_leave(receive.partner)) is not None:
                receive.stop(self.context.departure(last, receive.describe()))
        for number in [number for number, match in self.matches.items() if match.dst == rank]:
            self.matches.pop(number).stop(self.context.departure(rank, "a message"))

    def interrupt(self, fault: Fault) -> None:
        """Stop the receives that have not matched, and drop what can never be received."""
        context = self.context
        for receive in self._posted():
            receive.stop(fault)
        for number, match in list(self.matches.items()):
            if context.final_fault or match.dst in context.lost:
                self.matches.pop(number).stop(fault)
        for sender in {sender for sender, _ in self.unexpected} - {ANY}:
            if context.final_fault or sender in context.endpoint.losses:
                self._sift(sender)
        if context.final_fault:
            self.sending.clear()
            self.half_done.clear()

    def _sift(self, sender: int) -> None:
        """Drop the messages that cannot be received, and those that would take their places."""
        missing = set()
        for envelope in self.unexpected.of(sender):
            self.unexpected.remove(envelope)
            if envelope.tag not in missing and self._keeps(envelope):
                self.unexpected.add(envelope, named_only=True)
            else:
                missing.add(envelope.tag)
                self.context.endpoint.connection(sender).owe(envelope.credit)

    def _keeps(self, envelope: Envelope) -> bool:
        """A lost rank's message can still be received if all of it has come."""
        context, body = self.context, envelope.body
        is_lost = envelope.sender in context.endpoint.losses
        if context.final_fault or (body and (body.fault or (is_lost and not body.ended))):
            return False
        if is_lost and envelope.data is None:
            held = context.matching.unexpected.get(envelope.number, {})
            parts = [payload for _, (header, payload) in sorted(held.items()) if header[0] == EAGER]
            if envelope.route or sum(map(len, parts)) != envelope.layout.nbytes:
                return False
            envelope.data = np.frombuffer(bytearray().join(parts), np.uint8)
        return True
