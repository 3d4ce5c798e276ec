"""The one request. Every call is started and then waited for, and this is what it waits on."""

import asyncio
import logging
import math
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ringcomm.engine.completion import Completion
from ringcomm.engine.context import Context
from ringcomm.engine.faults import FORKED, Fault, giving_up
from ringcomm.engine.progress import SPIN, refuse_nesting
from ringcomm.engine.signature import Record, Signature, Site
from ringcomm.engine.stats import Counters
from ringcomm.engine.waiting import Watch, until_ended
from ringcomm.errors import name_ranks
from ringcomm.support.signals import held
from ringcomm.support.system import monotonic

log = logging.getLogger("ringcomm")
T = TypeVar("T")
_SURVEYED = 0.2
"""A message or a wait with a shorter timeout is a way to poll, and asks no rank why it is late."""
_ANSWERED = 2.0
"""A survey has ended by then, unless the control plane has."""
ANY = -1
"""As a partner: any rank. As the tag of a receive: any tag."""


class Status(NamedTuple):
    """What is known of a message that a receive has taken, or that `probe` has found."""

    src: int
    tag: int
    is_object: bool
    """Whether it takes `recv_object`, and not `recv`."""
    nbytes: int
    """The length of the array's data, or of the encoded object."""


def check_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must not be negative, but is {timeout}")
    if timeout != math.inf and timeout > sys.float_info.max:
        raise ValueError("timeout is too large for a float: use math.inf to wait for ever")
    return timeout


