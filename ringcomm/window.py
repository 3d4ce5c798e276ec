"""One-sided access to sharded arrays, so that ranks need not take their steps together."""

from collections.abc import Mapping
from typing import Any

from ringcomm.engine import call_site, complete
from ringcomm.operations.windows import Accumulate, EpochError, WindowState

__all__ = ["Accumulate", "BlockingWindow", "EpochError", "Window"]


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
        self._state.prefetch(name)


class _EpochBase:
    def __init__(self, state: WindowState, key: str | None, timeout: float | None) -> None:
        self._state, self._options = state, (key, timeout)


class _Epoch(_EpochBase):
    async def __aenter__(self) -> None:
        await self._state.enter(call_site(), *self._options)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._state.leave(call_site(), error, *self._options)


class _BlockingEpoch(_EpochBase):
    def __enter__(self) -> None:
        complete(self._state.enter(call_site(), *self._options))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        complete(self._state.leave(call_site(), error, *self._options))


class Window(_WindowBase):
    """What `ProcessGroup.window` returns. Within an epoch, ranks make any calls that they like."""

    def epoch(self, *, key: str | None = None, timeout: float | None = None) -> _Epoch:
        """An `async with` block that every rank enters; both its ends are collectives.

        Entering publishes the shards, which must then stay unchanged, and zeroes `accumulated`.
        Leaving waits for every rank's contributions. Leaving by an exception fails the group.
        """
        return _Epoch(self._state, key, timeout)

    async def gather(self, name: str, *, out: Any = None, timeout: float | None = None) -> Any:
        """The whole array, pulled from its owners. Safe to cancel."""
        return await self._state.gather(call_site(), name, out, timeout)

    async def scatter_accumulate(self, name: str, x: Any, *, timeout: float | None = None) -> None:
        """Add the whole-length `x` to the owners' sums. Returns once `x` may be reused.

        If this is cancelled or times out, all of `x` is still added, from a copy.
        """
        await self._state.scatter_accumulate(call_site(), name, x, timeout)


class BlockingWindow(_WindowBase):
    """As `Window`, whose methods say what each of these does."""

    def epoch(self, *, key: str | None = None, timeout: float | None = None) -> _BlockingEpoch:
        return _BlockingEpoch(self._state, key, timeout)

    def gather(self, name: str, *, out: Any = None, timeout: float | None = None) -> Any:
        return complete(self._state.gather(call_site(), name, out, timeout))

    def scatter_accumulate(self, name: str, x: Any, *, timeout: float | None = None) -> None:
        complete(self._state.scatter_accumulate(call_site(), name, x, timeout))
