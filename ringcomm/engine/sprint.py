"""The short cut for a transfer of one lane, when nothing else is going on.

Most of a small collective's time is bookkeeping for waiting: posting receives, polling, matching.
A sprint does without, for as long as every send leaves at once and the next frame on a link is the
one that it needs. At the first thing that goes otherwise, an ordinary `Transfer` takes over.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ringcomm.arrays import Array
from ringcomm.engine.goal import Goal
from ringcomm.engine.kinds import DATA
from ringcomm.engine.schedule import Move, Schedule, Stage
from ringcomm.engine.transfer import PHASE_SHIFT, Transfer, absorb
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.call import Call

_DETOURS = 3
_FINISHED = Goal()
_FINISHED.finish()


def sprint(call: "Call", phase: int, schedule: Schedule, arrays: Sequence[Array]) -> Goal:
    """Needs the engine's lock, and holds it while it polls."""
    views = (*arrays, np.empty(schedule.scratch, schedule.dtype)) if schedule.scratch else arrays
    context, id, fingerprint = call.context.id, call.id, call.spec.fingerprint
    step = phase << PHASE_SHIFT
    for stage in schedule.stages:
        sends, copies, receives = stage
        for move in sends:
            payload = views[move.slot][move.start : move.start + move.size].data.cast("B")
            frame = Frame(DATA, context, id, step | move.ordinal, fingerprint, payload)
            call.tally.sent[move.peer.rank] += len(payload)
            if not move.peer.send_data(frame, 0):
                rest = stage._replace(sends=sends[sends.index(move) + 1 :])
                return _hand_over(call, phase, schedule, views, stage, rest, (move, frame))
        for (source, start, size), (into, to, _) in copies:
            views[into][to : to + size] = views[source][start : start + size]
        for move in receives:
            if not _receive(call, schedule, views, move, step | move.ordinal):
                rest = Stage([], [], receives[receives.index(move) :])
                return _hand_over(call, phase, schedule, views, stage, rest)
    return _FINISHED


def _receive(
    call: "Call", schedule: Schedule, views: Sequence[Array], move: Move, step: int
) -> bool:
    peer, context = move.peer, call.context
    length = move.size * schedule.dtype.itemsize
    for _ in range(_DETOURS):
        if context.halted:
            return False
        if call.early and (frame := call.early.get((peer.rank, step))):
            if frame.kind != DATA or len(frame.payload) != length:
                return False
            absorb(call, schedule, views, move, move.size, frame.payload)
            call.tally.received[peer.rank] += length
            peer.consumed(call.early.pop((peer.rank, step)))
            return True
        if not peer.links:
            return False
        link, heard = peer.links[0], peer.frames_heard
        payload = link.take((DATA, length, context.id, call.id, step, call.spec.fingerprint))
        if payload is not None:
            absorb(call, schedule, views, move, move.size, payload)
            link.settle()
            call.tally.received[peer.rank] += length
            peer.took(length)
            return True
        if peer.frames_heard == heard:  # otherwise something else came first, such as credit
            return False
    return False


def _hand_over(
    call: "Call",
    phase: int,
    schedule: Schedule,
    views: Sequence[Array],
    stage: Stage,
    rest: Stage,
    queued: tuple[Move, Frame] | None = None,
) -> Transfer:
    """Go on with the `rest` of `stage`, and the stages after it."""
    later = schedule.stages[schedule.stages.index(stage) + 1 :]
    remainder = dataclasses.replace(schedule, stages=[rest, *later], scratch=0)
    return call.start(Transfer(call, phase, remainder, views), queued)
