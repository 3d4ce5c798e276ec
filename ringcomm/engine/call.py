"""One operation of one rank, from the moment it takes its place in the order until it returns."""

import hashlib
import math
from collections.abc import Awaitable, Sequence
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ringcomm.engine.faults import Fault, describe_exception
from ringcomm.engine.goal import Goal
from ringcomm.engine.ledger import Tally
from ringcomm.engine.schedule import Move, Schedule
from ringcomm.engine.sprint import Rest, sprint
from ringcomm.engine.transfer import PHASE_SHIFT, Lane, Transfer
from ringcomm.errors import CollectiveTimeoutError
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.context import Context
    from ringcomm.engine.peer import Peer
    from ringcomm.engine.waiting import Waiter

Site = tuple[CodeType, int]
"""Where a call was made: code, and an offset in it. The line is only worked out if needed."""
_FINISHED = Goal()
_FINISHED.finish()


def digest(text: str) -> int:
    data = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(data, "little")


class Spec(NamedTuple):
    """What a call is. Ranks whose fingerprints differ do not exchange data."""

    text: str
    fingerprint: int = 0

    @classmethod
    def of(cls, operation: str, /, *arguments: object, **options: object) -> "Spec":
        named = (f"{name}={value}" for name, value in options.items() if value is not None)
        text = f"{operation}({', '.join([*map(str, arguments), *named])})"
        fingerprint = digest(text)
        return cls(text if len(text) < 300 else f"{text[:260]}... #{fingerprint:x})", fingerprint)


def check_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must not be negative, but is {timeout}")
    return timeout