class Request(Completion, Generic[T]):
    """A call that `group.start` has begun. Leave its arrays alone until it is done.

    `await request` or `request.wait()` returns its result or raises its error, any number of times.
    Cancelling or interrupting either ends only that wait: the call goes on, up to its own timeout.
    `asyncio.wait` takes requests as it takes futures.
    """

    context: Context
    counters: Counters
    id = 0
    key: str | None = None
    site: Site | None = None
    partner: int | None = None
    """The other rank of a point-to-point call, or `ANY`. It is `None` for a collective."""
    started = 0.0
    given_timeout: float | None = math.inf
    waited_on = -1
    """The rank that all its time is charged to, if there is one."""
    value: Any = None
    finish: Callable[[Any], Any] | None = None
    """Makes the result from `value`, on the first thread to find it done. It sends nothing."""
    error: BaseException | None = None
    shield = True
    """Whether signal handlers are held back from the steps that could not be undone."""
    awaiters = 0
    is_detached = _is_pinned = _is_cancelled = False
    _unread: "_Unread | None" = None
    _watches: dict[Callable[[Self], object], Watch] | None = None

    def __init__(self, group: Context) -> None:
        self.context = group

    # For users

    def done(self) -> bool:
        """Whether the call has ended, well or not. This makes progress, and never blocks."""
        if not self.ended:
            self.join(0.0)
        if (ended := self.ended) and self.finish and not (self.fault or self.error):
            self._conclude()  # which may still write to the call's arrays
            if self.error:
                self._unread = _Unread(str(self.error))
        return ended

    def wait(self, timeout: float | None = None) -> T:
        """Block for the result. In a coroutine, `await` the request, which lets other tasks run.

        Raises the call's error, or `CollectiveTimeoutError` after `timeout` seconds. In that case
        the call goes on.
        """
        if timeout is not None:
            if not self.join(monotonic() + check_timeout(timeout)):
                raise blame([self], timeout).error()
        elif not self.ended:
            self.join(math.inf)
        return self.result() if self.fault or self.finish else self.value

    def __await__(self) -> Generator[Any, None, T]:
        if not self.ended:
            self.awaiters += 1
            try:
                yield from until_ended(self.context.progress, self).__await__()
            finally:
                self.awaiters -= 1
        return self.result()

    @property
    def status(self) -> Status | None:
        """Once a receive is done, its message's sender, tag and length. Otherwise `None`."""
        return None

    def cancel(self) -> bool:
        """Withdraw a receive that has not matched. Waiting for it then raises `AbortedError`.

        Returns `False`, and changes nothing, for a receive that has matched or any other call.
        """
        if (progress := self.context.progress).is_inside():
            raise refuse_nesting()
        return progress.shielded(self._cancel)

    def cancelled(self) -> bool:
        """Whether `cancel` has withdrawn it."""
        return self._is_cancelled

    def result(self) -> T:
        """The result of a call that is done. Raises its error, or else `InvalidStateError`."""
        if self.exception() is not None:
            raise self.error  # type: ignore[misc]  # a local would make a cycle with its traceback
        return self.value  # type: ignore[no-any-return]

    def exception(self) -> BaseException | None:
        """The error of a call that is done, if it has one. Otherwise as `result`."""
        if not self.ended:
            raise asyncio.InvalidStateError("the request is not done: wait for it first")
        if self.fault:
            self.error = self.error or self.fault.error()
        elif self.finish and not self.error:
            self._conclude()
        if self._unread:
            self._unread.error = None
        return self.error

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Have the running loop call `callback(request)` once the request is done."""
        watches = self._watches = {} if self._watches is None else self._watches
        later = partial(asyncio.get_running_loop().call_soon, self._look, callback)
        self.remove_done_callback(callback)
        watches[callback] = Watch(self.context.progress, self, later)
        self.awaiters += 1

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        """Undo `add_done_callback`. Returns how many callbacks that has removed."""
        if not (watch := self._watches and self._watches.pop(callback, None)):
            return 0
        watch.close()
        self.awaiters -= 1
        return 1

    def __repr__(self) -> str:
        return f"<Request {self.describe()}, {'done' if self.ended else 'pending'}>"

    def _look(self, callback: Callable[[Self], object]) -> None:
        if self.remove_done_callback(callback):
            self.attend()
            callback(self) if self.ended and self.done() else self.add_done_callback(callback)

    def _conclude(self) -> None:
        value, finish = self.value, self.finish  # in this order, since another thread may be here
        try:
            result = finish(value) if finish else self.value
        except Exception as error:
            if self.partner is not None and finish and _succeeds(finish, value):
                raise  # so a signal handler has raised this, which must not cost the message
            self.error = error
        else:
            if self.finish:
                self.finish, self.value = None, result

    def _cancel(self) -> bool:
        if not self.is_unmatched():
            return False
        self._is_cancelled, rank = True, self.context.rank
        self.stop(Fault("aborted", (rank,), f"{self.describe()} was cancelled"))
        return True

    # For front ends: the three ways to run a request that has not begun

    def complete(self, site: Site | None, timeout: float | None) -> T:
        """Begin, and block for the result. The caller must return that with no further line."""
        progress = self.context.progress
        if progress.is_inside():
            raise refuse_nesting()
        try:
            self.begin(site, timeout, SPIN)
            if not self.ended:
                progress.block(self, math.inf, True)
            return self.result() if self.fault or self.finish else self.value
        except BaseException as error:
            self.interrupted(error)
            raise

    def start(self, site: Site | None, timeout: float | None) -> Self:
        """Begin, and leave it to go on by itself."""
        if self.context.progress.is_inside() or self.context.fault is FORKED:
            raise FORKED.error() if self.context.fault is FORKED else refuse_nesting()
        try:
            self.is_detached = True
            self.begin(site, timeout, 0.0)
            return self
        except BaseException as error:
            self.interrupted(error)
            raise

    def begin(self, site: Site | None, timeout: float | None, spin: float) -> None:
        """Take its place in the order. Then spin that long for its end, or else `detach` it."""
        raise NotImplementedError

    def join(self, until: float) -> bool:
        """Make progress on this thread until the call ends. False if `until` came first."""
        progress = self.context.progress
        if progress.is_inside():
            raise refuse_nesting()
        if not progress.spins and until and not (self.ended or progress.poller.real_time):
            raise RuntimeError("a simulated rank cannot block: await the request")
        try:
            if until == math.inf:
                with progress.lock:
                    self.listen(monotonic(), SPIN)
            if not self.ended:
                progress.block(self, until, True)
        except BaseException as error:
            progress.recover()
            progress.shielded(partial(self.mend, error))
            raise
        return self.ended

    def interrupted(self, error: BaseException) -> None:
        """Clean up after `error` has left a blocking call, from whatever line."""
        progress = self.context.progress
        if error is not self.error or progress.is_inside():
            progress.recover()
            if not progress.inherited:
                progress.shielded(partial(self.abandon, error))
            if not self.ended:
                self.join(math.inf)
        self.error = None  # its traceback leads here, and the cycle would keep the arrays alive

    async def abandon_on_loop(self, error: BaseException) -> None:
        """As `interrupted`, for a task. It returns once the call's arrays are the caller's."""
        if error is not self.error:
            self.abandon_soon(error)
            if not (isinstance(error, GeneratorExit) or self.context.progress.inherited):
                await until_ended(self.context.progress, self)
        self.error = None

    def abandon_soon(self, error: BaseException) -> None:
        """As `abandon`, from outside the engine. Safe to call twice."""
        if not (progress := self.context.progress).inherited:
            abandon = partial(progress.enter, self.abandon, error)
            # A finalizer or a signal handler may end a task in the middle of the engine's work.
            progress.submit(abandon) if progress.is_inside() else abandon()

    def when_done(self, callback: Callable[[], object]) -> None:
        """Have one of the engine's threads call back, outside the engine, once the call ends."""
        progress = self.context.progress
        with progress.lock:
            self.pin()
            self.at_end(partial(progress.submit, callback))

    def expire_in(self, seconds: float) -> None:
        """Give a point-to-point call a deadline, if it has none."""
        if self.partner is not None and self.timeout == math.inf:
            now = self.context.progress.clock()
            self.given_timeout, self.timeout = now - self.started + seconds, seconds
            self.deadline = now + seconds
            self.context.progress.enter(self.detach)

    # Inside the engine

    def admit(self, timeout: float | None) -> None:
        """From now on the engine knows of the request, which has its `started`."""
        self.given_timeout, self.context.requests[self] = timeout, None

    @cached_property
    def timeout(self) -> float:
        return self.context.timeout if self.given_timeout is None else self.given_timeout

    @cached_property
    def deadline(self) -> float:  # type: ignore[override]
        return self.started + self.timeout

    def detach(self) -> None:
        """No caller may come back for a while, so the engine must see it through."""
        progress, given, self.is_detached = self.context.progress, self.given_timeout, True
        deadline = self.started + (self.context.timeout if given is None else given)
        if deadline < progress.first_deadline:
            progress.first_deadline = deadline
        if self.is_moving():
            self.pin()

    def pin(self) -> None:
        if not (self._is_pinned or self.ended):
            self._is_pinned = True
            self.context.progress.pin(1)
            self.at_end(partial(self.context.progress.pin, -1))

    def end(self) -> None:
        context = self.context
        if context.requests.pop(self, self) is None:
            counters, seconds = self.counters, context.progress.clock() - self.started
            counters.calls += 1
            counters.seconds += seconds
            if self.waited_on >= 0:
                counters.waited[self.waited_on] += seconds
            if context.tracer:
                error = self.error or (self.fault and self.fault.uncounted_error())
                context.tracer.ended(self, error)
        if self.wakers:
            super().end()
        self.ended = True

    def keep_error(self) -> None:
        """The fault of a whole group needs no report, since every later call raises it."""
        is_alone = self.is_detached and not (self.context.fault or self._is_cancelled)
        if self.fault and is_alone and not self._unread:
            self._unread = _Unread(str(self.error or self.fault.uncounted_error()))

    def attend(self) -> None:
        if not self.ended and (progress := self.context.progress).clock() >= self.deadline:
            progress.shielded(self.expire)

    def expire(self) -> None:
        """The deadline has passed. Where it may not be plain whose fault that is, ask."""
        context, is_due = self.context, self.deadline != math.inf and not self.ended
        is_shared = len(context.endpoint.settings.places) > 2  # even a pair's may wait for a third
        could_blame_others = is_shared and self.timeout >= _SURVEYED and self.waits_for()
        if is_due and (self.partner is None or could_blame_others):
            self.deadline = math.inf
            context.endpoint.observer.overdue(self)
        elif is_due:
            self.time_out(self.timed_out(self.timeout))

    def time_out(self, fault: Fault) -> None:
        """End with the fault of a timeout. Call this from any thread."""
        self.context.progress.enter(self.stop, fault)

    def abandon(self, error: BaseException) -> None:
        """The caller no longer waits, because of `error`. Undo what can be, even after the end."""
        self.stop(self.fault_of(error))

    def fail(self, fault: Fault) -> None:
        """The control plane has found that the call cannot end. Call this from any thread."""
        self.context.progress.enter(self.stop, fault)

    # What the kinds of request may override

    @property
    def signature(self) -> Signature:
        return Signature("a call")

    def listen(self, since: float, spin: float) -> None:
        """Inside the engine, spin on what this request alone needs, if there is such a thing."""

    def mend(self, error: BaseException) -> None:
        """`error` may have interrupted `listen`."""

    def is_unmatched(self) -> bool:
        return False

    def is_moving(self) -> bool:
        """Whether other ranks may be waiting for this one to make progress on it."""
        return True

    # In words

    def describe(self) -> str:
        return Record(self.id, self.signature, self.key, self.site, self.started).describe()

    def fault_of(self, error: BaseException) -> Fault:
        text = f"{self.context.name(self.context.rank)} {giving_up(self.describe(), error)}"
        return Fault("aborted", (self.context.rank,), text)

    def waits_for(self) -> list[int]:
        """The other ranks of the group that this call is waiting for directly."""
        with self.context.progress.lock:
            ranks = self.awaited() - {self.context.rank}
        return sorted(ranks) if ranks or self.partner in (None, ANY) else [self.partner]

    def is_only_posted(self) -> bool:
        """Whether it is a started receive that no thread or task waits for."""
        return self.is_detached and self.is_unmatched() and len(self.wakers) <= self._is_pinned

    def whom(self) -> str:
        if ranks := self.waits_for():
            return self.context.name(ranks[0]) if len(ranks) == 1 else name_ranks(ranks)
        return "any rank" if self.is_unmatched() else "the other ranks"

    def timed_out(self, seconds: float) -> Fault:
        text = f"Timed out after {seconds:g} s waiting for {self.whom()} in {self.describe()}"
        return Fault("timeout", tuple(self.waits_for()), text)


