"""Running an operation in each of the three forms. Every form starts it, and then waits or not."""

import asyncio
from collections.abc import Callable, Coroutine
from sys import _getframe, modules
from typing import Any, TypeVar
from weakref import ref

from ringcomm.backend import TcpBackend
from ringcomm.base import REFUSALS, GroupBase, explain_refusal, route
from ringcomm.calls.order import Order, Ordered
from ringcomm.engine import (
    BLOCKING,
    ON_LOOP,
    SPIN,
    Operation,
    Prepared,
    Request,
    Site,
    check_timeout,
    pause,
    until_ended,
)
from ringcomm.errors import DistributedError
from ringcomm.operations.checks import check_options
from ringcomm.support.system import monotonic

T = TypeVar("T")
Collective = Callable[..., Prepared[T]]
Message = Callable[..., Request[T]]
Arguments = tuple[Any, ...]


def _prepare(
    group: GroupBase,
    operation: Collective[T],
    key: str | None,
    timeout: float | None,
    args: Arguments,
) -> Prepared[T]:
    comm = group._comm or group._open
    try:
        if key is not None or timeout is not None:
            check_options(key, timeout)
        return operation(comm, key is not None, *args)
    except REFUSALS as error:
        explain_refusal(error, comm, args and args[-1])
        raise


class Blocking(GroupBase):
    """Each of these methods must be called straight from the user's, and returned from that."""

    _waiter = BLOCKING

    def _collective(self, operation: Collective[T], key: Any, timeout: Any, *args: Any) -> T:
        if "torch" in modules:
            operation = route(self, operation, args)
        prepared, frame = _prepare(self, operation, key, timeout, args), _getframe(2)
        return prepared[0].complete(prepared, key, timeout, (frame.f_code, frame.f_lasti))

    def _message(self, operation: Message[T], timeout: Any, *args: Any) -> T:
        if "torch" in modules:
            operation = route(self, operation, args)
        timeout, frame = timeout if timeout is None else check_timeout(timeout), _getframe(2)
        request = operation(self._comm or self._open, *args)
        return request.complete((frame.f_code, frame.f_lasti), timeout)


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
        if key is None:
            number = order.next_collective(self._comm, site)
        else:
            number = order.made = order.made + 1
        call.inner = self._run_collective(number, site, operation, key, timeout, args)
        order.unstarted.append(weak := ref(call.inner))
        if key is None:
            order.unfinished[number] = site, weak
        return call

    def _message(
        self, operation: Message[T], timeout: Any, *args: Any, alone: bool = True
    ) -> Coroutine[Any, Any, T]:
        """A call that is not `alone` involves other tasks as a collective without a key does."""
        if "torch" in modules:
            operation = route(self, operation, args)
        order, frame, call = self._order, _getframe(2), Ordered()
        site = frame.f_code, frame.f_lasti
        number = order.made = order.made + 1 if alone else order.next_collective(self._comm, site)
        call.inner = self._run_message(number, site, operation, timeout, args)
        order.unstarted.append(weak := ref(call.inner))
        if not alone:
            order.unfinished[number] = site, weak
        return call

    async def _run_collective(
        self, number: int, site: Site, operation: Operation, key: Any, timeout: Any, args: Arguments
    ) -> Any:
        order, plan, call, finish = self._order, None, None, None
        try:
            try:
                if number != order.started + 1:
                    order.start_through(number - 1)
                order.started = number
                order.unstarted.popleft()
                plan = (prepared := _prepare(self, operation, key, timeout, args))[0]
                call = plan.start(prepared, key, timeout, site, 0.0 if order.unstarted else SPIN)
            finally:
                if order.forcing:
                    await asyncio.sleep(0)
            progress = plan.comm.progress
            if call:
                await until_ended(progress, call, not order.unstarted)
            if monotonic() > progress.pause_due:
                await pause(progress)
            if call:
                return call.result()
            return finish(prepared[2]) if (finish := prepared[3]) else prepared[2]
        except BaseException as error:
            if call:
                await call.abandon_on_loop(error)
            elif plan and not isinstance(error, Exception if finish else DistributedError):
                plan.comm.give_up(error, plan.signature, site)
            raise
        finally:
            order.unfinished.pop(number, None)

    async def _run_message(
        self, number: int, site: Site, operation: Operation, timeout: Any, args: Arguments
    ) -> Any:
        order, request = self._order, None
        try:
            try:
                if number != order.started + 1:
                    order.start_through(number - 1)
                order.started = number
                order.unstarted.popleft()
                timeout = timeout if timeout is None else check_timeout(timeout)
                request = operation(self._comm or self._open, *args)
                request.shield = False
                request.begin(site, timeout, 0.0 if order.unstarted else SPIN)
            finally:
                if order.forcing:
                    await asyncio.sleep(0)
            progress = request.context.progress
            if not request.ended:
                await until_ended(progress, request, not order.unstarted)
            if monotonic() > progress.pause_due:
                await pause(progress)
            return request.result()
        except BaseException as error:
            if request:
                await request.abandon_on_loop(error)
            raise
        finally:
            order.unfinished.pop(number, None)


class Starting:
    __slots__ = ("_group", "_order")

    def __init__(self, group: GroupBase, order: Order | None) -> None:
        self._group, self._order = group, order

    def _collective(
        self, operation: Collective[T], key: Any, timeout: Any, *args: Any
    ) -> Request[T]:
        if "torch" in modules:
            operation = route(self._group, operation, args)
        group, order, frame = self._group, self._order, _getframe(2)
        site = frame.f_code, frame.f_lasti
        if order:
            order.start_through(order.made)
        prepared = _prepare(group, operation, key, timeout, args)
        if not order or key is not None:
            return prepared[0].detach(prepared, key, timeout, site)
        number = order.started = order.next_collective(group._comm, site)
        order.note_request(
            number, site, request := prepared[0].detach(prepared, key, timeout, site)
        )
        return request

    def _message(self, operation: Message[T], timeout: Any, *args: Any) -> Request[T]:
        if "torch" in modules:
            operation = route(self._group, operation, args)
        order, frame = self._order, _getframe(2)
        if order:
            order.start_through(order.made)
        group, timeout = self._group, timeout if timeout is None else check_timeout(timeout)
        request = operation(group._comm or group._open, *args)
        return request.start((frame.f_code, frame.f_lasti), timeout)
