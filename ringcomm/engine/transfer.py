"""Running a schedule: lane k runs the whole plan on the k-th segment of every chunk.

Lanes touch disjoint memory, so a plan that is right for one is right for all, and several running
at once are what pipelines it. Everything here happens under the engine's lock.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ringcomm.arrays import Array
from ringcomm.engine import kinds
from ringcomm.engine.faults import Fault
from ringcomm.engine.goal import Goal
from ringcomm.engine.schedule import Move, Schedule
from ringcomm.errors import ProtocolError
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.call import Call
    from ringcomm.engine.peer import Peer

# A frame's `step` is phase, lane and ordinal, from the high bits down.
PHASE_SHIFT, _LANE_SHIFT = 44, 18


def absorb(
    call: "Call",
    schedule: Schedule,
    views: Sequence[Array],
    move: Move,
    size: int,
    payload: memoryview,
) -> None:
    """Store or reduce a message that has arrived."""
    mine = into = views[move.slot][move.start : move.start + size]
    if move.mine is None:
        into.data.cast("B")[:] = payload
        return
    assert schedule.kernel
    slot, start, _ = move.mine
    if slot != move.slot or start != move.start:
        mine = views[slot][start : start + size]
    theirs = np.frombuffer(payload, schedule.dtype)
    if move.mine_first:
        call.engine.quietly(schedule.kernel, mine, theirs, into)
    else:
        call.engine.quietly(schedule.kernel, theirs, mine, into)


class Transfer(Goal):
    __slots__ = ("arrays", "call", "lanes", "phase", "schedule", "spare", "started")

    def __init__(self, call: "Call", phase: int, schedule: Schedule, arrays: Sequence[Array]):
        self.done, self.fault, self.wake = False, None, None
        self.call, self.phase, self.schedule, self.arrays = call, phase, schedule, arrays
        self.started = 0
        self.lanes: set[Lane] = set()
        self.spare: list[Array] = []

    def fill(self, queued: tuple[Move, Frame] | None = None) -> None:
        """Start lanes until the window is full, and finish if none is left.

        `queued` is a send of the first stage that was made already, and has yet to leave.
        """
        schedule, lanes = self.schedule, self.lanes
        while self.started < schedule.lanes and len(lanes) < schedule.window and not self.done:
            lane = Lane(self, self.started)
            self.started += 1
            lanes.add(lane)
            if queued:
                lane.await_send(*queued)
            if lane.advance() and self.started < schedule.lanes:
                # Nothing made that lane wait, so nothing would stop this loop from taking seconds.
                self.call.engine.defer(self)
                return
        if not lanes and not self.done:
            self.call.transfer_ended(self)
            self.finish()

    def stop(self, fault: Fault) -> None:
        if not self.done:
            self._let_go()
            self.lanes.clear()
            self.call.transfer_ended(self)
            super().stop(fault)

    def rebind(self, arrays: Sequence[Array]) -> None:
        """Go on with copies of the arrays, and never touch the present ones again."""
        self._let_go()
        self.arrays = arrays
        for lane in self.lanes:
            lane.views[: len(arrays)] = (array[lane.offset :] for array in arrays)

    def _let_go(self) -> None:
        for lane in self.lanes:
            for _, frame in lane.queued:
                if frame.sender:
                    frame.unpin()
        for peer in self.awaited():
            peer.unplace()

    def awaited(self) -> "set[Peer]":
        """The peers that this transfer cannot go on without."""
        peers = {peer for lane in self.lanes for peer, frame in lane.queued if frame.sender}
        posted = self.call.posted.values()
        return peers | {move.peer for lane, move, _ in posted if lane.transfer is self}


class Lane:
    __slots__ = ("index", "offset", "queued", "stage", "transfer", "views", "waiting")

    def __init__(self, transfer: Transfer, index: int) -> None:
        schedule = transfer.schedule
        self.transfer, self.index = transfer, index
        self.offset = offset = index * schedule.segment
        self.views = [a[offset:] for a in transfer.arrays] if index else [*transfer.arrays]
        if schedule.scratch:
            spare = transfer.spare
            self.views.append(spare.pop() if spare else np.empty(schedule.scratch, schedule.dtype))
        self.stage = self.waiting = 0
        self.queued: list[tuple[Peer, Frame]] = []

    def advance(self) -> bool:
        """Start stages until one has to wait. True if none did, and the lane has ended."""
        transfer, views, offset = self.transfer, self.views, self.offset
        call, schedule = transfer.call, transfer.schedule
        stages, segment = schedule.stages, schedule.segment
        step = transfer.phase << PHASE_SHIFT | self.index << _LANE_SHIFT
        while self.stage < len(stages):
            sends, copies, receives = stages[self.stage]
            self.stage += 1
            for move in sends:
                if (size := move.size - offset) > 0 or not offset:
                    end = move.start + (size if size < segment else segment)
                    payload = views[move.slot][move.start : end].data.cast("B")
                    frame = Frame(
                        kinds.DATA,
                        call.context.id,
                        call.id,
                        step | move.ordinal,
                        call.spec.fingerprint,
                        payload,
                    )
                    call.tally.sent[move.peer.rank] += len(payload)
                    if not move.peer.send_data(frame, self.index):
                        self.await_send(move, frame)
            for (source, start, size), (into, to, _) in copies:
                if (size := min(size - offset, segment)) > 0 and not transfer.done:
                    views[into][to : to + size] = views[source][start : start + size]
            for move in receives:
                if (size := move.size - offset) > 0 or not offset:
                    self._post(move, step | move.ordinal, size if size < segment else segment)
            if self.waiting or transfer.done:
                return False
        self._end()
        return True

    def await_send(self, move: Move, frame: Frame) -> None:
        frame.sender = self
        self.queued.append((move.peer, frame))
        self.waiting += 1
        if move.snapshot or self.transfer.done:
            frame.unpin()
        if move.peer.gone:
            self.transfer.call.deserted_by(move.peer)

    def _post(self, move: Move, step: int, size: int) -> None:
        call, peer = self.transfer.call, move.peer
        if self.transfer.done:
            return
        if call.early and (frame := call.early.pop((peer.rank, step), None)):
            if frame.kind == kinds.DATA:
                self.absorb(move, size, frame.payload)
                call.tally.received[peer.rank] += len(frame.payload)
                peer.consumed(frame)
                return
            peer.invite(frame)
        call.posted[peer.rank, step] = self, move, size
        self.waiting += 1
        if peer.gone:
            call.deserted_by(peer)
        elif not peer.links:
            peer.dial()

    def target(self, move: Move, size: int) -> memoryview:
        return self.views[move.slot][move.start : move.start + size].data.cast("B")

    def absorb(self, move: Move, size: int, payload: memoryview) -> None:
        call, schedule = self.transfer.call, self.transfer.schedule
        if len(payload) != size * schedule.dtype.itemsize:
            text = f"{call.spec.text} got a frame of the wrong length"
            raise ProtocolError(text, ranks=[move.peer.rank])
        absorb(call, schedule, self.views, move, size, payload)

    def step_done(self) -> None:
        self.waiting -= 1
        if not self.waiting and not self.transfer.done:
            if self.queued:
                self.transfer.call.waited_for(self.queued[-1][0])
                self.queued.clear()
            if self.advance():
                self.transfer.fill()

    def _end(self) -> None:
        transfer = self.transfer
        schedule, call = transfer.schedule, transfer.call
        for slot, start, size in schedule.averaged:
            assert schedule.reduction
            end = start + max(0, min(size - self.offset, schedule.segment))
            values = self.views[slot][start:end]
            call.engine.quietly(schedule.reduction.divide, values, call.context.size)
        if schedule.scratch:
            transfer.spare.append(self.views[-1])
        transfer.lanes.remove(self)
