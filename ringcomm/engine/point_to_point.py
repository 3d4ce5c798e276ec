"""Point-to-point messages: sending them, and matching them in order for each sender and tag.

A message starts with an *envelope*. A small message has its data in the same frame. The data of a
larger one follows as a stream, which is a transfer that goes on whether or not a call waits for it.

The loss of a third rank ends the receives that have no envelope yet, and stops no stream. So a call
that raises for that loss has neither sent nor taken a message, and can be made again.
"""

import heapq
import struct
from collections import OrderedDict
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np

from ringcomm.algorithms.selection import Medium
from ringcomm.engine.call import Call
from ringcomm.engine.connection import OVERHEAD, Connection
from ringcomm.engine.group import MESSAGE_STREAM, Group
from ringcomm.engine.matching import Matching
from ringcomm.engine.plan import ANY
from ringcomm.engine.plan_cache import sizes_for
from ringcomm.engine.progress import locked
from ringcomm.engine.request import EngineRequest
from ringcomm.engine.stages import first_tag
from ringcomm.engine.stats import Counters
from ringcomm.engine.transfer import Transfer
from ringcomm.engine.waiting import Waiter
from ringcomm.errors import ProtocolError
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array, Layout
from ringcomm.support.memory import copy_bytes
from ringcomm.transport.frames import EAGER, ENVELOPE, MESSAGE, Frame

_SMALL = 256 * limits.KIB
"""Up to this size, a copy into the envelope's frame is cheaper than a stream."""
_AT_ONCE = 2 * limits.MIB
_HEAD = struct.Struct("<I?")
"""The length of the layout that follows, and whether the message is an object."""


@lru_cache(1024)
def describe(layout: Layout, is_object: bool) -> bytes:
    """How the payload of a message's first frame begins."""
    encoded = layout.encode()
    return _HEAD.pack(len(encoded), is_object) + encoded


class Envelope:
    """A message that has arrived, or has begun to."""

    __slots__ = (
        *("arrival", "is_object", "layout", "sender", "tag"),
        *("body", "credit", "data", "route", "stream"),
    )

    def __init__(
        self, sender: int, tag: int, layout: Layout, is_object: bool, data: Array | None
    ) -> None:
        self.sender, self.tag, self.layout, self.is_object = sender, tag, layout, is_object
        """`sender` is a rank of the job, since the communicator may not be open yet."""
        self.data, self.arrival = data, 0
        self.stream = 0
        """The number of the stream that brings the data, if the envelope did not."""
        self.body: EngineRequest | None = None
        """What fills `data`, once a receive has started it."""
        self.credit = 0
        """What its frame cost the sender, until that has been given back."""
        self.route: Any = None
        """Opaque to the engine. It arrives as the bytes that the sender gave to `send_envelope`."""


_Queue = list[tuple[int, Envelope]]
"""A heap by arrival, so that a message is put back as cheaply as it is added."""


class PostedReceive(EngineRequest):
    """Ends when it has its envelope. That of a probe stays queued, and its tag may be `ANY`."""

    __slots__ = ("call", "envelope", "order", "source", "tag")

    def __init__(self, call: Call, source: int, tag: int, order: int) -> None:
        self.done, self.fault, self.wake = False, None, None
        self.call, self.source, self.tag, self.order = call, source, tag, order
        self.envelope: Envelope | None = None


class Streams(Protocol):
    """The communicator, as point-to-point messages see it."""

    matching: Matching

    def unique_id(self) -> int: ...
    def counters(self, operation: str) -> Counters: ...

    def stream(
        self, id: int, rank: int, array: Array, counters: Counters, *, send: bool
    ) -> Transfer: ...


