"""One-sided access to sharded arrays, so that ranks need not take their steps together."""

from collections.abc import Coroutine, Mapping
from typing import Any

from ringcomm.engine import LoopWaiter, call_site, guard
from ringcomm.operations.windows import Accumulate, EpochError, WindowState
from ringcomm.support.coroutines import as_coroutine_function

__all__ = ["Accumulate", "BlockingWindow", "EpochError", "Window"]


def _waiter(state: WindowState) -> LoopWaiter:
    assert isinstance(state.waiter, LoopWaiter)
    return state.waiter


class _WindowBase:
    def __init__(self, state: WindowState) -> None:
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
        guard(self._state.comm, self._state.prefetch(name), alone=True)


class _EpochBase:
    def __init__(self, state: WindowState, key: str | None, timeout: float | None) -> None:
        self._state, self._options = state, (key, timeout)


class _Epoch(_EpochBase):
    async def __aenter__(self) -> None:
        await _waiter(self._state).in_order(self._state.enter, call_site(), *self._options)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await _waiter(self._state).in_order(self._state.leave, call_site(), error, *self._options)


class _BlockingEpoch(_EpochBase):
    def __enter__(self) -> None:
        guard(self._state.comm, self._state.enter(call_site(), *self._options))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        guard(self._state.comm, self._state.leave(call_site(), error, *self._options))


class Window(_WindowBase):
    """What `ProcessGroup.window` returns. Within an epoch, ranks make any calls that they like."""

    def epoch(self, *, key: str | None = None, timeout: float | None = None) -> _Epoch:
        """An `async with` block that every rank enters; both its ends are collectives.

        Entering publishes the shards, which must then stay unchanged, and zeroes `accumulated`.
        Leaving waits for every rank's contributions. Leaving by an exception fails the group.
        """
        return _Epoch(self._state, key, timeout)

    @as_coroutine_function
    def gather(
        self, name: str, *, out: Any = None, timeout: float | None = None
    ) -> Coroutine[Any, Any, Any]:
        """The whole array, pulled from its owners. Safe to cancel."""
        return _waiter(self._state).in_order(self._state.gather, call_site(), name, out, timeout)

    @as_coroutine_function
    def scatter_accumulate(
        self, name: str, x: Any, *, timeout: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Add the whole-length `x` to the owners' sums. Returns once `x` may be reused.

        If this is cancelled or times out, all of `x` is still added, from a copy.
        """
        state = self._state
        return _waiter(state).in_order(state.scatter_accumulate, call_site(), name, x, timeout)


class BlockingWindow(_WindowBase):
    """As `Window`, whose methods say what each of these does."""

    def epoch(self, *, key: str | None = None, timeout: float | None = None) -> _BlockingEpoch:
        return _BlockingEpoch(self._state, key, timeout)

    def gather(self, name: str, *, out: Any = None, timeout: float | None = None) -> Any:
        state = self._state
        return guard(state.comm, state.gather(call_site(), name, out, timeout), alone=True)

    def scatter_accumulate(self, name: str, x: Any, *, timeout: float | None = None) -> None:
        state = self._state
        guard(state.comm, state.scatter_accumulate(call_site(), name, x, timeout), alone=True)
