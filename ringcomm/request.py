"""`group.start`: calls that take their place at once, and advance while their caller computes."""

import asyncio
import logging
import math
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ringcomm import engine
from ringcomm.base import GroupBase, explain_refusal, present_as_method, route
from ringcomm.engine import BackgroundCall, Communicator, LoopWaiter, Prepared, Site, check_timeout
from ringcomm.operations import data_movement, messages, reducing, shared_arrays, vcollectives
from ringcomm.support.system import monotonic

log = logging.getLogger("ringcomm")
P = ParamSpec("P")
T = TypeVar("T")


class Request(Generic[T]):
    """A call that `group.start` has begun. Leave its arrays alone until it is done.

    `await request` or `request.wait()` returns its result or raises its error, any number of times.
    Cancelling or interrupting either ends only that wait: the call goes on, up to its own timeout.
    """

    _call: BackgroundCall | None = None
    """`None` while it is behind tasks that have not started."""
    _refusal: BaseException | None = None
    _collected = False

    def __init__(self, group: GroupBase, prepared: Prepared[T], site: Site) -> None:
        comm, self._waiter = group._open, group._waiter
        comm.check_options(*prepared[3:])
        if comm.fault is engine.FORKED:
            raise engine.FORKED.error()
        begin = partial(BackgroundCall, group._generation.engine.background(), comm, prepared, site)
        if not self._waiter.put_behind_tasks(partial(self._begin, begin)):
            self._call = begin()

    def _begin(self, begin: Callable[[], BackgroundCall]) -> None:
        try:
            self._call = begin()
        except asyncio.CancelledError as error:  # a simulated rank was killed at this call
            self._refusal = error

    def done(self) -> bool:
        """Whether the call has ended, well or not. This makes progress, and never blocks."""
        return self._call.join(0) if self._call else bool(self._refusal)

    def wait(self, timeout: float | None = None) -> T:
        """Block for the result. After `timeout` seconds, raise `CollectiveTimeoutError`.

        The call then goes on. In a coroutine, `await` the request, which lets other tasks run.
        """
        seconds = math.inf if timeout is None else check_timeout(timeout)
        if not self.done():
            if not (started := self._call):
                raise RuntimeError("this call is behind tasks that must start first: await it")
            if not started.may_block:
                raise RuntimeError("a simulated rank cannot block: await the request")
            if not started.join(monotonic() + seconds) and started.call:
                raise started.call.timed_out(seconds)
        return self._result()

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait_on_loop().__await__()

    async def _wait_on_loop(self) -> T:
        while not (self._call or self._refusal):
            await asyncio.sleep(0)
        if (started := self._call) and not self.done():
            waiter = self._waiter if isinstance(self._waiter, LoopWaiter) else LoopWaiter()
            await started.wait(waiter)
        return self._result()

    def _result(self) -> T:
        self._collected = True
        if error := self._call.error if self._call else self._refusal:
            raise error
        assert self._call
        result: T = self._call.value
        return result

    def __del__(self) -> None:
        if self._call and not self._collected:
            self._call.when_done(partial(_report, self._call))


def _report(started: BackgroundCall) -> None:
    """The fault of a whole group needs no report, since every later call raises it."""
    if started.error and not started.comm.fault:
        log.warning("a call failed whose request was never waited for: %s", started.error)


def _method(
    operation: Callable[Concatenate[Communicator, P], Prepared[T]],
) -> Callable[Concatenate[Any, P], Request[T]]:
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Request[T]:
        frame, group = sys._getframe(1), self._group
        prepare = route(group, operation, args, kwargs)
        comm, site = group._open, (frame.f_code, frame.f_lasti)
        try:
            return Request(group, prepare(comm, *args, **kwargs), site)
        except engine.REFUSALS as error:
            explain_refusal(error, comm, operation, kwargs)
            raise

    present_as_method(method, operation)
    return method


class Starter:
    """A group's operations, each of which starts at once and returns a `Request`."""

    def __init__(self, group: GroupBase) -> None:
        self._group = group

    all_reduce = _method(reducing.all_reduce)
    reduce = _method(reducing.reduce)
    reduce_scatter = _method(reducing.reduce_scatter)
    scan = _method(reducing.scan)
    exscan = _method(reducing.exscan)

    broadcast = _method(data_movement.broadcast)
    all_gather = _method(data_movement.all_gather)
    gather = _method(data_movement.gather)
    barrier = _method(data_movement.barrier)

    empty = _method(shared_arrays.empty)

    all_gather_v = _method(vcollectives.all_gather_v)
    gather_v = _method(vcollectives.gather_v)
    scatter = _method(vcollectives.scatter)
    all_to_all = _method(vcollectives.all_to_all)
    broadcast_object = _method(vcollectives.broadcast_object)
    all_gather_object = _method(vcollectives.all_gather_object)
    all_reduce_object = _method(vcollectives.all_reduce_object)
    gather_object = _method(vcollectives.gather_object)
    scatter_object = _method(vcollectives.scatter_object)

    send = _method(messages.send)
    recv = _method(messages.recv)
    recv_any = _method(messages.recv_any)
    send_object = _method(messages.send_object)
    recv_object = _method(messages.recv_object)
    recv_any_object = _method(messages.recv_any_object)
    sendrecv = _method(messages.sendrecv)
    probe = _method(messages.probe)
