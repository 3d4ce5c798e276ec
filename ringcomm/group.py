"""The async process group."""

import asyncio
from collections.abc import Coroutine, Generator, Iterable, Mapping
from typing import Any, NoReturn, Self, overload

from ringcomm.calls.awaited import AwaitedMethods
from ringcomm.calls.started import Starter
from ringcomm.config import Configuration
from ringcomm.operations.windows import Accumulate
from ringcomm.store import Store
from ringcomm.support.coroutines import as_coroutine_function
from ringcomm.window import Window
from ringcomm.world import Late


class ProcessGroup(AwaitedMethods):
    """Ranks that run collectives together. Awaiting or entering it connects.

    Calls match across ranks in the order in which their methods are called. Collectives come from
    one task at a time, unless they have a `key=`, by which they then match instead.
    """

    @property
    def start(self) -> Starter:
        """`group.start.all_reduce(x)` and so on start at once, and return a `ringcomm.Request`."""
        return Starter(self, self._order)

    @property
    def store(self) -> Store:
        """The job's key-value store."""
        return Store(self._backend, self._waiter)

    @as_coroutine_function
    def new_group(
        self,
        ranks: Iterable[int],
        *,
        members_only: bool = False,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Self | None]:
        """A subgroup of `ranks`, in that order. All ranks call this; those left out get `None`.

        With `members_only`, only the members need call it, so no outsider can hold it up. A
        subgroup is freed once it is closed or dropped.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError`.
        """
        if members_only:
            return self._message(
                self._new_group_of_members, timeout, ranks, algorithm, key, key=key
            )
        return self._collective(self._new_group, key, timeout, ranks, algorithm)

    @overload
    def split(
        self,
        color: int | str | tuple[Any, ...],
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Self]: ...
    @overload
    def split(
        self,
        color: object,
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Self | None]: ...
    @as_coroutine_function
    def split(
        self,
        color: Any,
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Self | None]:
        """The subgroup of the ranks that give the same `color`, in the order of their `key`s.

        Raises `TypeError` for a bad argument, or a `CommunicationError` if the group fails.
        """
        return self._collective(self._split, None, timeout, color, key, algorithm)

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

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError`.
        """
        return self._collective(self._window, key, timeout, shards, accumulate, Window)

    @as_coroutine_function
    def commit(
        self, *, key: str | None = None, timeout: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Return on every survivor or raise on every survivor, so that all apply a step or none.

        If this is cancelled too late to stop the others from returning, the rank leaves the job.

        Raises a `CommunicationError`, or `RendezvousError` if the outcome is unknown.
        """
        return self._collective(self._commit, key, timeout)

    async def changed(self, *, timeout: float | None = None) -> None:
        """Return once a member is lost or has left, or a newcomer waits: at once, if that is so.

        In the group that connected, it also returns once another rank has called `regroup`. It
        involves no other rank, is safe to cancel, and by default has no time limit.

        Raises `CollectiveTimeoutError`, or `NotInitializedError` if the group is closed.
        """
        await self._changed(timeout)

    async def regroup(
        self, min_size: int = 1, *, exclude: Iterable[int] = (), timeout: float | None = None
    ) -> Self:
        """The next generation: the survivors in their order, then the processes waiting to join.

        Waits until there are `min_size` of them. This group ends, and so does each subgroup that
        loses a member; the others stay usable. Cancelling this leaves the job.

        The ranks in any caller's `exclude` are not waited for, and are left out. They get a
        `PeerLostError` that names themselves, and may return with `connect(late=True)`.

        Raises `RendezvousError` if it times out, which changes nothing.
        """
        self._order.start_through(self._order.made)
        return await self._regroup(min_size, timeout, exclude)

    async def close(self) -> None:
        """Flush what was sent, then leave. Safe to call twice, and raises nothing."""
        await asyncio.sleep(0)  # so that a send in a task that was only just made is flushed too
        self._order.start_through(self._order.made)
        await self._close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._connect().__await__()

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with ringcomm.connect()`, or `with ringcomm.sync.connect()`")

    def __exit__(self, *_: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        return await self._connect()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self._order.start_through(self._order.made)
        await self._exit(error)


def connect(
    address: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    name: str = "default",
    config: Configuration = None,
    serve: bool = False,
    late: Late = False,
) -> ProcessGroup:
    """A group to `await`, or to enter with `async with`.

    With no `address` this reads the launcher's environment, and with no launcher it is a world of
    one. With an address and no `rank`, ranks are given out by arrival. `serve` hosts the rendezvous
    in this process, `name` separates jobs on one server, and `late` waits for a running job's next
    `regroup`. `late="auto"` does so if that job is running, and otherwise founds it with the first
    `world_size` callers. An address `"a:29503,b:29503"` names several servers of one state.
    """
    return ProcessGroup._unconnected(address, rank, world_size, name, config, serve, late)
