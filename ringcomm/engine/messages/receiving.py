"""Receiving a message: post the receive, and let the link's parser fill it."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ringcomm.engine.call import Call
from ringcomm.engine.completion import ENDED, Completion
from ringcomm.engine.connection import Connection
from ringcomm.engine.copying import Copy
from ringcomm.engine.faults import Fault
from ringcomm.engine.messages import handshake
from ringcomm.engine.messages.envelope import OBJECT, Description, Envelope, describe
from ringcomm.engine.messages.mailbox import Mailbox, Posted, Queues
from ringcomm.engine.messages.sending import SHORT, Content, Message, Outgoing, put, transmit
from ringcomm.engine.request import ANY, Status
from ringcomm.engine.signature import Signature, Site
from ringcomm.engine.transfer import Transfer
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array, Layout
from ringcomm.support.system import monotonic
from ringcomm.transport.link import IN_RING, Link

_NDARRAY = np.ndarray
_ANY_ARRAY = -1
_FEW_LINKS = 4
"""A receive from any rank spins on the links themselves if there are no more than this."""


class Receive(Message, Posted):
    """Its value is the array or the encoded object, or else `out`."""

    fingerprint = _ANY_ARRAY
    target: Array | None = None
    out: Any = None
    with_sender = False
    """Whether its value is a pair, with the sender's rank first."""
    takes_shorter = False
    """Whether a shorter row of the same dtype may fill the start of `target`."""
    envelope: Envelope | None = None
    """The message, unless that went straight from its link into `data`."""
    data: Any = None
    _wanted: Description | None = None
    _is_direct = _is_plain = False
    _links: Sequence[Link] = ()

    def __init__(self, mailbox: Mailbox, name: str, src: int, tag: int) -> None:
        self.mailbox, self.context, self.name = mailbox, (context := mailbox.context), name
        self.counters, self.partner = context.counters[name], src
        self.pattern = ANY if src == ANY else context.members[src], tag

    def into(self, out: Any) -> None:
        """Receive into the array `out`, which is then its value."""
        is_plain = type(out) is _NDARRAY and out.flags.carray
        self.target = target = out if is_plain else arrays.view(out, writable=True)
        self.out = out
        self._wanted = wanted = describe(target.dtype, target.shape)
        self._is_plain = is_plain and wanted.has_buffer

    @property
    def signature(self) -> Signature:
        src, tag = "" if self.partner == ANY else f"src={self.partner}, ", self.pattern[1]
        return Signature(f"{self.name}({src}tag={None if tag == ANY else tag})")

    @property
    def status(self) -> Status | None:
        if not self.ended or self.fault or self.sender < 0:
            return None
        is_object, whole = self.fingerprint == OBJECT, self.envelope and self.envelope.layout
        nbytes = whole.nbytes if whole else len(self.data) if is_object else self._filled().nbytes
        return Status(self.context.ranks[self.sender], self.tag, is_object, nbytes)

    # Beginning

    def begin(self, site: Site | None, timeout: float | None, spin: float) -> None:
        context = self.context
        progress = context.progress
        with progress.lock:
            self.site, self.started = site, (now := progress.clock())
            if (now > progress.poll_due or not context.is_plain) and self.is_refused(now, timeout):
                return
            self.given_timeout, context.requests[self] = timeout, None
            self.post()
            if spin:
                self.listen(now, spin)
            elif self.is_detached:
                self.detach()

    def as_part_of(self, call: Call) -> Self:
        """For a receive that a body makes. It is then `posted`, or else it will `read`."""
        self.site, self.started, self.shield = call.site, call.started, False
        call.undo.append(lambda: self.abandon(RuntimeError("its call was given up")))
        return self

    def posted(self) -> Self:
        if self.context.fault and (fault := self.refusal()):
            self.stop(fault)
        else:
            self.post()
        return self

    def refusal(self) -> Fault | None:
        """What a lost rank had sent is received before its loss is raised."""
        is_there = self.partner in self.context.lost and self.pattern in self.mailbox.unexpected
        return None if is_there else super().refusal()

    def post(self, queues: Queues | None = None) -> None:
        """Take the oldest message that fits, or else the next place among the receives."""
        mailbox, pattern, is_named = self.mailbox, self.pattern, self.partner != ANY
        if mailbox.unexpected and pattern in mailbox.unexpected:
            return self.run(self._take_oldest)
        if queues is None:
            queues = mailbox.named if is_named and pattern[1] != ANY else mailbox.wild
        self.order = mailbox.clock = mailbox.clock + 1
        self.queues = queues
        if pattern in queues:
            queues[pattern].append(self)
        else:
            queues[pattern] = deque((self,))
        links = self.context.peers[self.partner].links if is_named else self._all_links()
        self._links = links
        return None if links else self.run(self._expect)

    def _all_links(self) -> list[Link]:
        """If they are few, and one of them is to a rank that may send to this group."""
        peers, ranks = self.context.endpoint.connections, self.context.ranks
        if len(peers) > _FEW_LINKS:
            return []
        return [link for peer in peers.values() if peer.rank in ranks for link in peer.links]

    def _take_oldest(self) -> None:
        envelope = self.mailbox.unexpected.oldest(self.pattern)
        assert envelope
        self.takes(envelope)

    def _expect(self) -> None:
        context = self.context
        if (last := self.mailbox.last_to_leave(self.partner)) is not None:
            self.stop(context.departure(last, self.describe()))
        elif self.partner != ANY:
            context.peers[self.partner].dial()

    # Waiting for the message

    def listen(self, since: float, spin: float) -> None:
        progress, links = self.context.progress, self._links
        if not (self.queues and links) or self.outgoing:
            return None
        is_long = (wanted := self._wanted) and wanted[2] > IN_RING
        if links[0].interruptible and links[-1].interruptible and not is_long:
            try:
                self.mailbox.listener = self.order
                if progress.listen(links, since, spin, True) and self.sender >= 0:
                    return self.end()
            finally:  # or a listener in another group would fill this receive, and not end it
                self.mailbox.listener = 0
        return self.run(self._listen, since, spin)

    def _listen(self, since: float, spin: float) -> None:
        listen = self.context.progress.listen
        while not self.ended and listen(self._links, since, spin, False):
            if monotonic() > since + spin:  # other frames keep coming, or a link has ended
                return

    def mend(self, error: BaseException) -> None:
        if any(link.half_taken for link in self._links):  # a trace function raises at any line
            self.context.progress.crash(error)
        elif self.sender >= 0 and not (self.ended or self.envelope):
            self.end()

    def is_unmatched(self) -> bool:
        return self.queues is not None

    def is_moving(self) -> bool:
        is_long = self._wanted is not None and self._wanted.nbytes > SHORT
        return is_long or self.envelope is not None or self.outgoing is not None

    def awaited(self) -> set[int]:
        ranks = super().awaited() | (self.outgoing.awaited() if self.outgoing else set())
        return ranks | {self.partner} if self.queues and self.partner != ANY else ranks

    # Taking it

    def fill(self, peer: Connection, fingerprint: int, payload: memoryview) -> bool:
        nbytes, rank = len(payload), self.partner
        if self.outgoing or (rank == ANY and (rank := self.context.rank_of(peer.rank)) is None):  # type: ignore[assignment]
            return False
        if wanted := self._wanted:
            if fingerprint != wanted[1] or nbytes != wanted[2]:
                return False
            value = self.out
            if self._is_plain:
                self.target.data.cast("B")[:] = payload  # type: ignore[union-attr]
            else:
                arrays.fill(self.target, payload)  # type: ignore[arg-type]
        elif self.fingerprint == OBJECT:
            if fingerprint != OBJECT:
                return False
            value = payload.tobytes()
        elif (known := peer.layouts.get(fingerprint)) and known.nbytes == nbytes > 0:
            dtype, shape = known.layout
            value = np.ndarray(shape, dtype, payload).copy()
            value = arrays.to_numpy(value) if dtype.names else value
        else:
            return False
        self.data, self.waited_on = value, rank
        self.value = (rank, value) if self.with_sender else value
        self.counters.received[rank] += nbytes
        return True

    def _conclude_with(self, data: Any) -> None:
        rank, value = self.context.ranks[self.sender], data if self.out is None else self.out
        self.value, self.waited_on = (rank, value) if self.with_sender else value, rank
        self.end()

    def takes(self, envelope: Envelope) -> bool:
        sender, layout = self.mailbox.sender_of(envelope), envelope.layout
        wanted = None if self.target is None else Layout.of(self.target)
        if self.takes_shorter and self.target is not None and len(layout.shape) == 1:
            start = self.target[: layout.shape[0]]
            self.target, wanted = (start, layout) if Layout.of(start) == layout else (None, wanted)
        if envelope.is_object != (self.fingerprint == OBJECT) or wanted not in (None, layout):
            theirs = "send_object" if envelope.is_object else f"send({layout})"
            text = (
                f"{self.context.name(sender)} called {theirs}, which does not fit {self.describe()}"
                f"{f' with an out of {wanted}' if wanted else ''}; the message is still there to"
                " be received"
            )
            self.stop(Fault("mismatch", (sender,), text))
            return False
        self.mailbox.claim(envelope, self.counters)
        self.read(envelope)
        return True

    def read(self, envelope: Envelope) -> None:
        """Bring in a message that has been claimed for this receive."""
        self.envelope, self.sender, self.tag = envelope, envelope.sender, envelope.tag
        if self.is_detached and envelope.data is None:
            self.pin()
        self.follow(self._bring(envelope))

    def _bring(self, envelope: Envelope) -> Iterator[Completion]:
        target, layout = self.target, envelope.layout
        if envelope.route:
            yield handshake.bring_to_host(self.mailbox, envelope, self.counters)
        if envelope.data is None:
            self._is_direct = target is not None and self._may_fill(target)
            try:
                room = target if target is not None and self._is_direct else layout.allocate()
            except MemoryError as error:
                self.error = error
                return self.stop(self.fault_of(error))
            self.mailbox.start_stream(envelope, room, self.counters)
        yield envelope.body or ENDED
        yield self.outgoing or ENDED
        assert envelope.data is not None
        data: Any = None
        if envelope.is_object:
            data = envelope.data.data
        elif target is None:
            array = np.ndarray(layout.shape, layout.dtype, envelope.data if layout.nbytes else None)
            data = arrays.to_numpy(array)
        elif layout.nbytes and not self._is_direct:
            source: Array = np.ndarray(target.shape, target.dtype, envelope.data)
            yield Copy(self.context.progress, target, source)
        return self._conclude_with(data)

    def _may_fill(self, target: Array) -> bool:
        return target.flags.c_contiguous

    def _filled(self) -> Any:
        """The array that `fill` has put its message in."""
        return self.data if self.target is None else self.target

    def undo(self) -> None:
        """The message goes back to its place, even if all of it had been received."""
        super().undo()
        self.mailbox.withdraw(self)
        if isinstance(self.waiting, Copy):
            self.waiting.end()
        if self.sender < 0:
            return
        sender, envelope, self.sender = self.sender, self.envelope, -1
        if not envelope:
            is_object = self.fingerprint == OBJECT
            array = np.frombuffer(self.data, np.uint8) if is_object else self._filled()
            row = arrays.raw(array).copy()
            envelope = Envelope(sender, self.tag, Layout.of(array), is_object, row)
            envelope.arrival = self.order
        elif self._is_direct and isinstance(body := envelope.body, Transfer) and not body.fault:
            envelope.data = (EMPTY if envelope.data is None else envelope.data).copy()
            body.rebind(envelope.data)
        self.mailbox.put_back(envelope)


