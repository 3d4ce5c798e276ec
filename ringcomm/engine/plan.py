"""Plans: what is decided once for all the collectives that are described alike.

A plan's class says how it runs, so no call works that out again. It runs in the slots, by a
schedule of messages, or as a coroutine that is composed of other plans.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self, TypeVar

import numpy as np

from ringcomm.engine.call import Body, Call, misfit
from ringcomm.engine.communicator import Communicator
from ringcomm.engine.completion import ENDED, Completion
from ringcomm.engine.faults import MisfitError
from ringcomm.engine.progress import BRIEF_SPIN, SPIN, refuse_nesting
from ringcomm.engine.request import Request
from ringcomm.engine.schedule import Schedule
from ringcomm.engine.signature import Record, Signature, Site
from ringcomm.engine.slots.executor import Program, Steps, flag_of
from ringcomm.engine.transfer import PHASE_SHIFT, Segment, Transfer
from ringcomm.errors import DistributedError
from ringcomm.support.arrays import Array
from ringcomm.support.system import monotonic

T = TypeVar("T")
Prepared = tuple["Plan", Any, Any, Callable[[Any], T] | None]
"""A collective whose arguments have been checked: `(plan, work, value, finish)`.

`work` is what the plan runs on: flat arrays, or a body for a `ComposedPlan`. The call's result is
`value`, or what the body returns; and `finish` of that, if there is one. This is a plain tuple
because every call makes one.
"""
Operation = Callable[..., Any]
"""Checks the user's arguments, and has no side effect. It is given a communicator and whether the
call has a key, and returns `Prepared`. That of a message returns a `Request` that has not begun."""


class Plan:
    """Valid for one communicator. A subclass says how to `run`."""

    __slots__ = ("_composed", "comm", "counters", "flag", "in_slots", "is_small", "signature")

    def __init__(self, comm: Communicator, signature: Signature) -> None:
        self.comm, self.in_slots = comm, False
        """Whether its calls need a place in the queue of the slots."""
        self.is_small = False
        """Whether messages would serve it nearly as well, so that it needs no slots made."""
        self._sign(signature)

    def _sign(self, signature: Signature) -> None:
        self.signature, self.flag = signature, flag_of(signature.fingerprint)
        self.counters = self.comm.counters[signature.operation]
        self._composed: ComposedPlan | None = None

    def signed(self, signature: Signature) -> Self:
        """The same plan for a call with another signature, which shares all that it has built."""
        (plan := copy.copy(self))._sign(signature)
        return plan

    @property
    def composed(self) -> "ComposedPlan":
        """The plan of a call with this signature whose work is a body, which runs this plan."""
        if not self._composed:
            plan = ComposedPlan(self.comm, self.signature)
            plan.in_slots, plan.is_small, self._composed = self.in_slots, self.is_small, plan
        return self._composed

    async def run(self, call: Call, work: Any) -> Any:
        """Do `work` as a part of `call`."""
        await call.until(self.launch(call, work))

    def launch(self, call: Call, work: Any, phase: int | None = None) -> Completion:
        """Start `work` as the call's next phase, or as one that has been reserved."""
        raise NotImplementedError

    # Starting a call

    def start(
        self,
        prepared: Prepared[Any],
        key: str | None,
        timeout: float | None,
        site: Site | None,
        spin: float,
    ) -> Call | None:
        """Take the next place in the order of the collectives, or in that of the call's key.

        Returns the call, or `None` if it has ended inline, having spun for no longer than `spin`.
        Raises the fault of a group that has one.
        """
        comm = self.comm
        with comm.progress.lock:
            record = comm.take_place(self.signature, key, site)
            return self._go_on(record, prepared, timeout, partial(self._run_on, prepared[1]), spin)

    async def _run_on(self, work: Any, call: Call) -> Any:
        return await self.run(call, work)

    def _go_on(
        self,
        record: tuple[Any, ...],
        prepared: Prepared[Any],
        timeout: float | None,
        body: Body[Any],
        spin: float = 0.0,
    ) -> Call:
        """Make the `Call` of a collective that has its place, and run it until it must wait."""
        comm = self.comm
        call = Call(comm, self.signature, self.counters, body)
        call.id, _, call.key, call.site, call.started = record
        call.value, call.finish, call.spin = prepared[2], prepared[3], spin
        comm.progress.enter(comm.admit, call, timeout, self.in_slots, self.is_small)
        if comm.tracer:
            comm.tracer.began(call)
        comm.progress.enter(call.resume)
        return call

    def complete(
        self, prepared: Prepared[T], key: str | None, timeout: float | None, site: Site | None
    ) -> T:
        """Start, and block for the result. An interruption fails the group."""
        progress, call, finish = self.comm.progress, None, None
        if progress.is_inside():
            raise refuse_nesting()
        try:
            if call := self.start(prepared, key, timeout, site, SPIN):
                progress.block(call, math.inf, False)
                return call.result()  # type: ignore[no-any-return]
            return finish(prepared[2]) if (finish := prepared[3]) else prepared[2]
        except BaseException as error:
            if not (finish and isinstance(error, Exception)):  # which leaves the group usable
                self._interrupted(call, error, site)
            raise

    def _interrupted(self, call: Call | None, error: BaseException, site: Site | None) -> None:
        """With no `call` it is not known how far that had come, so the group fails."""
        if call:
            call.interrupted(error)
        elif not isinstance(error, DistributedError):
            self.comm.progress.recover()
            self.comm.give_up(error, self.signature, site)
            for made in [each for each in [*self.comm.calls.values()] if each.site is site]:
                made.interrupted(error)  # or its body could still write to the caller's arrays

    def detach(
        self, prepared: Prepared[T], key: str | None, timeout: float | None, site: Site | None
    ) -> Request[T]:
        """Start, and leave the call to go on by itself. Its request raises the group's fault."""
        progress, call, ended = self.comm.progress, None, Ended(self, prepared)
        if progress.is_inside():
            raise refuse_nesting()
        try:
            if call := self.start(prepared, key, timeout, site, BRIEF_SPIN):
                progress.enter(call.detach)
        except DistributedError:
            if progress.inherited:
                raise
            ended.fault = self.comm.fault
        except BaseException as error:
            self._interrupted(call, error, site)
            raise
        return call or ended


