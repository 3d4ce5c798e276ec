"""The async process group."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar
from weakref import ref

from ringcomm.base import GroupBase, explain_refusal, present_as_method, route
from ringcomm.config import Configuration
from ringcomm.engine import REFUSALS, Communicator, LoopWaiter, Operation, Prepared, Site, call_site
from ringcomm.operations import (
    data_movement,
    messages,
    reducing,
    shared_arrays,
    subgroups,
    vcollectives,
)
from ringcomm.operations.windows import Accumulate
from ringcomm.request import Starter
from ringcomm.store import Store
from ringcomm.support.coroutines import as_coroutine_function
from ringcomm.window import Window

P = ParamSpec("P")
T = TypeVar("T")


async def _run(
    group: "ProcessGroup",
    operation: Operation,
    args: Any,
    kwargs: dict[str, Any],
    site: Site,
    number: int,
) -> Any:
    waiter = group._waiter
    if number == waiter.started + 1:
        waiter.started = number
    else:
        await waiter.let_earlier_calls_start(number, sys._getframe())
    comm = group._comm or group._open
    try:
        prepared = operation(comm, *args, **kwargs)
        call = comm.start(prepared, waiter, site)
    except REFUSALS as error:
        explain_refusal(error, comm, operation, kwargs)
        raise
    return await call.complete(prepared) if call else prepared[2]


def _method(
    operation: Callable[Concatenate[Communicator, P], Prepared[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Not an `async def`, since only a plain call can see the line that a new task came from."""

    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        frame = sys._getframe(1)
        site = frame.f_code, frame.f_lasti
        prepare = route(self, operation, args, kwargs) if "torch" in sys.modules else operation
        waiter = self._waiter
        waiter.made = number = waiter.made + 1
        waiter.latest.append(ref(coroutine := _run(self, prepare, args, kwargs, site, number)))
        return coroutine

    present_as_method(method, operation)
    return as_coroutine_function(method)


class ProcessGroup(GroupBase):
    """Ranks that run collectives together. Awaiting or entering it connects.

    Collectives match across ranks in the order they start, or by `key=` if they have one. Every
    call takes `timeout=`, and every collective `algorithm=`.
    """

    _new_waiter = LoopWaiter
    _waiter: LoopWaiter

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

    @property
    def start(self) -> Starter:
        """`group.start.all_reduce(x)` and so on start at once, and return a `ringcomm.Request`."""
        return Starter(self)

    @property
    def store(self) -> Store:
        """The job's key-value store."""
        return Store(self._backend, self._waiter)

    @as_coroutine_function
    def new_group(
        self,
        ranks: Iterable[int],
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Self | None]:
        """A subgroup of `ranks`, in that order. All ranks call this; those left out get `None`."""
        start = partial(self._subgroup, algorithm=algorithm, key=key, timeout=timeout)
        return self._waiter.in_order(start, call_site(), subgroups.new_group, ranks)

    @as_coroutine_function
    def split(
        self,
        color: Any,
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Self | None]:
        """The subgroup of the ranks that give the same `color`, in the order of their `key`s."""
        start = partial(self._subgroup, algorithm=algorithm, key=key, timeout=timeout)
        return self._waiter.in_order(start, call_site(), subgroups.split, color)

    @as_coroutine_function
    def window(
        self,
        shards: Mapping[str, Any],
        accumulate: Accumulate = "deferred",
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Window]:
        """One-sided access to arrays of which `shards` holds this rank's 1-D pieces. Collective.

        `"deferred"` sums locally and reduces as an epoch ends; `"eager"` sends each sum at once.
        """

        async def make(site: Site) -> Window:
            return Window(await self._window(site, shards, accumulate, key, timeout))

        return self._waiter.in_order(make, call_site())

    @as_coroutine_function
    def commit(
        self, *, key: str | None = None, timeout: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Return on every survivor or raise on every survivor, so that all apply a step or none.

        If this is cancelled too late to stop the others from returning, the rank leaves the job.
        """
        return self._waiter.in_order(self._commit, call_site(), key, timeout)

    async def regroup(
        self, min_size: int = 1, *, exclude: Iterable[int] = (), timeout: float | None = None
    ) -> Self:
        """The next generation: the survivors in their order, then the processes waiting to join.

        Waits until there are `min_size` of them. This group and its subgroups end. Cancelling
        this leaves the job.

        The ranks in any caller's `exclude` are not waited for, and are left out. They get a
        `PeerLostError` that names themselves, and may return with `connect(late=True)`.
        """
        return await self._waiter.in_order(self._regroup, min_size, timeout, exclude)

    async def close(self) -> None:
        """Flush what was sent, then leave. Safe to call twice."""
        await asyncio.sleep(0)  # so that a send in a task that was only just made is flushed too
        await self._waiter.in_order(self._close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self._connect().__await__()

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with ringcomm.connect()`, or `with ringcomm.sync.connect()`")

    def __exit__(self, *_: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        return await self._connect()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._waiter.in_order(self._exit, error)


def connect(
    address: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    name: str = "default",
    config: Configuration = None,
    serve: bool = False,
    late: bool = False,
) -> ProcessGroup:
    """A group to `await`, or to enter with `async with`.

    With no `address` this reads the launcher's environment, and with no launcher it is a world of
    one. With an address and no `rank`, ranks are given out by arrival. `serve` hosts the rendezvous
    in this process, `name` separates jobs on one server, and `late` waits for a running job's next
    `regroup`.
    """
    return ProcessGroup._unconnected(address, rank, world_size, name, config, serve, late)
