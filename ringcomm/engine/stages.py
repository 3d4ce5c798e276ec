"""The message executor's interpreter: it runs the stages of a schedule on one segment.

It is a generator, which runs until a stage must wait. It then yields the frames that have yet to
leave and the receives whose frames have yet to come, and is resumed once those are done. A call
whose peers are ready therefore ends inline, with nothing posted and no request made.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ringcomm.engine.group import Group
from ringcomm.engine.matching import Matching
from ringcomm.engine.schedule import Move, Schedule
from ringcomm.engine.stats import Counters
from ringcomm.errors import ProtocolError
from ringcomm.support.arrays import Array
from ringcomm.support.memory import copy_bytes
from ringcomm.transport.frames import EAGER, RTS, Frame

Waits = tuple[list[tuple[Frame, Move]], list[tuple[Move, int]]]
"""The frames that are queued, and the receives that are missing with their sizes."""


def first_tag(phase: int, segment: int) -> int:
    """A frame's tag is these two and then the ordinal of its move, from the high bits down."""
    return phase << 44 | segment << 18


def run_stages(
    group: Group,
    matching: Matching,
    schedule: Schedule,
    views: Sequence[Array],
    counters: Counters,
    call: int,
    fingerprint: int,
    index: int = 0,
    tags: int = 0,
    spin: bool = False,
) -> Iterator[Waits]:
    """Run segment number `index`, at which `views` start, and whose first tag is `tags`.

    With `spin`, a receive reads its link itself, until the first time that it has to wait.
    """
    longest, context, peers = schedule.segment_size, group.id, group.peers
    offset, unexpected = index * longest, matching.unexpected
    for sends, copies, receives in schedule.stages:
        waits: Waits = [], []
        for move in sends:
            if (size := move.size - offset) <= 0 and offset:
                continue
            end = move.start + (size if size < longest else longest)
            peer, tag = peers[move.peer], tags | move.ordinal
            payload = views[move.array][move.start : end].data.cast("B")
            counters.sent[move.peer] += len(payload)
            if spin and peer.send_direct(EAGER, context, call, tag, fingerprint, payload):
                continue
            frame = Frame(EAGER, context, call, tag, fingerprint, payload)
            if len(payload) >= schedule.cma_from and not move.snapshot:
                descriptor = group.endpoint.descriptors.issue(np.asarray(payload))
                peer.request_to_send(frame, index, memoryview(descriptor))
            elif not peer.spend(frame):
                peer.request_to_send(frame, index)
            elif peer.send(frame, index):
                continue
            if move.snapshot:
                frame.copy_payload()
            waits[0].append((frame, move))
            spin = False  # or reading a CTS could end this frame before its `sender` is set
        for (source, start, size), (into, to, _) in copies:
            if (size := min(size - offset, longest)) > 0:
                part = views[source][start : start + size].data.cast("B")
                copy_bytes(views[into][to : to + size].data.cast("B"), part)
        for move in receives:
            if (size := move.size - offset) <= 0 and offset:
                continue
            size = size if size < longest else longest
            peer, tag = peers[move.peer], tags | move.ordinal
            if spin and not (call in unexpected and (call, peer.rank, tag) in unexpected[call]):
                length, yield_after = size * schedule.dtype.itemsize, group.progress.yield_after
                if peer.links and length <= peer.links[0].direct_limit:
                    wanted = EAGER, 0, length, context, call, tag, fingerprint
                    if (got := peer.pull_direct(wanted, b"", yield_after)) is not None:
                        absorb(group, schedule, views, counters, move, size, got)
                        continue
                elif pulled := peer.pull(EAGER, context, call, tag, yield_after):
                    if fits := pulled.fingerprint == fingerprint and len(pulled.payload) == length:
                        absorb(group, schedule, views, counters, move, size, pulled.payload)
                    peer.pulled(pulled, fits)
                    if fits:
                        continue
                spin = False
            frame_here = matching.take((call, peer.rank, tag), fingerprint)
            if not (
                frame_here and take(group, schedule, views, counters, move, size, frame_here, False)
            ):
                waits[1].append((move, size))
        if waits[0] or waits[1]:
            spin = False
            yield waits
    for array, start, size in schedule.averaged:
        assert schedule.reduction
        values = views[array][start : start + max(0, min(size - offset, longest))]
        group.progress.quietly(schedule.reduction.divide, values, group.size)


def target(views: Sequence[Array], move: Move, size: int) -> memoryview:
    return views[move.array][move.start : move.start + size].data.cast("B")


def take(
    group: Group,
    schedule: Schedule,
    views: Sequence[Array],
    counters: Counters,
    move: Move,
    size: int,
    frame: Frame,
    placed: bool,
) -> bool:
    """Store or reduce a message, or answer its RTS. False if the data is still to come."""
    peer, length = group.peers[move.peer], size * schedule.dtype.itemsize
    if frame.kind == RTS:
        if not peer.accept(frame, None if move.mine else target(views, move, size)):
            return False
    elif len(frame.payload) != length:
        raise ProtocolError("a frame has the wrong length for its call", ranks=[peer.rank])
    if placed or frame.kind == RTS:
        counters.received[move.peer] += length
    else:
        absorb(group, schedule, views, counters, move, size, frame.payload)
    peer.consumed(frame)
    return True


def absorb(
    group: Group,
    schedule: Schedule,
    views: Sequence[Array],
    counters: Counters,
    move: Move,
    size: int,
    payload: memoryview,
) -> None:
    counters.received[move.peer] += len(payload)
    mine = into = views[move.array][move.start : move.start + size]
    if not (move.mine and schedule.kernel):
        copy_bytes(into.data.cast("B"), payload)
        return
    array, start, _ = move.mine
    if array != move.array or start != move.start:
        mine = views[array][start : start + size]
    theirs = np.frombuffer(payload, schedule.dtype)
    if move.mine_first:
        group.progress.quietly(schedule.kernel, mine, theirs, into)
    else:
        group.progress.quietly(schedule.kernel, theirs, mine, into)