class Ended(Request[Any]):
    """That of a call which has ended as it started."""

    ended = True

    def __init__(self, plan: Plan, prepared: Prepared[Any]) -> None:
        self.context, self._signature = plan.comm, plan.signature
        self.value, self.finish = prepared[2:]

    @property
    def signature(self) -> Signature:
        return self._signature


class ComposedPlan(Plan):
    """Its work is a body, which runs other plans in turn."""

    async def run(self, call: Call, work: Body[Any]) -> Any:
        return await work(call)


class SchedulePlan(Plan):
    """Runs on flat and contiguous arrays, by messages. `build` makes its schedule on first use."""

    __slots__ = ("_build",)

    def __init__(self, comm: Communicator, signature: Signature, build: Callable[[], Schedule]):
        super().__init__(comm, signature)
        self._build = cache(build)

    def launch(self, call: Call, work: Sequence[Array], phase: int | None = None) -> Completion:
        comm, schedule = self.comm, self._build()
        phase = call.reserve_phases(1) if phase is None else phase
        if (
            not (call.spin and schedule.runs_inline)
            or schedule.scratch
            or comm.halted
            or call.parts
        ):
            transfer = self._transfer(call, work, phase)
            if not comm.halted:
                transfer.resume()
            return transfer
        segment = Segment(comm, schedule, work, call.counters, call.id, call.fingerprint)
        segment.tags = phase << PHASE_SHIFT
        segment.run_inline(call.started, call.spin)
        return self._adopt(call, segment, phase) if segment.waits else ENDED

    def _adopt(self, call: Call, segment: Segment, phase: int) -> Transfer:
        """Go on with a segment that began inline."""
        transfer = self._transfer(call, segment.views, phase)
        if transfer.ended:
            segment.stop()
        elif transfer.settle(transfer.adopt(segment)) and not self.comm.halted:
            transfer.end()
        return transfer

    def _transfer(self, call: Call, work: Sequence[Array], phase: int) -> Transfer:
        transfer = Transfer(
            self.comm, self._build(), work, call.counters, call.id, call.fingerprint
        )
        transfer.owner, transfer.phase = call, phase
        call.add(transfer)
        return transfer

    def start(
        self,
        prepared: Prepared[Any],
        key: str | None,
        timeout: float | None,
        site: Site | None,
        spin: float,
    ) -> Call | None:
        comm, schedule, views = self.comm, self._build(), prepared[1]
        progress, matching, counters = comm.progress, comm.matching, self.counters
        with progress.lock:
            record = comm.take_place(self.signature, key, site)
            if not (schedule.runs_inline and comm.is_plain) or key in comm.keys.running:
                return self._go_on(record, prepared, timeout, partial(self._run_on, views), spin)
            id, since = record[0], record[4]
            if schedule.scratch:
                views = *views, np.empty(schedule.scratch, schedule.dtype)
            segment = Segment(comm, schedule, views, counters, id, self.signature.fingerprint)
            try:
                matching.inline = id
                segment.run_inline(since, spin)
                matching.inline = 0
                if segment.waits or id in matching.unexpected:  # or else the calls differ
                    return self._go_on(record, prepared, timeout, partial(self._rest, segment))
            except BaseException as error:
                segment.stop()
                progress.crash(error)
                raise
            counters.calls += 1
            counters.seconds += progress.clock() - since
            return None

    async def _rest(self, segment: Segment, call: Call) -> None:
        await call.until(self._adopt(call, segment, 0))