class Call:
    """Used as `with call.collective(...):` around the transfers that it launches and waits for.

    Leaving that block by an exception stops them, and fails the group if the call is a collective.
    """

    __slots__ = (
        *("context", "engine", "site", "waiter"),
        *("goals", "id", "key", "partner", "spec", "started", "timeout"),
        *("early", "phases", "posted"),
        *("heard", "tally"),
    )

    id: int
    spec: Spec
    key: str | None
    partner: int | None
    """The other rank of a point-to-point call; -1 for any. `None` in a collective."""
    started: float
    timeout: float
    early: dict[tuple[int, int], Frame] | None
    """Messages that came before their receive was posted, by sender and step."""
    tally: Tally
    heard: float
    """When it last stopped waiting for some peer."""

    def __init__(self, context: "Context", waiter: "Waiter | None", site: Site | None) -> None:
        """A call with no `waiter` is the engine's own, and ends with its one transfer."""
        self.context, self.engine, self.waiter, self.site = context, context.engine, waiter, site
        self.goals: list[Goal] = []
        self.posted: dict[tuple[int, int], tuple[Lane, Move, int]] = {}
        self.phases = 0

    def collective(self, spec: Spec, key: str | None, timeout: float | None) -> Self:
        """Take the next place in the group's order, or in that of `key`."""
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}")
        context = self.context
        self.timeout = context.timeout if timeout is None else check_timeout(timeout)
        self.spec, self.key, self.partner, self.started = spec, key, None, self.engine.clock()
        with self.engine.lock:
            context.admit(self, context.next_id(key))
        return self

    def point_to_point(self, spec: Spec, partner: int, timeout: float | None) -> Self:
        with self.engine.lock:
            return self.begin_outside_order(spec, partner, timeout, self.context.unique_id())

    def begin_outside_order(self, spec: Spec, partner: int, timeout: float | None, id: int) -> Self:
        self.timeout = self.context.timeout if timeout is None else check_timeout(timeout)
        self.spec, self.key, self.partner, self.started = spec, None, partner, self.engine.clock()
        self.context.admit(self, id)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self.engine.lock:
            if error is not None and self.partner is None:
                self._abort(error)
            self.context.release(self)
            self.tally.calls += 1
            self.tally.seconds += self.engine.clock() - self.started
            if self.engine.tap:
                self.engine.tap.ended(self, error)

    def _abort(self, error: BaseException) -> None:
        context = self.context
        what = f"{self.spec.text}{self.where()}"
        if type(error).__name__ in ("CancelledError", "GeneratorExit"):
            reason = f"cancelled {what}"
        else:
            reason = f"abandoned {what} on {describe_exception(error)}"
        context.fail(Fault("aborted", (context.rank,), f"{context.name(context.rank)} {reason}"))

    def where(self) -> str:
        """' at file:line', if that is known."""
        if self.site is None:
            return ""
        code, offset = self.site
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return f" at {code.co_filename}:{next(lines, code.co_firstlineno)}"

    def describe(self) -> str:
        key = "" if self.key is None else f" with key {self.key!r}"
        return f"{self.spec.text}{key}{self.where()}"

    # Transfers

    def launch(self, schedule: Schedule, arrays: Sequence[Array]) -> Goal:
        """Start the call's next transfer on flat, contiguous `arrays` of the schedule's dtype."""
        engine, context, phase = self.engine, self.context, self.phases
        self.phases = phase + 1
        with engine.lock:
            try:
                alone = schedule.brief and len(context.calls) == 1 and not self.goals
                if not (alone and engine.progress.begin_sprint(self.started)) or context.halted:
                    return self.start(Transfer(self, phase, schedule, arrays))
                scratch = schedule.scratch
                views = (*arrays, np.empty(scratch, schedule.dtype)) if scratch else arrays
                if rest := sprint(self, schedule, views, phase << PHASE_SHIFT, 0):
                    transfer = Transfer(self, phase, schedule, arrays)
                    transfer.spare += views[len(arrays) :]
                    return self.start(transfer, rest)
                return _FINISHED
            except BaseException as error:
                engine.crash(error)
                raise

    def run(self, schedule: Schedule, arrays: Sequence[Array]) -> Awaitable[None]:
        """`launch`, and wait for it."""
        goal = self.launch(schedule, arrays)
        assert self.waiter
        return self.waiter.pause() if goal is _FINISHED else self.wait(goal)

    def start(self, transfer: Transfer, rest: Rest | None = None) -> Transfer:
        """Needs the lock."""
        self.goals.append(transfer)
        if self.context.halted:
            if rest and rest.queued:
                rest.queued[1].unpin()
            if self.context.fault:
                transfer.stop(self.context.fault)
        elif rest:
            transfer.take_over(rest)
        else:
            transfer.fill()
        return transfer

    def transfer_ended(self, transfer: Transfer) -> None:
        self.goals.remove(transfer)
        transfer.arrays = ()
        if self.waiter is None:
            self.context.sending.discard(transfer)
            self.context.release(self)

    async def wait(self, goal: Goal) -> None:
        """Drive the engine until `goal` is reached. Raises its fault, or at the deadline."""
        assert self.waiter
        if not await self.waiter.wait(self.engine, goal, self.started + self.timeout):
            if self.partner is not None:
                raise self._timed_out(self.partner)
            self.engine.observer.overdue(self)  # finds out whose fault it is, and fails the group
            await self.waiter.wait(self.engine, goal, math.inf)
        if goal.fault:
            raise goal.fault.error()

    def _timed_out(self, partner: int) -> CollectiveTimeoutError:
        whom = "any rank" if partner < 0 else self.context.name(partner)
        return CollectiveTimeoutError(
            f"Timed out after {self.timeout:g} s waiting for {whom} in {self.describe()}",
            ranks=[partner] if partner >= 0 else [],
        )

    def awaited(self) -> list[int]:
        """The ranks of the group that this call is waiting for directly."""
        if self.partner is not None:
            return [self.partner] if self.partner >= 0 else []
        transfers = (goal for goal in self.goals if isinstance(goal, Transfer))
        return sorted({self.context.rank_of(p) for each in transfers for p in each.awaited()})

    # What happens to it

    def arrived(self, peer: "Peer", frame: Frame, placed: bool) -> None:
        """Take a message, or the offer of one, that has this call's fingerprint."""
        key = peer.rank, frame.step
        if key not in self.posted:
            frame.unpin()
            self.early = self.early or {}
            self.early[key] = frame
            return
        lane, move, size = self.posted[key]
        if lane.take(move, size, frame, placed):
            del self.posted[key]
            self.waited_for(peer)
            lane.step_done()

    def waited_for(self, peer: "Peer") -> None:
        """Charge `peer` with the time since the last such charge. Needs the lock."""
        if self.waiter:
            since, self.heard = self.heard, self.engine.clock()
            self.tally.waited[peer.rank] += self.heard - since

    def desertion(self, peer: "Peer") -> Fault:
        rank = self.context.rank_of(peer)
        text = f"{self.context.name(rank)} has left, but is needed for {self.describe()}"
        return Fault("lost", (rank,), text)

    def deserted_by(self, peer: "Peer") -> None:
        """This call needs `peer`, which has left."""
        if self.partner is None:
            self.context.fail(self.desertion(peer))
        else:
            self.stop(self.desertion(peer))

    def stop(self, fault: Fault) -> None:
        for goal in self.goals[:]:
            goal.stop(fault)
        self.posted.clear()