class Messages:
    def __init__(self, group: Group, streams: Streams) -> None:
        self._group, self.progress, self._streams = group, group.progress, streams
        self._unexpected: dict[int, dict[int, _Queue]] = {}  # by tag, then sender
        self._posted: dict[tuple[int, int], OrderedDict[PostedReceive, None]] = {}  # by tag, source
        self._probes: dict[PostedReceive, None] = {}
        self._order = 0
        self.sending: set[EngineRequest] = set()
        """The sends that closing the communicator waits for."""
        self.half_done: dict[tuple[int, int], list[EngineRequest | None]] = {}
        """By receiver and tag, the sends of the `sendrecv`s that a loss has interrupted."""

    # Sending

    @locked
    def send(
        self, call: Call, dst: int, tag: int, layout: Layout, is_object: bool, row: Array
    ) -> EngineRequest | None:
        """Send the bytes in `row`. Returns what to wait for before they may change, if anything."""
        group = self._group
        if group.fault and call.fault():
            call.add(refused := EngineRequest())
            return refused
        if dst == group.rank:
            self.take_in(Envelope(group.endpoint.rank, tag, layout, is_object, row.copy()))
            return None
        if self.send_eagerly(dst, tag, describe(layout, is_object), row, call.counters):
            return None
        self.send_envelope(dst, tag, layout, is_object, stream := self.new_stream())
        return self.send_body(call, dst, stream, row)

    @locked
    def new_stream(self) -> int:
        """The number for a message's stream, which the loss of a third rank does not stop."""
        return self._streams.unique_id() | MESSAGE_STREAM

    @locked
    def send_body(self, call: Call, dst: int, stream: int, row: Array) -> EngineRequest:
        """Start the stream that an envelope has announced."""
        body = self._streams.stream(stream, dst, row, call.counters, send=True)
        if body.fault:
            body.fault = call.departure(dst)
        elif not body.done:
            self.sending.add(body)
            call.streams.append(body)
            call.undo += body.detach, lambda: self.sending.discard(body)
        return body

    def send_eagerly(
        self, dst: int, tag: int, head: bytes, data: Array, counters: Counters
    ) -> bool:
        """Send another rank a whole message at once, if it is not too long and there is credit."""
        peer, nbytes, context = self._group.peers[dst], data.nbytes, self._group.id
        if nbytes > _SMALL or peer.gone:
            if not self._stream_at_once(peer, tag, head, data):
                return False
        else:
            payload = head + (data.tobytes() if nbytes < 4096 else arrays.raw(data).data)
            if not peer.send_direct(MESSAGE, context, 0, tag, 0, payload):
                if not peer.spend(frame := Frame(MESSAGE, context, 0, tag, 0, memoryview(payload))):
                    return False
                peer.send(frame)
        counters.sent[dst] += nbytes
        return True

    def _stream_at_once(self, peer: Connection, tag: int, head: bytes, data: Array) -> bool:
        """Within a host, write the envelope and all segments now, and make no `Transfer`."""
        group, nbytes = self._group, data.nbytes
        if nbytes > _AT_ONCE or not (peer.links and data.flags.c_contiguous):
            return False
        starts = range(0, nbytes, size := self._segment_size)
        cost = len(head) + nbytes + (1 + len(starts)) * OVERHEAD
        if cost > peer.credit or not group.topology.one_host:
            return False
        stream, payload = self.new_stream(), arrays.raw(data).data
        peer.send_on_debt(Frame(ENVELOPE, group.id, stream, tag, 0, memoryview(head)))
        for n, start in enumerate(starts):
            part = payload[start : start + size]
            peer.spend(frame := Frame(EAGER, group.id, stream, first_tag(0, n), 0, part))
            if not peer.send(frame, n):
                frame.copy_payload()
        return True

    @cached_property
    def _segment_size(self) -> int:
        return sizes_for(self._group, None).segment

    @locked
    def send_envelope(
        self, dst: int, tag: int, layout: Layout, is_object: bool, stream: int, route: bytes = b""
    ) -> None:
        """Send an envelope whose data is to follow as the stream with that number."""
        payload = memoryview(describe(layout, is_object) + route)
        self._group.peers[dst].send_on_debt(
            Frame(ENVELOPE, self._group.id, stream, tag, 0, payload)
        )

    @locked
    def track(self, request: EngineRequest) -> None:
        """Have closing wait for `request`: a stream until it ends, another until `untrack`."""
        if not request.done:
            self.sending.add(request)

    @locked
    def untrack(self, *requests: EngineRequest) -> None:
        self.sending.difference_update(requests)

    # Arriving

    def arrived(self, peer: Connection, frame: Frame) -> None:
        payload = frame.payload.tobytes()
        if len(payload) < _HEAD.size:
            raise ProtocolError("a message's envelope cannot be read")
        length, is_object = _HEAD.unpack_from(payload)
        start = _HEAD.size + length
        layout = Layout.decode(payload[_HEAD.size : start])
        envelope = Envelope(peer.rank, frame.tag, layout, is_object, None)
        envelope.credit = len(payload) + OVERHEAD
        if frame.kind == ENVELOPE:
            envelope.stream, envelope.route = frame.call, payload[start:]
        elif len(payload) - start != layout.nbytes:
            raise ProtocolError(f"a message of {layout} has {len(payload) - start} bytes")
        else:
            envelope.data = np.frombuffer(payload, np.uint8, layout.nbytes, start)
        self.take_in(envelope)

    def take_in(self, envelope: Envelope) -> None:
        """Take in a message, which may be from this rank itself."""
        with self.progress.lock:
            envelope.arrival = self._order = self._order + 1
            self._match_or_enqueue(envelope)

    def _match_or_enqueue(self, envelope: Envelope) -> bool:
        """True if a posted receive has taken it."""
        if not (is_matched := self._match(envelope)):
            self._enqueue(envelope)
            self._answer_probes()
        return is_matched

    def read_ahead(self, sender: int) -> None:
        """`sender` has heard of a loss. Let its sends end, since their receives may never come."""
        for queues in list(self._unexpected.values()):
            for _, envelope in sorted(queues.get(sender, ())):
                self._read_ahead(envelope)

    def _read_ahead(self, envelope: Envelope) -> None:
        if self._group.lost and envelope.data is None and not envelope.route:
            self._start_stream(envelope, envelope.layout.allocate(), self._streams.counters("recv"))

    def _enqueue(self, envelope: Envelope) -> None:
        queue = self._unexpected.setdefault(envelope.tag, {}).setdefault(envelope.sender, [])
        heapq.heappush(queue, (envelope.arrival, envelope))

    def _match(self, envelope: Envelope) -> bool:
        """Give `envelope` to the oldest posted receive that fits it, if there is one."""
        oldest = None
        for source in envelope.sender, ANY:
            if queue := self._posted.get((envelope.tag, source)):
                first = next(iter(queue))
                oldest = first if oldest is None or first.order < oldest.order else oldest
        if oldest:
            self._withdraw(oldest)
            self._give(oldest, envelope)
        return oldest is not None

    def _give(self, receive: PostedReceive, envelope: Envelope) -> None:
        call, sender = receive.call, self.sender_of(envelope)
        if envelope.credit:
            self._group.peers[sender].owe(envelope.credit)
            call.counters.received[sender] += 0 if envelope.stream else envelope.layout.nbytes
            envelope.credit = 0
        call.waited_for(sender)
        receive.envelope = envelope
        del receive.call  # which refers to it, so the message would wait for the collector
        receive.finish()

    def sender_of(self, envelope: Envelope) -> int:
        if (sender := self._group.rank_of(envelope.sender)) is None:
            raise ProtocolError("a message is for a group that its sender is not in")
        return sender

    # Receiving

    @locked
    def receive(self, call: Call, src: int, tag: int) -> PostedReceive:
        """Ask for the next envelope with `tag` from the rank `src`, or from `ANY`.

        If the call is abandoned, the message goes back to its place in the order.
        """
        source = ANY if src == ANY else self._group.members[src]
        self._order += 1
        receive = PostedReceive(call, source, tag, self._order)
        call.undo.append(lambda: self._cancel(receive))
        call.add(receive)
        if receive.done:
            return receive
        if envelope := self._take(tag, source):
            self._give(receive, envelope)
            return receive
        self._posted.setdefault((tag, source), OrderedDict())[receive] = None
        self._expect(receive, src)
        return receive

    def _expect(self, receive: PostedReceive, src: int) -> None:
        if src == ANY or not (peer := self._group.peers[src]).links:
            if src != ANY:
                peer.dial()
            self._stop_if_no_sender(receive)

    @locked
    def probe(self, call: Call, src: int, tag: int, wait: bool) -> PostedReceive:
        """Ask for the oldest such envelope that no receive has taken. Either may be `ANY`."""
        probe = PostedReceive(call, ANY if src == ANY else self._group.members[src], tag, 0)
        call.add(probe)
        if not wait:
            self.progress.poll()
        if probe.done:
            return probe
        probe.envelope = self._oldest(probe)
        if probe.envelope or not wait:
            probe.finish()
        else:
            self._probes[probe] = None
            call.undo.append(lambda: self._withdraw(probe))
            self._expect(probe, src)
        return probe

    def _oldest(self, probe: PostedReceive) -> Envelope | None:
        unexpected = self._unexpected
        tags = unexpected.values() if probe.tag == ANY else [unexpected.get(probe.tag, {})]
        firsts = (queue[0][1] for queues in tags for queue in queues.values())
        fitting = (each for each in firsts if probe.source in (ANY, each.sender))
        return min(fitting, key=lambda each: each.arrival, default=None)

    def _answer_probes(self) -> None:
        for probe in list(self._probes):
            if envelope := self._oldest(probe):
                del self._probes[probe]
                probe.call.waited_for(self.sender_of(envelope))
                probe.envelope = envelope
                probe.finish()

    def receive_eagerly(
        self, src: int, tag: int, head: bytes, target: Array, counters: Counters, waiter: Waiter
    ) -> bool:
        """Fill `target` with the next message straight from its link, if it comes at once and fits.

        That is only right if no earlier receive is posted, and no earlier message is waiting.
        """
        progress, nbytes = self.progress, target.nbytes
        if self._posted or tag in self._unexpected:
            return False
        peer, context, length = self._group.peers[src], self._group.id, len(head) + nbytes
        if not (peer.links and waiter.may_spin(progress)):
            return False
        if nbytes > _SMALL:
            if not self._receive_at_once(peer, tag, target):
                return False
        elif length <= peer.links[0].direct_limit:
            wanted = MESSAGE, 0, length, context, 0, tag, 0
            if (data := peer.pull_direct(wanted, head, progress.yield_after)) is None:
                return False
            arrays.fill(target, data)
        elif frame := peer.pull(MESSAGE, context, 0, tag, progress.yield_after):
            payload = frame.payload
            if fits := len(payload) == length and payload[: len(head)].tobytes() == head:
                arrays.fill(target, payload[len(head) :])
            peer.pulled(frame, fits)
            if not fits:
                return False
        else:
            return False
        counters.received[src] += nbytes
        return True

    def _receive_at_once(self, peer: Connection, tag: int, target: Array) -> bool:
        """In shared memory, take an envelope and its one segment, and make no `Transfer`."""
        group, yield_after = self._group, self.progress.yield_after
        is_one_copy = target.nbytes <= self._segment_size and target.flags.c_contiguous
        if not (is_one_copy and group.topology.medium is Medium.MEMORY):
            return False
        peer.pull(ENVELOPE, group.id, -1, tag, yield_after)  # no call is -1, so it gets queued
        if not (queue := self._unexpected.get(tag, {}).get(peer.rank)):
            return False
        _, envelope = queue[0]
        if envelope.data is not None or envelope.stream in self._streams.matching.unexpected:
            return False
        if envelope.route or envelope.is_object or envelope.layout != Layout.of(target):
            return False
        if not (frame := peer.pull(EAGER, group.id, envelope.stream, first_tag(0, 0), yield_after)):
            return False
        if fits := len(frame.payload) == target.nbytes:
            copy_bytes(arrays.raw(target).data, frame.payload)
            self._take(tag, peer.rank)
        peer.pulled(frame, fits)
        peer.owe(envelope.credit * fits)
        return fits

    @locked
    def read(self, call: Call, envelope: Envelope, target: Array | None) -> bool:
        """Start the stream of a matched message. True if it fills the contiguous `target`."""
        direct = target is not None and target.flags.c_contiguous
        room = target if target is not None and direct else envelope.layout.allocate()
        body = self._start_stream(envelope, room, call.counters)

        def leave_target() -> None:
            envelope.data = arrays.raw(room).copy()
            body.rebind(envelope.data)

        if direct:
            call.undo.append(leave_target)
        return direct

    def _start_stream(self, envelope: Envelope, room: Array, counters: Counters) -> Transfer:
        envelope.data, sender = arrays.raw(room), self.sender_of(envelope)
        body = self._streams.stream(envelope.stream, sender, envelope.data, counters, send=False)
        envelope.body = body
        return body

    def _take(self, tag: int, source: int) -> Envelope | None:
        queues = self._unexpected.get(tag)
        if queues and source == ANY:
            source = min(queues, key=lambda sender: queues[sender][0][0])
        if not queues or source not in queues:
            return None
        _, envelope = heapq.heappop(queues[source])
        if not queues[source]:
            del queues[source]
            if not queues:
                del self._unexpected[tag]
        return envelope

    def _withdraw(self, receive: PostedReceive) -> None:
        self._probes.pop(receive, None)
        key = receive.tag, receive.source
        if queue := self._posted.get(key):
            queue.pop(receive, None)
            if not queue:
                del self._posted[key]

    def _cancel(self, receive: PostedReceive) -> None:
        self._withdraw(receive)
        envelope = receive.envelope
        if (
            not envelope
            or not self._keeps(envelope.sender)
            or (envelope.body and envelope.body.fault)
        ):
            return
        self.put_back(envelope)

    @locked
    def put_back(self, envelope: Envelope) -> None:
        """Return a message to its place. One that never was in a queue is the oldest."""
        self._order += 1
        envelope.arrival = envelope.arrival or -self._order
        if not self._match_or_enqueue(envelope):
            self._read_ahead(envelope)

    # Ending

    def peer_left(self) -> None:
        for receive in [each for queue in (*self._posted.values(), self._probes) for each in queue]:
            self._stop_if_no_sender(receive)

    def _stop_if_no_sender(self, receive: PostedReceive) -> None:
        """Stop `receive` if every rank that could send to it has left."""
        group, partner = self._group, receive.call.partner
        assert partner is not None
        last = None
        for rank in range(group.size) if partner == ANY else (partner,):
            if rank != group.rank and not group.peers[last := rank].gone:
                return
        if last is not None:
            self._withdraw(receive)
            receive.call.on_departure(last)

    def _keeps(self, sender: int) -> bool:
        return not (self._group.final_fault or sender in self._group.endpoint.losses)

    def interrupt(self) -> None:
        """A fault has stopped the posted receives. Drop the messages that can never be received."""
        self._posted.clear()
        self._probes.clear()
        unexpected, self._unexpected = self._unexpected, {}
        for queues in unexpected.values():
            for _, envelope in (each for queue in queues.values() for each in queue):
                if self._keeps(envelope.sender):
                    self._enqueue(envelope)
                elif envelope.credit:
                    self._group.endpoint.connection(envelope.sender).owe(envelope.credit)
        if self._group.final_fault:
            self.sending.clear()
