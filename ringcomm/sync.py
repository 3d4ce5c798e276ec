"""The blocking twin of the async API: the same arguments and methods, with no `await`.

The calling thread drives the engine itself. No event loop is involved, so this also works where one
is running, as in Jupyter.
"""

import functools
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ringcomm import store
from ringcomm.base import GroupBase, explain_refusal, present_as_method, route
from ringcomm.config import Configuration
from ringcomm.engine import (
    REFUSALS,
    Communicator,
    Prepared,
    Site,
    Waiter,
    call_site,
    complete,
    guard,
    run_blocking,
    was_accepted,
)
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
from ringcomm.window import BlockingWindow

__all__ = ["ProcessGroup", "connect"]

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    operation: Callable[Concatenate[Communicator, P], Prepared[T]],
) -> Callable[Concatenate[Any, P], T]:
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        comm, frame, prepared = self._comm or self._open, sys._getframe(1), None
        try:
            prepare = route(self, operation, args, kwargs) if "torch" in sys.modules else operation
            prepared = prepare(comm, *args, **kwargs)
            return run_blocking(comm, prepared, (frame.f_code, frame.f_lasti))  # type: ignore[no-any-return]
        except REFUSALS as error:
            if not (prepared and was_accepted(comm, prepared)):
                explain_refusal(error, comm, operation, kwargs)
            raise

    present_as_method(method, operation)
    return method


def _blocking(
    coroutine: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method that completes `coroutine` on the async object that `self` wraps."""

    @functools.wraps(coroutine)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return complete(coroutine(self._twin, *args, **kwargs))

    return method


class Store:
    """The job's key-value store."""

    def __init__(self, twin: store.Store) -> None:
        self._twin = twin

    set = _blocking(store.Store.set)
    get = _blocking(store.Store.get)
    add = _blocking(store.Store.add)
    compare_set = _blocking(store.Store.compare_set)
    delete = _blocking(store.Store.delete)


class ProcessGroup(GroupBase):
    """As `ringcomm.ProcessGroup`, whose methods say what each of these does."""

    _new_waiter = Waiter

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
        return Starter(self)

    @property
    def store(self) -> Store:
        return Store(store.Store(self._backend, self._waiter))

    def new_group(
        self,
        ranks: Iterable[int],
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Self | None:
        start = functools.partial(self._subgroup, algorithm=algorithm, key=key, timeout=timeout)
        return guard(self._open, start(call_site(), subgroups.new_group, ranks))

    def split(
        self,
        color: Any,
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Self | None:
        start = functools.partial(self._subgroup, algorithm=algorithm, key=key, timeout=timeout)
        return guard(self._open, start(call_site(), subgroups.split, color))

    def window(
        self,
        shards: Mapping[str, Any],
        accumulate: Accumulate = "deferred",
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> BlockingWindow:
        async def make(site: Site) -> BlockingWindow:
            return BlockingWindow(await self._window(site, shards, accumulate, key, timeout))

        return guard(self._open, make(call_site()))

    def commit(self, *, key: str | None = None, timeout: float | None = None) -> None:
        guard(self._open, self._commit(call_site(), key, timeout))

    def regroup(
        self, min_size: int = 1, *, exclude: Iterable[int] = (), timeout: float | None = None
    ) -> Self:
        return complete(self._regroup(min_size, timeout, exclude))

    def close(self) -> None:
        complete(self._close())

    def __enter__(self) -> Self:
        return complete(self._connect())

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        complete(self._exit(error))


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
    """As `ringcomm.connect`, but returns the group connected. Use `with`, or `close` it."""
    group = ProcessGroup._unconnected(address, rank, world_size, name, config, serve, late)
    return complete(group._connect())
