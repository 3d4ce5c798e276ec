"""Running an operation in each of the three forms. Every form starts it, and then waits or not."""

from collections.abc import Callable, Coroutine
from sys import _getframe, modules
from typing import Any, TypeVar
from weakref import ref

from ringcomm.backend import TcpBackend
from ringcomm.base import REFUSALS, GroupBase, explain_refusal, route
from ringcomm.calls.order import Order, Ordered
from ringcomm.engine import (
    BLOCKING,
    BRIEF_SPIN,
    ON_LOOP,
    SPIN,
    Operation,
    Plan,
    Prepared,
    Request,
    Site,
    check_timeout,
)
from ringcomm.errors import DistributedError
from ringcomm.operations.checks import check_options
from ringcomm.support.system import monotonic

T = TypeVar("T")
Collective = Callable[..., Prepared[T]]
Message = Callable[..., Request[T]]


class Blocking(GroupBase):
    """Each of these methods must be called straight from the user's, and returned from that."""

    _waiter = BLOCKING

    def _collective(self, operation: Collective[T], key: Any, timeout: Any, *args: Any) -> T:
        comm, frame = self._comm or self._open, _getframe(2)
        try:
            if key is not None or timeout is not None or "torch" in modules:
                operation = _checked(self, operation, key, timeout, args)
            prepared = operation(comm, key is not None, *args)
        except REFUSALS as error:
            explain_refusal(error, comm, args)
            raise
        return prepared[0].complete(prepared, key, timeout, (frame.f_code, frame.f_lasti))

    def _message(self, operation: Message[T], timeout: Any, *args: Any) -> T:
        if timeout is not None or "torch" in modules:
            operation = _checked(self, operation, None, timeout, args)
        request, frame = operation(self._comm or self._open, *args), _getframe(2)
        return request.complete((frame.f_code, frame.f_lasti), timeout)


def _checked(
    group: GroupBase, operation: Operation, key: Any, timeout: Any, args: Any
) -> Operation:
    """`operation`, or else that of the GPU route, once the options have been checked."""
    if key is not None or timeout is not None:
        check_options(key, timeout)
    return route(group, operation, args) if "torch" in modules else operation


class Awaiting(GroupBase):
    _waiter = ON_LOOP

    def _set_up(self, backend: TcpBackend) -> None:
        super()._set_up(backend)
        self._order = Order()

    def _collective(
        self, operation: Collective[T], key: Any, timeout: Any, *args: Any
    ) -> Coroutine[Any, Any, T]:
        if "torch" in modules:
            operation = route(self, operation, args)
        order, frame, call = self._order, _getframe(2), Ordered()
        site = frame.f_code, frame.f_lasti
        while True:
            number = order.made + 1
            call.inner = inner = self._run_collective(number, site, operation, key, timeout, args)
            newest = ref(inner)
            if order.made == order.started < number and not order.unfinished:
                order.made, order.newest = number, newest
            elif not order.add(number, inner, self._comm, site if key is None else None):
                continue
            if key is None:
                order.seen.set(number)
            return call

    def _message(
        self, operation: Message[T], timeout: Any, *args: Any, key: Any = ""
    ) -> Coroutine[Any, Any, T]:
        """With `key=None` it counts as a collective without a key, though it runs as messages."""
        if "torch" in modules:
            operation = route(self, operation, args)
        order, frame, call = self._order, _getframe(2), Ordered()
        site = frame.f_code, frame.f_lasti
        while True:
            number = order.made + 1
            call.inner = inner = self._run_message(number, site, operation, key, timeout, args)
            newest = ref(inner)
            if order.made == order.started < number and key is not None:
                order.made, order.newest = number, newest
            elif not order.add(number, inner, self._comm, site if key is None else None):
                continue
            if key is None:
                order.seen.set(number)
            return call

    async def _run_collective(
        self, number: int, site: Site, operation: Operation, key: Any, timeout: Any, args: Any
    ) -> Any:
        order, plan, call, finish = self._order, None, None, None
        if order.made == order.started + 1:
            order.started, spin, cancellation = number, SPIN, None
        else:  # other tasks may have calls to start, on which this one's end depends
            cancellation = await order.take_turn(number)
            spin = SPIN if order.made == number else BRIEF_SPIN * (key is None)
        try:
            try:
                comm = self._comm or self._open
                if key is not None or timeout is not None:
                    check_options(key, timeout)
                plan = (prepared := operation(comm, key is not None, *args))[0]
                call = plan.start(prepared, key, timeout, site, spin)
            except BaseException as error:
                if not plan and isinstance(error, REFUSALS):
                    explain_refusal(error, comm, args)
                await order.suspend_if_forced()
                if cancellation:
                    raise cancellation from None
                raise
            if cancellation:
                raise cancellation
            if (call and not call.ended) or order.forcing or monotonic() > comm.progress.pause_due:
                await order.wait(number, site if key is None else None, comm, call)
            if call:
                return call.result()
            return finish(prepared[2]) if (finish := prepared[3]) else prepared[2]
        except BaseException as error:
            if call:
                await call.abandon_on_loop(error)
            elif plan and not isinstance(error, Exception if finish else DistributedError):
                comm.give_up(error, plan.signature, site)
            raise

    async def _run_message(
        self, number: int, site: Site, operation: Operation, key: Any, timeout: Any, args: Any
    ) -> Any:
        order, request = self._order, None
        if order.made == order.started + 1:
            order.started, spin, cancellation = number, SPIN, None
        else:  # other tasks may have calls to start, on which this one's end depends
            cancellation = await order.take_turn(number)
            spin = SPIN if order.made == number else 0.0
        try:
            try:
                comm = self._comm or self._open
                timeout = timeout if timeout is None else check_timeout(timeout)
                request = operation(comm, *args)
                request.shield = False
                request.begin(site, timeout, spin)
            except BaseException:
                await order.suspend_if_forced()
                if cancellation:
                    raise cancellation from None
                raise
            if cancellation:
                raise cancellation
            if not request.ended or order.forcing or monotonic() > comm.progress.pause_due:
                await order.wait(number, site if key is None else None, comm, request)
            return request.result() if request.fault or request.finish else request.value
        except BaseException as error:
            if request:
                await request.abandon_on_loop(error)
            raise


class Starting:
    __slots__ = ("_group", "_order")

    def __init__(self, group: GroupBase, order: Order | None) -> None:
        self._group, self._order = group, order

    def _collective(
        self, operation: Collective[T], key: Any, timeout: Any, *args: Any
    ) -> Request[T]:
        group, order, frame = self._group, self._order, _getframe(2)
        comm, site = group._comm or group._open, (frame.f_code, frame.f_lasti)
        if order:
            order.start_through(order.made)
        try:
            operation = _checked(group, operation, key, timeout, args)
            prepared = operation(comm, key is not None, *args)
        except REFUSALS as error:
            explain_refusal(error, comm, args)
            raise
        plan: Plan = prepared[0]
        if not order or key is not None:
            return plan.detach(prepared, key, timeout, site)
        order.refuse_conflict(comm, site)
        return order.note_request(site, plan.detach(prepared, key, timeout, site))

    def _message(self, operation: Message[T], timeout: Any, *args: Any) -> Request[T]:
        group, frame = self._group, _getframe(2)
        if timeout is not None or "torch" in modules:
            operation = _checked(group, operation, None, timeout, args)
        if order := self._order:
            order.start_through(order.made)
        request: Request[T] = operation(group._comm or group._open, *args)
        return request.start((frame.f_code, frame.f_lasti), timeout)