class _Inquiry(Request[None]):
    """Is overdue in the place of `request`, which goes on unless it turns out that it cannot."""

    deadline = math.inf

    def __init__(self, request: Request[Any], ranks: list[int], seconds: float) -> None:
        self.context, self.id, self.partner = request.context, request.id, request.partner
        self._request, self._ranks, self.timeout = request, ranks, seconds

    def waits_for(self) -> list[int]:
        return self._ranks

    def describe(self) -> str:
        return self._request.describe()

    def fail(self, fault: Fault) -> None:
        self._request.fail(fault)
        super().fail(fault)


def blame(requests: Sequence[Request[Any]], seconds: float) -> Fault:
    """For a wait that has timed out. A rank that is awaited may only be waiting for another."""
    fault, context = (first := requests[0]).timed_out(seconds), first.context
    requests = [each for each in requests if each.context is context]
    ranks = sorted({rank for each in requests for rank in each.waits_for()})
    is_shared = len(context.endpoint.settings.places) > 2
    if is_shared and seconds >= _SURVEYED and ranks:
        inquiry = _Inquiry(first, ranks, seconds)
        inquiry.partner = first.partner if len(requests) == 1 else ANY
        context.endpoint.observer.overdue(inquiry)
        if inquiry.join(monotonic() + _ANSWERED) and inquiry.fault:
            return inquiry.fault
    is_unsure = is_shared and any(each.partner is None for each in requests)
    return fault._replace(ranks=() if is_unsure else tuple(ranks))


def _succeeds(finish: Callable[[Any], Any], value: Any) -> bool:
    try:
        held(finish, value)
    except Exception:
        return False
    return True


class _Unread:
    """Goes with its request, and then reports the error unless somebody has read it."""

    def __init__(self, error: str) -> None:
        self.error: str | None = error

    def __del__(self) -> None:
        if self.error:
            log.warning("a call failed whose request was never waited for: %s", self.error)