class Claim(Receive):
    """Ends as soon as it has matched. Its value is the envelope, whose data has not been read."""

    def fill(self, peer: Connection, fingerprint: int, payload: memoryview) -> bool:
        return False

    def _bring(self, envelope: Envelope) -> Iterator[Completion]:
        self._conclude_with(envelope)
        return iter(())

    def hand_to(self, receive: Receive) -> None:
        """Have `receive` read the message. If that is given up, it puts the message back."""
        assert self.envelope
        self.sender = -1
        receive.read(self.envelope)


class Probe(Receive):
    """Its value is the `Status` of the oldest message that fits, which stays queued."""

    waits = True

    @property
    def signature(self) -> Signature:
        given = {"src": self.partner, "tag": self.pattern[1]}
        return Signature.of("probe", **{name: n for name, n in given.items() if n != ANY})

    def post(self, queues: Queues | None = None) -> None:
        mailbox = self.mailbox
        if not self.waits and self.pattern not in mailbox.unexpected:
            self.run(mailbox.progress.poll)
        if self.context.fault and (fault := self.refusal()):
            self.run(self.stop, fault)
        elif self.waits or self.pattern in mailbox.unexpected:
            super().post(mailbox.probes)
        else:
            self.end()

    def listen(self, since: float, spin: float) -> None:
        """No probe takes its message in one step, so it is left to polling."""

    def takes(self, envelope: Envelope) -> bool:
        sender = self.mailbox.sender_of(envelope)
        self.value = Status(sender, envelope.tag, envelope.is_object, envelope.layout.nbytes)
        self.waited_on = sender
        self.end()
        return False


