"""Sending a message. One that is short and has credit is one frame, and is then over."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ringcomm.engine.completion import Chain, Completion
from ringcomm.engine.connection import OVERHEAD
from ringcomm.engine.context import MESSAGE_STREAM, SYNCHRONOUS, UNIQUE, Context
from ringcomm.engine.copying import Copy
from ringcomm.engine.faults import Fault
from ringcomm.engine.messages.envelope import OBJECT, Envelope, describe, send_layout
from ringcomm.engine.messages.mailbox import Mailbox
from ringcomm.engine.request import Request
from ringcomm.engine.signature import Signature, Site
from ringcomm.engine.stats import Counters
from ringcomm.engine.transfer import Transfer, stream
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array, Layout
from ringcomm.support.signals import held
from ringcomm.transport.frames import ENVELOPE, MESSAGE, Payload, pack_header
from ringcomm.transport.link import IN_RING

SHORT = 256 * limits.KIB
"""Up to this size, a message is one frame. Over TCP, a longer one is better read in place."""
_IN_OUTBOX = limits.MIB
"""Within a host, it is one frame up to this size."""
_NDARRAY = np.ndarray

Content = tuple[Any, int, Payload | None]
"""An array or an encoded object, its fingerprint, and its bytes if one frame may take them."""


def array_content(x: Any) -> Content:
    array = x if type(x) is _NDARRAY else arrays.view(x)
    _, fingerprint, nbytes, _ = describe(array.dtype, array.shape)
    if nbytes <= IN_RING:
        return array, fingerprint, array.tobytes()
    if nbytes <= SHORT or (nbytes <= _IN_OUTBOX and array.flags.c_contiguous):
        return array, fingerprint, arrays.raw(array).data
    return arrays.view(array), fingerprint, None


def object_content(data: Any) -> Content:
    """`data` is what `objects.pack` gives. An `IoVector` is never short."""
    return data, OBJECT, data if len(data) <= SHORT else None


def put(context: Context, dst: int, tag: int, content: Content, counters: Counters) -> bool:
    """Send a short message by one store to shared memory, or else do nothing."""
    (_, fingerprint, payload), peer = content, context.peers[dst]
    if not (link := peer.ring) or link.queue or link.waiting or payload is None:
        return False
    if (length := len(payload)) > IN_RING or (fingerprint and fingerprint not in peer.layouts_sent):
        return False
    header = pack_header(MESSAGE, 0, length, context.id, 0, tag, fingerprint, peer.owed, 0)
    if (credit := peer.credit - length - OVERHEAD) < 0 or not link.put(header, payload):
        return False
    peer.credit, peer.owed = credit, 0
    link.wake()
    counters.sent[dst] += length
    return True


def transmit(
    mailbox: Mailbox, dst: int, tag: int, content: Content, sync: bool, counters: Counters
) -> "Outgoing | None":
    """Send any message, by any link. Returns the rest of the send, unless it is over."""
    context, (data, fingerprint, payload) = mailbox.context, content
    peer, is_own, outgoing = context.peers[dst], dst == context.rank, None
    if mailbox.half_done:
        mailbox.half_done.pop((dst, tag), None)
    longest = min(_IN_OUTBOX if peer.ring else SHORT, peer.credit - OVERHEAD)
    is_whole = payload is not None and len(payload) <= longest
    if sync or not (is_whole or is_own):
        outgoing = Outgoing(mailbox, dst, sync, counters)
    number = outgoing.number if outgoing else 0
    if payload is not None and is_whole and not is_own:
        if fingerprint and fingerprint not in peer.layouts_sent:
            send_layout(peer, describe(data.dtype, data.shape))
        fields = MESSAGE, context.id, number, tag, fingerprint, peer.spend(len(payload))
        if queued := peer.send(fields, payload):
            queued.payload = bytes(queued.payload)
        counters.sent[dst] += len(payload)
        return outgoing and outgoing.go_on(None)
    array = np.frombuffer(data, np.uint8) if type(data) in (bytes, memoryview) else data
    if is_own:
        row = arrays.raw(array).copy()
        envelope = Envelope(peer.rank, tag, Layout.of(array), fingerprint == OBJECT, row)
        envelope.number, envelope.is_synchronous = number, sync
        mailbox.take_in(envelope)
        return outgoing and outgoing.go_on(None)
    assert outgoing
    send_envelope(mailbox, dst, tag, Layout.of(array), fingerprint == OBJECT, number)
    return outgoing.go_on(array)


def send_envelope(
    mailbox: Mailbox,
    dst: int,
    tag: int,
    layout: Layout,
    is_object: bool,
    number: int,
    route: bytes = b"\0",
) -> None:
    """Send an envelope whose data is to follow as the stream with that number. It never waits."""
    context, description = mailbox.context, describe(*layout)
    peer, payload = context.peers[dst], route + description.layout.encode()
    fingerprint = OBJECT if is_object else description.fingerprint
    peer.send((ENVELOPE, context.id, number, tag, fingerprint, peer.spend(len(payload))), payload)


class Outgoing(Chain):
    """What is left of a send: converting its array, its stream, and then its match."""

    _copy: Copy | None = None
    _body: Transfer | None = None

    def __init__(self, mailbox: Mailbox, dst: int, sync: bool, counters: Counters) -> None:
        self._mailbox, self._dst, self._counters = mailbox, dst, counters
        self.number = mailbox.context.unique_id() | MESSAGE_STREAM | SYNCHRONOUS * sync
        self._match = mailbox.expect_match(self.number, dst) if sync else None

    def go_on(self, array: Array | None) -> "Outgoing":
        """The message's first frame has been sent, and `array` is what it did not hold."""
        self.follow(self._rest(array))
        return self

    def _rest(self, array: Array | None) -> Iterator[Completion]:
        mailbox = self._mailbox
        if array is not None:
            mailbox.track(self)
            if not array.flags.c_contiguous:
                source, array = array, np.ndarray(array.shape, array.dtype)
                self._copy = Copy(mailbox.progress, array, source)
                yield self._copy
            where = mailbox.context, self.number, self._dst
            self._body = stream(*where, arrays.raw(array), self._counters, send=True)
            yield self._body
            mailbox.untrack(self)
        if self._match:
            yield self._match

    def detach(self) -> None:
        """The message is still delivered, but from a copy, and closing does not wait for it."""
        self._mailbox.untrack(self)
        if self._copy:
            self._copy.flush()
        elif self._body:
            self._body.detach()


