"""The blocking twin of the async API: the same arguments and methods, with no `await`.

The calling thread drives the engine itself. No event loop is involved, so this also works where one
is running, as in Jupyter.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Self, overload

from ringcomm import store
from ringcomm.calls.blocking import BlockingMethods
from ringcomm.calls.started import Starter
from ringcomm.config import Configuration
from ringcomm.engine import complete
from ringcomm.operations.windows import Accumulate
from ringcomm.window import BlockingWindow
from ringcomm.world import Late

__all__ = ["ProcessGroup", "connect"]


class Store:
    """The job's key-value store. Keys are strings, and values are objects.

    Each call raises `TypeError` or `ValueError` for a bad argument, `CollectiveTimeoutError`, or
    `RendezvousError` if the server is lost.
    """

    def __init__(self, twin: store.Store) -> None:
        self._twin = twin

    def set(self, k: str, v: Any, *, timeout: float | None = None) -> None:
        """Give `k` the value `v`."""
        complete(self._twin.set(k, v, timeout=timeout))

    def get(self, k: str, *, timeout: float | None = None) -> Any:
        """The value of `k`, once some rank has set it."""
        return complete(self._twin.get(k, timeout=timeout))

    def add(self, k: str, n: int = 1, *, timeout: float | None = None) -> int:
        """Add `n` to the integer at `k`, which starts at 0, and return the sum."""
        return complete(self._twin.add(k, n, timeout=timeout))

    def compare_set(
        self, k: str, expected: Any, desired: Any, *, timeout: float | None = None
    ) -> Any:
        """Set `k` if its value is `expected`, where `None` means absent. Returns its value now."""
        return complete(self._twin.compare_set(k, expected, desired, timeout=timeout))

    def delete(self, k: str, *, timeout: float | None = None) -> bool:
        """Whether there was such a key."""
        return complete(self._twin.delete(k, timeout=timeout))


class ProcessGroup(BlockingMethods):
    """Ranks that run collectives together. Several threads may use it, with a `key=` for each."""

    @property
    def start(self) -> Starter:
        """`group.start.all_reduce(x)` and so on start at once, and return a `ringcomm.Request`."""
        return Starter(self, None)

    @property
    def store(self) -> Store:
        """The job's key-value store."""
        return Store(store.Store(self._backend, self._waiter))

    def new_group(
        self,
        ranks: Iterable[int],
        *,
        members_only: bool = False,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Self | None:
        """A subgroup of `ranks`, in that order. All ranks call this; those left out get `None`.

        With `members_only`, only the members need call it, so no outsider can hold it up. A
        subgroup is freed once it is closed or dropped.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError`.
        """
        if members_only:
            return self._message(self._new_group_of_members, timeout, ranks, algorithm, key)
        return self._collective(self._new_group, key, timeout, ranks, algorithm)

    @overload
    def split(
        self,
        color: int | str | tuple[Any, ...],
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    @overload
    def split(
        self,
        color: object,
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Self | None: ...
    def split(
        self,
        color: Any,
        key: int | None = None,
        *,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Self | None:
        """The subgroup of the ranks that give the same `color`, in the order of their `key`s.

        Raises `TypeError` for a bad argument, or a `CommunicationError` if the group fails.
        """
        return self._collective(self._split, None, timeout, color, key, algorithm)

    def window(
        self,
        shards: Mapping[str, Any],
        accumulate: Accumulate = "deferred",
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> BlockingWindow:
        """One-sided access to arrays of which `shards` holds this rank's 1-D pieces. Collective.

        `"deferred"` sums locally and reduces as an epoch ends; `"eager"` sends each sum at once.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError`.
        """
        return self._collective(self._window, key, timeout, shards, accumulate, BlockingWindow)

    def commit(self, *, key: str | None = None, timeout: float | None = None) -> None:
        """Return on every survivor or raise on every survivor, so that all apply a step or none.

        If this is interrupted too late to stop the others from returning, the rank leaves the job.

        Raises a `CommunicationError`, or `RendezvousError` if the outcome is unknown.
        """
        return self._collective(self._commit, key, timeout)

    def changed(self, *, timeout: float | None = None) -> None:
        """Return once a member is lost or has left, or a newcomer waits: at once, if that is so.

        In the group that connected, it also returns once another rank has called `regroup`. It
        involves no other rank, is safe to interrupt, and by default has no time limit.

        Raises `CollectiveTimeoutError`, or `NotInitializedError` if the group is closed.
        """
        complete(self._changed(timeout))

    def regroup(
        self, min_size: int = 1, *, exclude: Iterable[int] = (), timeout: float | None = None
    ) -> Self:
        """The next generation: the survivors in their order, then the processes waiting to join.

        Waits until there are `min_size` of them. This group ends, and so does each subgroup that
        loses a member; the others stay usable. Interrupting this leaves the job.

        The ranks in any caller's `exclude` are not waited for, and are left out. They get a
        `PeerLostError` that names themselves, and may return with `connect(late=True)`.

        Raises `RendezvousError` if it times out, which changes nothing.
        """
        return complete(self._regroup(min_size, timeout, exclude))

    def close(self) -> None:
        """Flush what was sent, then leave. Safe to call twice, and raises nothing."""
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
    late: Late = False,
) -> ProcessGroup:
    """As `ringcomm.connect`, but returns the group connected. Use `with`, or `close` it."""
    group = ProcessGroup._unconnected(address, rank, world_size, name, config, serve, late)
    return complete(group._connect())
