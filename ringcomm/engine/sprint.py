"""The short cut for a lane, when nothing else is going on.

Most of a message's time in Python is bookkeeping for waiting: posting receives, polling, matching.
A sprint does without, for as long as every send leaves at once and the next frame on a link is the
one that it needs. At the first thing that goes otherwise, an ordinary `Lane` takes over.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ringcomm.engine.kinds import DATA
from ringcomm.engine.schedule import Move, Schedule, Stage
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.call import Call

_DETOURS = 3


class Rest(NamedTuple):
    """What a sprint left undone."""

    stages: list[Stage]
    queued: tuple[Move, Frame] | None = None
    """A send that was made, and has yet to leave."""


def sprint(
    call: "Call", schedule: Schedule, views: Sequence[Array], step: int, offset: int
) -> Rest | None:
    """Run the lane whose `views` start at `offset`. Holds the engine's lock while it polls."""
    context, id, fingerprint = call.context.id, call.id, call.spec.fingerprint
    segment = schedule.segment
    for stage in schedule.stages:
        sends, copies, receives = stage
        for move in sends:
            if (size := move.size - offset) > 0 or not offset:
                end = move.start + (size if size < segment else segment)
                payload = views[move.slot][move.start : end].data.cast("B")
                frame = Frame(DATA, context, id, step | move.ordinal, fingerprint, payload)
                call.tally.sent[move.peer.rank] += len(payload)
                if not move.peer.send_data(frame, 0):
                    rest = Stage(sends[sends.index(move) + 1 :], copies, receives)
                    return Rest([rest, *schedule.after(stage)], (move, frame))
        if copies:
            schedule.copy(copies, views, offset)
        for move in receives:
            if (size := move.size - offset) > 0 or not offset:
                size = size if size < segment else segment
                if not _receive(call, schedule, views, move, size, step | move.ordinal):
                    rest = Stage([], [], receives[receives.index(move) :])
                    return Rest([rest, *schedule.after(stage)])
    return None


def _receive(
    call: "Call", schedule: Schedule, views: Sequence[Array], move: Move, size: int, step: int
) -> bool:
    peer, context = move.peer, call.context
    length = size * schedule.dtype.itemsize
    for _ in range(_DETOURS):
        if context.halted:
            return False
        if call.early and (frame := call.early.get((peer.rank, step))):
            if frame.kind != DATA or len(frame.payload) != length:
                return False
            schedule.absorb(move, views, size, frame.payload)
            call.tally.received[peer.rank] += length
            peer.consumed(call.early.pop((peer.rank, step)))
            return True
        if not peer.links:
            return False
        link, heard = peer.links[0], peer.frames_heard
        if taken := link.take((DATA, length, context.id, call.id, step, call.spec.fingerprint)):
            schedule.absorb(move, views, size, taken[0])
            link.settle()
            call.tally.received[peer.rank] += length
            peer.frames_heard += 1
            peer.account(length, taken[1])
            return True
        if peer.frames_heard == heard:  # otherwise something else came first, such as credit
            return False
    return False