class SlotsPlan(Plan):
    """Runs a program in the slots. A call that has no place there runs `fallback` instead."""

    __slots__ = ("_compile", "_program", "fallback")

    def __init__(self, fallback: Plan, compile: Callable[[], Program], is_small: bool) -> None:
        super().__init__(fallback.comm, fallback.signature)
        self.fallback, self._compile = fallback, cache(compile)
        self.in_slots, self.is_small = True, is_small
        self._program: Program | None = None

    def signed(self, signature: Signature) -> Self:
        plan = super().signed(signature)
        plan.fallback = self.fallback.signed(signature)
        return plan

    def _get_program(self) -> Program:
        if len(self.counters.runs) > 1:
            self.counters.settle()
        self._program = self._compile()
        return self._program

    async def run(self, call: Call, work: Any) -> Any:
        await (super().run(call, work) if call.slots else self.fallback.run(call, work))

    def launch(self, call: Call, work: Any, phase: int | None = None) -> Completion:
        if not (slots := call.slots):
            return self.fallback.launch(call, work, phase)
        if self.comm.fault:  # the slots have gone
            call.add(stopped := Completion())
            return stopped
        program = self._program or self._get_program()
        call.counters.runs[program.traffic] += 1
        steps = program.run(slots, work)
        transfer: Completion = slots.enqueue(call, steps, flag_of(call.fingerprint) ^ call.id << 3)
        slots.begin(transfer, call.spin)
        return transfer

    def start(
        self,
        prepared: Prepared[Any],
        key: str | None,
        timeout: float | None,
        site: Site | None,
        spin: float,
    ) -> Call | None:
        comm = self.comm
        progress, slots = comm.progress, comm.slots
        with progress.lock:
            if (since := monotonic()) > progress.poll_due:
                progress.poll_now()
            if not (slots and slots.idle):
                if comm.wants_slots(self.is_small):
                    return super().start(prepared, key, timeout, site, spin)
                return self.fallback.start(prepared, key, timeout, site, spin)
            program = self._program or self._get_program()
            try:
                comm.count = id = comm.count + 1
                comm.history.append((id, self.signature, None, site, since))
                steps = program.run(slots, prepared[1])
                if not slots.advance(steps, self.flag ^ id << 3, spin):
                    body = partial(_park, program, steps, self.flag ^ id << 3)
                    return self._go_on(comm.history[-1], prepared, timeout, body)
            except MisfitError as error:
                slots.retract()
                comm.fail(fault := misfit(comm, Record(*comm.history[-1]).describe(), error))
                raise fault.error() from None
            except BaseException as error:
                slots.retract()
                progress.crash(error)
                raise
            counters = self.counters
            counters.runs[program.traffic] += 1
            counters.calls += 1
            counters.seconds += monotonic() - since
            return None


async def _park(program: Program, steps: Steps, flag: int, call: Call) -> None:
    call.counters.runs[program.traffic] += 1
    transfer = call.slots.enqueue(call, steps, flag)
    call.slots.park()
    await call.until(transfer)
