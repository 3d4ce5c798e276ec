"""One-sided access to sharded arrays, so that ranks need not take their steps together."""

from collections.abc import Coroutine, Mapping
from typing import Any, Generic, TypeVar

from ringcomm.calls.running import Awaiting, Blocking
from ringcomm.engine import call_site
from ringcomm.operations.windows import Accumulate, EpochError, WindowState
from ringcomm.support.coroutines import as_coroutine_function

__all__ = ["Accumulate", "BlockingWindow", "EpochError", "Window"]


G = TypeVar("G", Awaiting, Blocking)


class _WindowBase(Generic[G]):
    def __init__(self, group: G, state: WindowState) -> None:
        self._group: G = group
        self._state = state

    def __repr__(self) -> str:
        state = self._state
        return f"<{type(self).__name__} of {len(state.arrays)} arrays, {state.accumulate}>"

    @property
    def accumulated(self) -> Mapping[str, Any]:
        """After an epoch, this rank's slice of each sum. The next epoch reuses the arrays."""
        return self._state.accumulated

    def counts(self, name: str) -> list[int]:
        """The length of each rank's shard."""
        return list(self._state.find(name).counts)

    def prefetch(self, name: str) -> None:
        """Start the next `gather(name)` and return at once, so as to compute meanwhile."""
        self._state.prefetch(self._state.comm, name).complete(call_site(), None)


class _EpochBase(Generic[G]):
    def __init__(self, window: _WindowBase[G], key: str | None, timeout: float | None) -> None:
        self._group: G = window._group
        self._state, self._options = window._state, (key, timeout)


class _Epoch(_EpochBase[Awaiting]):
    def __aenter__(self) -> Coroutine[Any, Any, None]:
        return self._group._collective(self._state.enter, *self._options)

    def __aexit__(
        self, kind: object, error: BaseException | None, trace: object
    ) -> Coroutine[Any, Any, None]:
        if error is None:
            return self._group._collective(self._state.leave, *self._options)
        self._state.give_up(error)
        return _nothing()


async def _nothing() -> None:
    """What leaving an epoch by an exception waits for."""


class _BlockingEpoch(_EpochBase[Blocking]):
    def __enter__(self) -> None:
        self._group._collective(self._state.enter, *self._options)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self._group._collective(self._state.leave, *self._options)
        else:
            self._state.give_up(error)


class Window(_WindowBase[Awaiting]):
    """What `ProcessGroup.window` returns. Within an epoch, ranks make any calls that they like."""

    def epoch(self, *, key: str | None = None, timeout: float | None = None) -> _Epoch:
        """An `async with` block that every rank enters; both its ends are collectives.

        Entering publishes the shards, which must then stay unchanged, and zeroes `accumulated`.
        Leaving waits for every rank's contributions. Leaving by an exception fails the group.
        """
        return _Epoch(self, key, timeout)

    @as_coroutine_function
    def gather(
        self, name: str, *, out: Any = None, timeout: float | None = None
    ) -> Coroutine[Any, Any, Any]:
        """The whole array, pulled from its owners. Safe to cancel.

        Raises `EpochError` outside an epoch, `TypeError` or `ValueError` for a bad argument, or a
        `CommunicationError`.
        """
        return self._group._message(self._state.gather, timeout, name, out)

    @as_coroutine_function
    def scatter_accumulate(
        self, name: str, x: Any, *, timeout: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Add the whole-length `x` to the owners' sums. Returns once `x` may be reused.

        If this is cancelled or times out, all of `x` is still added, from a copy.
        Raises as `gather` does.
        """
        return self._group._message(self._state.scatter_accumulate, timeout, name, x)


class BlockingWindow(_WindowBase[Blocking]):
    """What `window` returns for a blocking group. Within an epoch, ranks make any calls."""

    def epoch(self, *, key: str | None = None, timeout: float | None = None) -> _BlockingEpoch:
        """A `with` block that every rank enters; both its ends are collectives.

        Entering publishes the shards, which must then stay unchanged, and zeroes `accumulated`.
        Leaving waits for every rank's contributions. Leaving by an exception fails the group.
        """
        return _BlockingEpoch(self, key, timeout)

    def gather(self, name: str, *, out: Any = None, timeout: float | None = None) -> Any:
        """The whole array, pulled from its owners. Safe to interrupt.

        Raises `EpochError` outside an epoch, `TypeError` or `ValueError` for a bad argument, or a
        `CommunicationError`.
        """
        return self._group._message(self._state.gather, timeout, name, out)

    def scatter_accumulate(self, name: str, x: Any, *, timeout: float | None = None) -> None:
        """Add the whole-length `x` to the owners' sums. Returns once `x` may be reused.

        If this is interrupted or times out, all of `x` is still added, from a copy.
        Raises as `gather` does.
        """
        return self._group._message(self._state.scatter_accumulate, timeout, name, x)
