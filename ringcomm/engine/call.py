"""A request whose work is a coroutine: a collective that could not end inline, for the most part.

The coroutine is the call's *body*. Progress resumes it, inside the engine and on whichever thread,
so it needs no task or thread of its own. What must not run there is handed out as an errand.
"""

import math
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from threading import current_thread, main_thread
from typing import Any, TypeVar, TypeVarTuple

from ringcomm.engine.completion import ENDED, Completion
from ringcomm.engine.context import Context
from ringcomm.engine.copying import Copy
from ringcomm.engine.faults import Fault, MisfitError
from ringcomm.engine.progress import STEP
from ringcomm.engine.request import Request, Status
from ringcomm.engine.signature import Signature, Site
from ringcomm.engine.stats import Counters
from ringcomm.support.arrays import Array

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Body = Callable[["Call"], Coroutine[Any, Any, T]]
_Suspending = Generator[Completion | None, None, T]


def misfit(context: Context, call: str, error: MisfitError) -> Fault:
    chunk, out, piece = error.args
    text = f"gave an out of {out} for piece {chunk} of {call}, but that piece is {piece}"
    return Fault("mismatch", (context.rank,), f"{context.name(context.rank)} {text}")


class Call(Request[Any]):
    """With a `partner`, it is a call of this rank alone, outside the order of the collectives.

    An exception that leaves the body undoes what the call had begun. If the call is a collective,
    that fails the communicator.
    """

    spin = 0.0
    """How long a transfer may spin as it starts. Only the caller's own thread does."""
    slots: Any = None
    """The slots, if the call has a place in their queue."""
    receive: Request[Any] | None = None
    """What `status` and `cancel` are about, if the body receives a message."""
    may_cancel = True
    _waiting = ENDED
    _running: Coroutine[Any, Any, Any] | None = None
    _thrown: BaseException | None = None
    _is_lingering = False
    _heard = _resumed = 0.0
    _phases = 0

    def __init__(
        self,
        context: Context,
        signature: Signature,
        counters: Counters,
        body: Body[Any],
        partner: int | None = None,
    ) -> None:
        self.context, self._signature, self.counters = context, signature, counters
        self.fingerprint, self.body, self.partner = signature.fingerprint, body, partner
        self.parts: dict[Completion, None] = {}
        """What ends if the call is stopped."""
        self.undo: list[Callable[[], object]] = []
        """Called inside the engine if the call fails or is abandoned, even after its end."""

    @property
    def signature(self) -> Signature:
        return self._signature

    @property
    def status(self) -> Status | None:
        return self.receive.status if self.receive and self.ended and not self.fault else None

    def begin(self, site: Site | None, timeout: float | None, spin: float) -> None:
        """For a call of this rank alone. A plan begins a collective."""
        context = self.context
        with context.progress.lock:
            self.site, self.started, self.id = site, context.progress.clock(), context.unique_id()
            if fault := self.hindrance():
                self.fault, self.ended = fault, True
                self.keep_error()
                return
            self.admit(timeout)
            if context.tracer:
                context.tracer.began(self)
            context.progress.shielded(self.resume)
            if self.is_detached:
                self.detach()

    def after(self, earlier: Completion) -> None:
        """Have the body, which has not begun, wait for `earlier` first."""
        body = self.body

        async def later(call: Call) -> Any:
            await call.watch(earlier, raises=False)
            return await body(call)

        self.body = later

    # For the body

    @types.coroutine
    def until(self, completion: Completion) -> _Suspending[None]:
        """Wait until `completion` ends, and raise its fault."""
        while not completion.ended:
            yield completion
        if completion.fault:
            raise completion.fault.error()

    async def watch(self, completion: Completion, raises: bool = True) -> None:
        """As `until`, for one that is not the call's own: stopping the call only ends the wait."""
        if not completion.ended:
            self.add(gate := _Gate(completion))
            await self.until(gate)
        if raises and completion.fault:
            raise completion.fault.error()

    @types.coroutine
    def linger(self, completion: Completion, seconds: float) -> _Suspending[None]:
        """Wait a limited time for `completion`, whatever has become of the call."""
        progress = self.context.progress
        self._is_lingering, self.deadline = True, progress.clock() + seconds
        progress.first_deadline = min(progress.first_deadline, self.deadline)
        self._wake_waiters()
        while not completion.ended and progress.clock() < self.deadline:
            yield completion

    @types.coroutine
    def pause(self) -> _Suspending[None]:
        """Between two pieces of local work, let other work run if this has had its time."""
        if self.context.progress.clock() > self._resumed + STEP:
            yield None

    async def copy(self, target: Array, source: Array) -> None:
        """`target[...] = source`, for two arrays of one shape that do not overlap."""
        copy = Copy(self.context.progress, target, source)
        try:
            await self.until(copy)
        finally:
            copy.end()

    async def apply(self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """Call `function` outside the engine: on a thread that waits for the call, or a worker."""
        progress, done, outcome = self.context.progress, Completion(), list[Any]()

        def errand() -> None:
            try:
                outcome[:] = function(*args), None
            except Exception as error:
                outcome[:] = None, error
            except BaseException as error:  # a worker has no caller to give the call up
                progress.enter(self.abandon, error)
                raise
            progress.enter(done.end)

        self.errand = errand
        self._wake_waiters()
        if self.is_detached:
            progress.submit(self.attend)
        else:  # if its coroutine was made to start, it may be long before anyone waits
            progress.first_deadline = -math.inf
        await self.until(done)
        if outcome[1]:
            raise outcome.pop()
        return outcome[0]  # type: ignore[no-any-return]

    async def perform(self, prepared: Sequence[Any]) -> Any:
        """Do the work of another prepared operation, as a further part of this call."""
        plan, work, result, finish = prepared
        if (returned := await plan.run(self, work)) is not None:
            result = returned
        return finish(result) if finish else result

    def add(self, part: Completion) -> None:
        """Have `part` end if the call is stopped, as it is when its communicator ends."""
        if not part.ended:
            self.parts[part] = None
            part.then(lambda: self.parts.pop(part, None))
            if fault := self.hindrance():
                part.stop(fault)

    def reserve_phases(self, count: int) -> int:
        """The first of so many numbers for transfers. Every rank must reserve the same."""
        self._phases += count
        return self._phases - count

    def lift_deadline(self) -> None:
        """Nothing more is needed of other ranks, so the call may take as long as it takes."""
        self.timeout = self.deadline = math.inf

    # Running the body

    def resume(self) -> None:
        if self.ended:
            return
        self._resumed, thrown, self._thrown = self.context.progress.clock(), self._thrown, None
        try:
            if not (running := self._running):
                running = self._running = self.body(self)
                del self.body
            waiting = running.throw(thrown) if thrown else running.send(None)
        except StopIteration as stop:
            self.value = self.value if stop.value is None else stop.value
            self.end()
        except _AbandonedError:
            self.end()
        except BaseException as error:
            self.give_up(error)
            self.end()
            # A body may keep Ctrl-C until its clean-up ends, which can be on the engine's thread.
            if not isinstance(error, Exception) and current_thread() is main_thread():
                raise
        else:
            self.spin, self._waiting = 0.0, waiting or ENDED
            self._waiting.then(self._wake)

    def _wake(self) -> None:
        self.context.progress.defer(self)

    def _wake_waiters(self) -> None:
        for wake in self.wakers:
            wake()

    def attend(self) -> None:
        if self.errand:
            with self.context.progress.lock:
                errand, self.errand = self.errand, None
            if errand is not None:
                errand()
        super().attend()

    def end(self) -> None:
        self._running, self._waiting = None, ENDED
        if self.slots:
            self.slots.release(self)
        self.keep_error()
        super().end()

    def detach(self) -> None:
        super().detach()
        self.keep_error()
        if self.errand:
            self.context.progress.submit(self.attend)

    # What happens to it

    def hindrance(self) -> Fault | None:
        """What keeps this call from going on, if the group has a fault."""
        context = self.context
        if self.partner is None or not context.fault:
            return context.fault
        return context.message_fault or context.lost.get(self.partner)

    def stop(self, fault: Fault) -> None:
        """Stop its parts. A call that needs none of them any more still ends well."""
        for part in list(self.parts):
            part.stop(fault)

    def give_up(self, error: BaseException, fault: Fault | None = None) -> None:
        """`error` has left the body, or the caller. The first is the one that the call raises."""
        if isinstance(error, MisfitError):
            fault = misfit(self.context, self.describe(), error)
        elif not (self.fault or fault):
            self.error = error
        self.fault = self.fault or fault or self.fault_of(error)
        while self.undo:
            self.undo.pop()()
        if self.partner is None:
            self.context.fail(self.fault)
        self.stop(self.fault)

    def abandon(self, error: BaseException, fault: Fault | None = None) -> None:
        has_failed = self.fault is not None
        self.give_up(error, fault or self.fault_of(error))
        if not (self.ended or has_failed):
            self.errand, self._thrown, self.deadline = None, _AbandonedError(error), math.inf
            self.resume()

    def expire(self) -> None:
        self.resume() if self._is_lingering else super().expire()

    def time_out(self, fault: Fault) -> None:
        with self.context.progress.lock:
            if self.partner is None:
                self.fail(fault)
            elif not self.ended:
                self.abandon(TimeoutError(), fault)

    def fail(self, fault: Fault) -> None:
        """Fail a collective's whole communicator, or else this call, if it needs that rank."""
        with self.context.progress.lock:
            if self.partner is None and not self.ended:
                self.context.fail(fault)
            elif self.is_unmatched() or fault.ranks[0] in self.awaited():
                self._waiting.stop(fault)
                self.stop(fault)

    def on_departure(self, rank: int) -> None:
        """This call needs `rank`, which has left."""
        self.fail(self.context.departure(rank, self.describe()))

    def is_unmatched(self) -> bool:
        return bool(self.receive and self.receive.is_unmatched())

    def _cancel(self) -> bool:
        if not (self.may_cancel and self.receive and self.receive._cancel()):
            return False
        self._is_cancelled = True
        self.resume()
        return True

    def waited_for(self, rank: int) -> None:
        """Charge `rank` with the time since the last such charge."""
        since, self._heard = self._heard or self.started, self.context.progress.clock()
        self.counters.waited[rank] += self._heard - since

    def awaited(self) -> set[int]:
        return {rank for each in (self._waiting, *self.parts) for rank in each.awaited()}


class _Gate(Completion):
    """Ends when another completion does, but can be stopped without stopping that."""

    def __init__(self, other: Completion) -> None:
        self.awaited = other.awaited  # type: ignore[method-assign]
        other.at_end(self.end)


class _AbandonedError(BaseException):
    """Thrown into a body whose caller no longer waits."""
