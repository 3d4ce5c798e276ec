"""One operation of one rank, from the moment it takes its place in the order until it returns."""

import math
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import CodeType, TracebackType
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from ringcomm.engine.faults import Fault, describe_exception
from ringcomm.engine.group import Group
from ringcomm.engine.matching import Matching
from ringcomm.engine.plan import ANY, Plan, Signature, flag_of
from ringcomm.engine.progress import locked
from ringcomm.engine.request import ENDED, EngineRequest
from ringcomm.engine.schedule import Schedule
from ringcomm.engine.slots import Slots
from ringcomm.engine.stages import Waits, first_tag, run_stages
from ringcomm.engine.transfer import Transfer
from ringcomm.engine.waiting import Waiter
from ringcomm.errors import CollectiveTimeoutError, ProtocolError, name_ranks
from ringcomm.support.arrays import Array

T = TypeVar("T")
Site = tuple[CodeType, int]
"""Where a call was made: code, and an offset in it. The line is only worked out if needed."""
Body = Callable[["Call"], Awaitable[T]]
Prepared = tuple[Plan, tuple[Array, ...] | Body[T], T | None, str | None, float | None]
"""A call whose arguments have been checked: `(plan, work, result, key, timeout)`.

Where the plan can run directly on the caller's memory, `work` is the flat arrays to run it on, and
`result` is what the call then returns. Otherwise `work` is a coroutine function, which is given the
running call and returns the result. This is a plain tuple because every call makes one.
"""


class _Then(tuple[Any, ...]):
    """Its result, `self[2]`, is worked out when it is read, so other calls pay nothing."""

    finish: Callable[[Any], Any]
    leaves_group_usable = False
    """Whether `finish` has raised after the call ended inline, which leaves the group usable."""

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        try:
            return self.finish(item) if index == 2 else item
        except Exception:
            self.leaves_group_usable = True
            raise


def then(prepared: Prepared[Any], finish: Callable[[Any], T]) -> Prepared[T]:
    """The same call, which returns `finish(result)`. If that raises, the group stays usable."""
    followed = _Then(prepared)
    followed.finish = finish
    return followed


def check_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must not be negative, but is {timeout}")
    return timeout


def call_site() -> Site:
    """The line that called the method that calls this."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


def locate(site: Site | None) -> str:
    """'file:line', or nothing if that is not known."""
    if site is None:
        return ""
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, code.co_firstlineno)}"


class Record(NamedTuple):
    """What is remembered of a collective. A communicator's history holds these as plain tuples."""

    id: int
    signature: Signature
    key: str | None
    site: Site | None
    started: float

    def describe(self) -> str:
        key = "" if self.key is None else f" with key {self.key!r}"
        return f"{self.signature.text}{key}{' at ' if self.site else ''}{locate(self.site)}"


class CallRegistry(Protocol):
    """The communicator, as its calls see it."""

    matching: Matching

    def release(self, call: "Call", error: BaseException | None) -> None: ...
    def stream_ended(self, call: "Call", transfer: EngineRequest) -> None: ...


