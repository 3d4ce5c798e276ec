"""The message executor. It runs a schedule once for each *segment* of the chunks.

Segments touch disjoint memory, so a schedule that is right for one is right for all, and running
several at once pipelines it. `stages` runs each. This module posts what a segment waits for, and
resumes it when its last frame has left or arrived. Everything here runs inside the engine.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol, Self

import numpy as np

from ringcomm.engine import stages
from ringcomm.engine.faults import Fault
from ringcomm.engine.group import Group
from ringcomm.engine.matching import Key, Matching
from ringcomm.engine.request import EngineRequest
from ringcomm.engine.schedule import NEVER, Move, Schedule
from ringcomm.engine.stages import Waits
from ringcomm.engine.stats import Counters
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame


class Owner(Protocol):
    """The call that a transfer is part of."""

    id: int
    fingerprint: int
    group: Group
    counters: Counters

    def describe(self) -> str: ...
    def add(self, request: EngineRequest) -> None: ...
    def waited_for(self, rank: int) -> None: ...
    def on_departure(self, rank: int) -> None: ...
    def transfer_ended(self, transfer: EngineRequest) -> None: ...


class Transfer(EngineRequest):
    __slots__ = ("arrays", "matching", "owner", "phase", "schedule", "segments", "spare", "started")

    def __init__(
        self,
        owner: Owner,
        matching: Matching,
        phase: int,
        schedule: Schedule,
        arrays: Sequence[Array],
    ) -> None:
        self.done, self.fault, self.wake = False, None, None
        self.owner, self.matching, self.phase = owner, matching, phase
        self.schedule, self.arrays = schedule, arrays
        self.started = 0
        self.segments: set[Segment] = set()
        self.spare: list[Array] = []

    def resume(self, spin: bool = False) -> None:
        """Start segments until the window is full, and finish if none is left.

        `spin` says that the caller is about to wait for this transfer and nothing else.
        """
        schedule, segments = self.schedule, self.segments
        while self.started < schedule.segments and len(segments) < schedule.window:
            if self.done:
                return
            if self._next(spin).advance() and self.started < schedule.segments:
                # Nothing made that segment wait, so this loop could go on for seconds.
                self.owner.group.progress.defer(self)
                return
        if not segments and not self.done:
            self.finish()

    def _next(self, spin: bool) -> "Segment":
        owner, schedule, index = self.owner, self.schedule, self.started
        offset = index * schedule.segment_size
        views = [array[offset:] for array in self.arrays] if index else [*self.arrays]
        if schedule.scratch:
            spare = self.spare
            views.append(spare.pop() if spare else np.empty(schedule.scratch, schedule.dtype))
        tag = stages.first_tag(self.phase, index)
        run = stages.run_stages(
            *(owner.group, self.matching, schedule, views, owner.counters),
            *(owner.id, owner.fingerprint, index, tag, spin),
        )
        return Segment(self, views, tag, run)

    def adopt(self, views: Sequence[Array], run: Iterator[Waits], waits: Waits) -> Self:
        """Go on with a single segment that began inline, and now `waits`."""
        tag = stages.first_tag(self.phase, 0)
        if Segment(self, [*views], tag, itertools.chain([waits], run)).advance():
            self.resume()
        return self

    def stop(self, fault: Fault) -> None:
        if not self.done:
            self._let_go()
            for segment in self.segments:
                for key, _ in segment.posted:
                    self.matching.posted.pop(key, None)
            self.segments.clear()
            super().stop(fault)

    def finish(self) -> None:
        self.owner.transfer_ended(self)
        super().finish()
        self.arrays = ()  # last, since `detach` needs them if an exception interrupts this

    def rebind(self, copy: Array) -> None:
        """Go on in `copy` of the one array, and never touch the present one again."""
        if not self.done:
            self._let_go()
            self.arrays = (copy,)
            for segment in self.segments:
                segment.views[0] = copy[segment.offset :]

    def detach(self) -> None:
        if not self.done:
            self.rebind(self.arrays[0].copy())

    def _let_go(self) -> None:
        group = self.owner.group
        if self.schedule.cma_from != NEVER:
            group.endpoint.descriptors.invalidate()
        for segment in self.segments:
            for frame, _ in segment.queued:
                if frame.sender:
                    frame.copy_payload()
        for rank in self.awaited():
            group.peers[rank].unplace()

    def awaited(self) -> set[int]:
        posted, segments = self.matching.posted, self.segments
        ranks = {move.peer for each in segments for frame, move in each.queued if frame.sender}
        return ranks | {rank for each in segments for key, rank in each.posted if key in posted}


class Segment:
    __slots__ = (
        *("fingerprint", "offset", "run", "tag", "transfer", "views"),
        *("posted", "queued", "waiting"),
    )

    def __init__(
        self, transfer: Transfer, views: list[Array], tag: int, run: Iterator[Waits]
    ) -> None:
        self.transfer, self.views, self.tag = transfer, views, tag
        self.run = run
        """The cursor."""
        self.fingerprint = transfer.owner.fingerprint
        self.offset = transfer.started * transfer.schedule.segment_size
        self.waiting = 0
        self.queued: list[tuple[Frame, Move]] = []
        self.posted: list[tuple[Key, int]] = []
        transfer.started += 1
        transfer.segments.add(self)

    def advance(self) -> bool:
        """Run stages until one has to wait. True if none did, and the segment has ended."""
        transfer = self.transfer
        if waits := next(self.run, None):
            self._wait_for(*waits)
            return False
        if transfer.schedule.scratch:
            transfer.spare.append(self.views[-1])
        transfer.segments.discard(self)
        return True

    def _wait_for(self, queued: list[tuple[Frame, Move]], missing: list[tuple[Move, int]]) -> None:
        transfer, owner = self.transfer, self.transfer.owner
        if transfer.done:  # a frame that the segment read itself has failed the group
            for frame, _ in queued:
                frame.copy_payload()
            return None
        peers, needed = owner.group.peers, []
        self.queued, self.posted, self.waiting = queued, [], len(queued) + len(missing)
        for frame, move in queued:
            frame.sender = self
            needed.append(move.peer)
        for move, size in missing:
            key = owner.id, peers[move.peer].rank, self.tag | move.ordinal
            transfer.matching.posted[key] = self, move, size
            self.posted.append((key, move.peer))
            needed.append(move.peer)
        for rank in needed:
            if not (peer := peers[rank]).links:
                if peer.gone:
                    return owner.on_departure(rank)
                peer.dial()
        return None

    def target(self, move: Move, size: int) -> memoryview:
        return stages.target(self.views, move, size)

    def take(self, move: Move, size: int, frame: Frame, placed: bool) -> bool:
        owner, schedule = self.transfer.owner, self.transfer.schedule
        return stages.take(
            owner.group, schedule, self.views, owner.counters, move, size, frame, placed
        )

    def received(self, move: Move) -> None:
        self.transfer.owner.waited_for(move.peer)
        self.sent()

    def sent(self) -> None:
        self.waiting -= 1
        if not self.waiting and not self.transfer.done:
            if self.queued:
                self.transfer.owner.waited_for(self.queued[-1][1].peer)
            self.queued, self.posted = [], []
            if self.advance():
                self.transfer.resume()