class Message(Request[Any], Chain):
    """What sends, receives and probes have in common."""

    id = UNIQUE  # no collective's, for the ranks that are asked about it
    mailbox: Mailbox
    name: str
    partner: int
    outgoing: Outgoing | None = None

    def run(self, step: Callable[..., object], *args: Any) -> None:
        """Take a step that a signal handler must not interrupt."""
        progress = self.context.progress
        if self.shield:
            held(progress.enter, step, *args)
        else:
            progress.enter(step, *args)

    def is_refused(self, now: float, timeout: float | None) -> bool:
        """The part of `begin` that is seldom needed: polling, tracing, and a group's fault."""
        context, self.started = self.context, now
        if now > context.progress.poll_due:
            self.run(context.progress.poll_now)
        if context.fault and (fault := self.refusal()):
            self.fault, self.ended = fault, True
            self.keep_error()
        elif context.tracer:
            self.id = context.unique_id()
            self.admit(timeout)
            context.tracer.began(self)
        return self.ended

    def refusal(self) -> Fault | None:
        return self.context.message_fault or self.context.lost.get(self.partner)

    def undo(self) -> None:
        """Leave the caller's arrays alone from now on. Safe to call twice."""
        if self.outgoing:
            self.outgoing.detach()

    def stop(self, fault: Fault) -> None:
        if not self.ended:
            self.fault = fault
            self.undo()
            self.keep_error()
            super().stop(fault)

    def abandon(self, error: BaseException) -> None:
        for peer in self.context.peers.values():
            if peer.ring:  # the interruption may have come between `put` and `wake`
                peer.ring.wake()
        self.mend(error)
        super().abandon(error)
        self.undo()

    def fail(self, fault: Fault) -> None:
        """It fails unless all that it needs of the rank at fault has come."""
        with self.context.progress.lock:
            if self.is_unmatched() or fault.ranks[0] in self.awaited():
                for each in self.waiting, self.outgoing and self.outgoing.waiting:
                    if each and each is not self.outgoing and fault.ranks[0] in each.awaited():
                        each.stop(fault)
                super().fail(fault)


class Send(Message):
    def __init__(
        self, mailbox: Mailbox, name: str, dst: int, tag: int, content: Content, sync: bool
    ) -> None:
        self.mailbox, self.context, self.name = mailbox, (context := mailbox.context), name
        self.counters, self.partner, self.tag = context.counters[name], dst, tag
        self.content, self.sync = content, True if sync else context.strict

    @property
    def signature(self) -> Signature:
        src = " src=None," * (self.name == "sendrecv")
        return Signature(f"{self.name}(dst={self.partner},{src} tag={self.tag})")

    def begin(self, site: Site | None, timeout: float | None, spin: float) -> None:
        context, counters = self.context, self.counters
        progress = context.progress
        with progress.lock:
            now, self.site = progress.clock(), site
            if (
                context.is_plain
                and now < progress.poll_due
                and not self.sync
                and put(context, self.partner, self.tag, self.content, counters)
            ):
                self.ended = True
                counters.calls += 1
                counters.seconds += progress.clock() - now
            elif not self.is_refused(now, timeout):
                self.run(self._transmit, timeout)

    def _transmit(self, timeout: float | None) -> None:
        context, dst = self.context, self.partner
        self.given_timeout, context.requests[self] = timeout, None
        if context.peers[dst].gone:
            return self.stop(context.departure(dst, self.describe()))
        outgoing = transmit(self.mailbox, dst, self.tag, self.content, self.sync, self.counters)
        del self.content
        if not outgoing:
            return self.end()
        self.outgoing, self.waited_on = outgoing, dst
        if self.is_detached:
            self.detach()
        return self.follow(iter([outgoing]))


class Skipped(Send):
    """A `sendrecv` with neither half, as a rank at the edge of a grid makes."""

    @property
    def signature(self) -> Signature:
        return Signature(f"sendrecv(dst=None, src=None, tag={self.tag})")

    def begin(self, site: Site | None, timeout: float | None, spin: float) -> None:
        self.site, self.ended, self.fault = site, True, self.context.message_fault