class Call:
    """Used as `with call:` around the requests that it starts and waits for.

    Leaving that block by an exception undoes what the call had begun. If the call is a collective,
    that fails the communicator. A call with no waiter is a stream: it ends with its one transfer.
    """

    __slots__ = (
        *("_registry", "group", "progress", "site", "waiter"),
        *("counters", "fingerprint", "id", "key", "partner", "signature", "started", "timeout"),
        *("ended", "heard", "leaves_group_usable", "phases"),
        *("requests", "slots", "streams", "transfer", "undo", "vote"),
    )

    def __init__(
        self,
        group: Group,
        registry: CallRegistry,
        plan: Plan,
        id: int,
        waiter: Waiter | None,
        site: Site | None,
        key: str | None,
        timeout: float,
        started: float,
    ) -> None:
        self.group, self.progress, self._registry = group, group.progress, registry
        self.id, self.waiter, self.site = id, waiter, site
        self.signature, self.fingerprint = plan.signature, plan.signature.fingerprint
        self.counters, self.partner = plan.counters, plan.partner
        self.key, self.timeout = key, timeout
        self.started = self.heard = started
        self.phases, self.ended, self.leaves_group_usable = 0, False, False
        self.slots: Slots | None = None
        """The slots, if the call has a place in their queue."""
        self.vote: EngineRequest | None = None
        """What tells whether they are usable, if that was not known as the call started."""
        self.transfer: EngineRequest | None = None
        """The transfer of a call that began inline, and could not end there."""
        self.requests: list[EngineRequest] = []
        """Those that end if the call is stopped."""
        self.streams: list[EngineRequest] = []
        """Those of its messages. They outlive the call, unless its partner has left."""
        self.undo: list[Callable[[], None]] = []
        """Called inside the engine if the call is abandoned."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._registry.release(self, error)

    async def complete(self, prepared: Prepared[T]) -> T:
        """Do the call's work, and end it."""
        assert self.waiter
        with self:
            plan, work, result, _, _ = prepared
            if self.vote:
                await self.wait(self.vote)
                self.slots = self.slots if self.slots and self.slots.usable else None
            if not isinstance(work, tuple):
                result = await work(self)
            elif plan.message:
                await plan.message.run(work[0], self)
            elif plan.phases:
                await plan.phases(self, work)
            elif not (transfer := self.transfer or self.launch(plan, work)).done or transfer.fault:
                await self.wait(transfer)
            if self.progress.clock() > self.waiter.due:
                await self.waiter.pause()
        try:
            return prepared.finish(result) if type(prepared) is _Then else result  # type: ignore
        except Exception:
            self.leaves_group_usable = type(prepared) is _Then
            raise

    async def perform(self, prepared: Prepared[T]) -> T:
        """Do the work of another operation as a further part of this call."""
        plan, work, result, _, _ = prepared
        if not isinstance(work, tuple):
            result = await work(self)
        elif plan.without_slots and not self.slots:  # this call has no place in their queue
            await plan.without_slots(self, work)
        else:
            await (plan.message.run(work[0], self) if plan.message else self.run(plan, work))
        return prepared.finish(result) if type(prepared) is _Then else result  # type: ignore

    def run(self, plan: Plan, arrays: Sequence[Any]) -> Awaitable[None]:
        """`launch` the plan or each of its phases, and wait for it."""
        return plan.phases(self, arrays) if plan.phases else self.wait(self.launch(plan, arrays))

    @locked
    def launch(self, plan: Plan, arrays: Sequence[Any]) -> EngineRequest:
        """Start the call's next transfer, on flat and contiguous `arrays` of the plan's dtype."""
        waiter = None if self.requests else self.waiter
        if (slots := self.slots) and plan.compile and not self.group.fault:
            program, flag = plan.program, flag_of(self.fingerprint) ^ self.id << 3
            self.counters.runs[program.traffic] += 1
            slots.begin(queued := slots.enqueue(self, program.run(slots, arrays), flag), waiter)
            return queued
        group, schedule = self.group, plan.schedule
        spin = schedule.runs_inline and bool(waiter and waiter.may_spin(self.progress))
        if group.halted or schedule.scratch or not spin:
            return self.launch_transfer(schedule, arrays, spin)
        matching, tag = self._registry.matching, first_tag(self.phases, 0)
        run = run_stages(
            group,
            matching,
            schedule,
            arrays,
            self.counters,
            self.id,
            self.fingerprint,
            0,
            tag,
            True,
        )
        if waits := next(run, None):
            return self._new_transfer(schedule, arrays).adopt(arrays, run, waits)
        self.phases += 1
        return ENDED

    def launch_transfer(self, schedule: Schedule, arrays: Sequence[Array], spin: bool) -> Transfer:
        """With `spin`, the message executor may spin for the frames that it needs."""
        transfer = self._new_transfer(schedule, arrays)
        if not self.group.halted or self.group.carries(self.id):
            transfer.resume(spin)
        return transfer

    def adopt(
        self,
        schedule: Schedule,
        arrays: Sequence[Array],
        views: Sequence[Array],
        run: Iterator[Waits],
        waits: Waits,
    ) -> None:
        """Take over the call's transfer, which began inline and now `waits`."""
        self.transfer = self._new_transfer(schedule, arrays).adopt(views, run, waits)

    def _new_transfer(self, schedule: Schedule, arrays: Sequence[Array]) -> Transfer:
        transfer = Transfer(self, self._registry.matching, self.phases, schedule, arrays)
        self.phases += 1
        self.add(transfer)
        return transfer

    def add(self, request: EngineRequest) -> None:
        """Have `request` end if the call is stopped, as it is when its communicator ends."""
        with self.progress.lock:
            self.requests.append(request)
            if self.group.fault and (fault := self.fault()):
                request.stop(fault)

    def fault(self) -> Fault | None:
        """What keeps this call from going on, in a group that has a fault."""
        group = self.group
        if self.partner is None:
            return group.fault
        if group.carries(self.id) and self.partner not in group.lost:
            return None
        return group.message_fault or group.lost.get(self.partner)

    async def wait(self, request: EngineRequest) -> None:
        """Make progress until `request` ends. Raises its fault, or at the call's deadline."""
        assert self.waiter
        if not await self.waiter.wait(self.progress, request, self.started + self.timeout):
            if self.partner is not None:
                raise self.timed_out(self.timeout)
            # The control plane finds out whose fault it is, and fails the communicator.
            self.group.endpoint.observer.overdue(self.group.id, self.id)
            await self.waiter.wait(self.progress, request, math.inf)
        if request.fault:
            raise request.fault.error()

    def conclude(self, make: Callable[[Any], T], received: Any) -> T:
        """`make(received)`, as the last step. If that refuses the data, nothing is undone.

        The other ranks have had all that they need, and a second try would end in the same way.
        """
        try:
            return make(received)
        except (TypeError, ProtocolError) as error:
            self.leaves_group_usable = self.partner is not None or isinstance(error, TypeError)
            raise

    async def linger(self, request: EngineRequest, seconds: float) -> None:
        """Wait a limited time for `request`, whatever has become of the call."""
        assert self.waiter
        await self.waiter.wait(self.progress, request, self.progress.clock() + seconds)

    def timed_out(self, seconds: float) -> CollectiveTimeoutError:
        ranks = self.awaited()
        whom = self.group.name(ranks[0]) if len(ranks) == 1 else name_ranks(ranks) if ranks else ""
        whom = whom or ("any rank" if self.partner == ANY else "the other ranks")
        text = f"Timed out after {seconds:g} s waiting for {whom} in {self.describe()}"
        return CollectiveTimeoutError(text, ranks=ranks)

    # What others ask about it

    def describe(self) -> str:
        return Record(self.id, self.signature, self.key, self.site, self.started).describe()

    @locked
    def awaited(self) -> list[int]:
        """The ranks of the group that this call is waiting for directly."""
        if self.partner is not None:
            return [] if self.partner == ANY else [self.partner]
        ranks = {rank for request in self.requests for rank in request.awaited()}
        return sorted(ranks - {self.group.rank})

    def departure(self, rank: int) -> Fault:
        text = f"{self.group.name(rank)} has left, but is needed for {self.describe()}"
        group = self.group  # a rank that leaves after a loss is not the first cause
        return group.message_fault or group.lost.get(rank) or Fault("lost", (rank,), text)

    # What happens to it

    def transfer_ended(self, transfer: EngineRequest) -> None:
        self.requests.remove(transfer)
        if self.waiter is None:
            self._registry.stream_ended(self, transfer)

    def waited_for(self, rank: int) -> None:
        """Charge `rank` with the time since the last such charge."""
        if self.waiter:
            with self.progress.lock:
                since, self.heard = self.heard, self.progress.clock()
                self.counters.waited[rank] += self.heard - since

    def on_departure(self, rank: int) -> None:
        """This call needs `rank`, which has left."""
        self.fail(self.departure(rank))

    @locked
    def fail(self, fault: Fault) -> None:
        """Fail a collective's whole communicator, or a point-to-point call alone."""
        if self.ended:
            return
        if self.partner is None:
            self.group.fail(fault)
        else:
            self.stop(fault)

    @locked
    def hears_from(self, rank: int) -> bool:
        """Whether `rank` is the partner, or has become it by starting a message."""
        return self.partner == rank or any(rank in each.awaited() for each in self.streams)

    @locked
    def stop_receiving(self, fault: Fault) -> None:
        """Nothing more will come from the partner: fail, unless what has come is enough."""
        if not self.ended:
            self.stop(fault)
            for stream in self.streams:
                if fault.ranks[0] in stream.awaited():
                    stream.stop(fault)

    def stop(self, fault: Fault) -> None:
        for request in self.requests[:]:
            request.stop(fault)

    @locked
    def abandon(self, error: BaseException) -> None:
        """The caller no longer waits, because of `error`. Safe to call twice."""
        if self.leaves_group_usable:
            return
        while self.undo:
            self.undo.pop()()
        if self.partner is None:
            self.group.abort(giving_up(self.describe(), error))


def giving_up(call: str, error: BaseException) -> str:
    if type(error).__name__ in ("CancelledError", "GeneratorExit"):
        return f"cancelled {call}"
    return f"abandoned {call} on {describe_exception(error)}"


class Tracer(Protocol):
    """Sees the calls that users make. It is called inside the engine, and may refuse a call."""

    def began(self, call: Call) -> None: ...
    def ended(self, call: Call, error: BaseException | None) -> None: ...


Operation = Callable[..., Prepared[Any]]
"""Takes a communicator and the user's arguments, checks them, and has no side effect."""
