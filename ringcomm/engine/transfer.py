"""Running a schedule: lane k runs the whole plan on the k-th segment of every chunk.

Lanes touch disjoint memory, so a plan that is right for one is right for all, and several running
at once are what pipelines it. Everything here happens under the engine's lock.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ringcomm.engine import kinds
from ringcomm.engine.faults import Fault
from ringcomm.engine.goal import Goal
from ringcomm.engine.progress import SLICE
from ringcomm.engine.schedule import NEVER, Move, Schedule
from ringcomm.engine.sprint import Rest, sprint
from ringcomm.errors import ProtocolError
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.call import Call
    from ringcomm.engine.peer import Peer

# A frame's `step` is phase, lane and ordinal, from the high bits down.
PHASE_SHIFT, _LANE_SHIFT = 44, 18


class Transfer(Goal):
    __slots__ = ("arrays", "call", "lanes", "phase", "schedule", "spare", "started")

    def __init__(self, call: "Call", phase: int, schedule: Schedule, arrays: Sequence[Array]):
        self.done, self.fault, self.wake = False, None, None
        self.call, self.phase, self.schedule, self.arrays = call, phase, schedule, arrays
        self.started = 0
        self.lanes: set[Lane] = set()
        self.spare: list[Array] = []

    def fill(self) -> None:
        """Start lanes until the window is full, and finish if none is left."""
        schedule, lanes, engine = self.schedule, self.lanes, self.call.engine
        while self.started < schedule.lanes and len(lanes) < schedule.window and not self.done:
            if schedule.lockstep and self._may_sprint():
                if not lanes:
                    engine.defer(self)  # a sprint reads from links, and one may be calling this
                return
            if Lane(self).advance() and self.started < schedule.lanes:
                # Nothing made that lane wait, so nothing would stop this loop from taking seconds.
                engine.defer(self)
                return
        if not lanes and not self.done:
            self.call.transfer_ended(self)
            self.finish()

    def resume(self) -> None:
        """Go on after being deferred: if it can, with a slice of sprints, one lane at a time."""
        call, schedule = self.call, self.schedule
        if schedule.lockstep and not self.lanes and self._may_sprint():
            until, hurried = call.engine.clock() + SLICE, True
            while hurried and self.started < schedule.lanes and not self.done:
                lane = Lane(self)
                # The last lane posts its receives, so that what the engine reads has a place.
                if hurried := call.engine.clock() < until:
                    lane.take_over(sprint(call, schedule, lane.views, lane.step, lane.offset))
                if not lane.advance():
                    return
        self.fill()

    def take_over(self, rest: Rest) -> None:
        """Start with what a sprint left of the only lane."""
        lane = Lane(self)
        lane.take_over(rest)
        if lane.advance():
            self.fill()

    def _may_sprint(self) -> bool:
        call = self.call
        alone = len(call.context.calls) == len(call.goals) == 1
        return alone and call.engine.progress.may_sprint(waiters=bool(self.wake))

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
        if self.schedule.ticket_from != NEVER:
            self.call.engine.tickets.void()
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
    """The next lane of a transfer."""

    __slots__ = (
        *("index", "offset", "paced", "step", "transfer", "views"),
        *("queued", "stages", "waiting"),
    )

    def __init__(self, transfer: Transfer) -> None:
        schedule, index = transfer.schedule, transfer.started
        transfer.started += 1
        transfer.lanes.add(self)
        self.transfer, self.index = transfer, index
        self.step = transfer.phase << PHASE_SHIFT | index << _LANE_SHIFT
        self.offset = offset = index * schedule.segment
        self.views = [a[offset:] for a in transfer.arrays] if index else [*transfer.arrays]
        if schedule.scratch:
            spare = transfer.spare
            self.views.append(spare.pop() if spare else np.empty(schedule.scratch, schedule.dtype))
        self.stages = iter(schedule.stages)
        self.paced = schedule.paced and index > 0
        self.waiting = 0
        self.queued: list[tuple[Peer, Frame]] = []

    def take_over(self, rest: Rest | None) -> None:
        self.stages = iter(rest.stages if rest else ())
        if rest and rest.queued:
            self._await_send(*rest.queued)

    def advance(self) -> bool:
        """Start stages until one has to wait. True if none did, and the lane has ended."""
        transfer, views, offset, step = self.transfer, self.views, self.offset, self.step
        call, schedule = transfer.call, transfer.schedule
        segment = schedule.segment
        for sends, copies, receives in self.stages:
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
                    if len(payload) >= schedule.ticket_from and not move.snapshot:
                        send = move.peer.send_ticket
                    else:
                        send = move.peer.send_paced if self.paced else move.peer.send_data
                    if not send(frame, self.index):
                        self._await_send(move, frame)
                        if transfer.done:  # that peer has left
                            return False
            if copies and not transfer.done:
                schedule.copy(copies, views, offset)
            for move in receives:
                if (size := move.size - offset) > 0 or not offset:
                    self._post(move, step | move.ordinal, size if size < segment else segment)
            if self.waiting or transfer.done:
                return False
        self._end()
        return True

    def _await_send(self, move: Move, frame: Frame) -> None:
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
            if self.take(move, size, frame, False):
                return
        elif self.paced:
            peer.invite(call.context.id, call.id, step)
        call.posted[peer.rank, step] = self, move, size
        self.waiting += 1
        if peer.gone:
            call.deserted_by(peer)
        elif not peer.links:
            peer.dial()

    def target(self, move: Move, size: int) -> memoryview:
        return self.views[move.slot][move.start : move.start + size].data.cast("B")

    def take(self, move: Move, size: int, frame: Frame, placed: bool) -> bool:
        """Take a message, or the offer of one. False if the message is still to come."""
        call, schedule, peer = self.transfer.call, self.transfer.schedule, move.peer
        length = size * schedule.dtype.itemsize
        if frame.kind == kinds.OFFER:
            if not peer.accept(frame, None if move.mine else self.target(move, size)):
                return False
        elif len(frame.payload) != length:
            text = f"{call.spec.text} got a frame of the wrong length"
            raise ProtocolError(text, ranks=[peer.rank])
        elif not placed:
            schedule.absorb(move, self.views, size, frame.payload)
        call.tally.received[peer.rank] += length
        peer.consumed(frame)
        return True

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
        transfer.lanes.discard(self)