class Exchange(Receive):
    """A `sendrecv`: a receive that first sends, and ends once both halves have."""

    dst: int = None  # type: ignore[assignment]
    """`None` if it only receives."""
    content: Content
    send_tag: int
    _has_sent = False

    @property
    def signature(self) -> Signature:
        return Signature(f"sendrecv(dst={self.dst}, src={self.partner}, tag={self.pattern[1]})")

    def refusal(self) -> Fault | None:
        context = self.context
        to_send = None if self.dst is None else context.message_fault or context.lost.get(self.dst)
        return to_send or super().refusal()

    def post(self, queues: Queues | None = None) -> None:
        context, dst = self.context, self.dst
        is_plain = dst is not None and context.is_plain and not context.strict
        if is_plain and put(context, dst, self.send_tag, self.content, self.counters):
            self._has_sent = True
        elif dst is not None:
            self.run(self._transmit)
            if self.ended:
                return
        Receive.post(self)

    def _transmit(self) -> None:
        """After a loss, the repeat of an interrupted call takes over that call's send."""
        context, mailbox, dst, tag = self.context, self.mailbox, self.dst, self.send_tag
        earlier = mailbox.half_done.get((dst, tag))
        if earlier and earlier[0][0] == self._identity():
            rest: Completion | None = earlier.popleft()[1]
        elif context.peers[dst].gone:
            return self.stop(context.departure(dst, self.describe()))
        else:
            rest = transmit(mailbox, dst, tag, self.content, context.strict, self.counters)
        self._has_sent = True
        if isinstance(outgoing := rest, Outgoing) and (outgoing.fault or not outgoing.ended):
            self.outgoing = outgoing
            outgoing.then(lambda: self.stop(outgoing.fault) if outgoing.fault else None)
        return None

    def _identity(self) -> object:
        data, fingerprint, payload = self.content
        sent = arrays.raw(data).data if payload is None else payload
        return self.partner, fingerprint, hashlib.blake2b(sent).digest()

    def _may_fill(self, target: Array) -> bool:
        is_read = self.outgoing and np.may_share_memory(target, self.content[0])
        return target.flags.c_contiguous and not is_read

    def _cancel(self) -> bool:
        """A send cannot be withdrawn."""
        return self.dst is None and super()._cancel()

    def stop(self, fault: Fault) -> None:
        context = self.context
        is_loss = not context.final_fault and fault in (
            context.message_fault,
            *context.lost.values(),
        )
        if self._has_sent and is_loss and not self.ended and self.dst not in context.lost:
            sent = self.mailbox.half_done.setdefault((self.dst, self.send_tag), deque())
            sent.append((self._identity(), self.outgoing or ENDED))
        super().stop(fault)
