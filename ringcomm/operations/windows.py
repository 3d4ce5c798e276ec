"""Windows: sharded arrays that any rank reads and adds to, with no call by their owners.

Ranks meet twice an epoch. They publish their shards before the first meeting, so every request
finds its array, and see their own transfers out before the second, so no shard is read after it.
Then they sum how often each array was contributed to. That tells an eager owner how many pushes to
wait for, and deferring ranks which arrays need a reduce-scatter.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ringcomm.engine.call import Call, Spec, check_timeout
from ringcomm.engine.faults import Fault, describe_exception
from ringcomm.engine.onesided import Traffic
from ringcomm.engine.transfer import Transfer
from ringcomm.errors import DistributedError
from ringcomm.operations import moving, reducing, uneven
from ringcomm.operations.numeric import is_direct, numbers, store
from ringcomm.operations.sharded import Sharded
from ringcomm.support import arrays
from ringcomm.support.arrays import Array

Accumulate = Literal["deferred", "eager"]


class EpochError(DistributedError, RuntimeError):
    """A window was used outside an epoch, or entered while in one."""


class _Pull(NamedTuple):
    row: Array
    transfers: list[Transfer]


class WindowState:
    """Both front ends' window. Each operation takes the call that it is to be reported as."""

    _traffic: Traffic

    def __init__(self, call: Call, shards: Mapping[str, Any], accumulate: Accumulate) -> None:
        if accumulate not in ("deferred", "eager"):
            raise ValueError(f"accumulate must be 'deferred' or 'eager', not {accumulate!r}")
        if accumulate == "eager" and call.context.deterministic:
            raise ValueError("eager sums depend on timing: a deterministic group needs 'deferred'")
        if not isinstance(shards, Mapping) or not all(isinstance(name, str) for name in shards):
            raise TypeError("shards must map names, which are strings, to 1-D arrays")
        self.context, self.waiter = call.context, call.waiter
        self.shards, self.accumulate = shards, accumulate
        self.arrays = {
            name: Sharded(name, i, shards[name]) for i, name in enumerate(sorted(shards))
        }
        self.accumulated = MappingProxyType(
            {name: self.arrays[name].present(self.arrays[name].total) for name in shards}
        )
        self._epoch: contextlib.ExitStack | None = None
        self._open = False
        self._prefetched: dict[str, _Pull] = {}
        self._own: set[Transfer] = set()

    async def create(self, call: Call, key: str | None, timeout: float | None) -> Self:
        each = self.arrays.values()
        contents = ", ".join(f"{a.name!r}: {arrays.dtype_name(a.dtype)}" for a in each)
        operation = f"window[{contents}; {self.accumulate}]"
        counts = await uneven.share(
            call, operation, [len(a.total) for a in each], None, key, timeout
        )
        for array in each:
            array.cut([theirs[array.index] for theirs in counts])
        self._number = call.id
        return self

    # Epochs

    async def enter(self, call: Call, key: str | None, timeout: float | None) -> None:
        if self._epoch:
            raise EpochError("the window is in an epoch already")
        each, engine = self.arrays.values(), call.engine
        rows = [a.row("the shard", self.shards[a.name], len(a.total)) for a in each]
        exposed = [array.publish(row) for array, row in zip(each, rows, strict=True)]
        self._epoch = contextlib.ExitStack()
        self._epoch.enter_context(engine.progress.pinned())
        with engine.lock:
            self._traffic = Traffic(self.context, self._number, exposed)
        try:
            await moving.agree(call, self._spec("start"), None, key, timeout)
        except BaseException:
            self._end()
            raise
        self._open = True

    async def leave(
        self, call: Call, error: BaseException | None, key: str | None, timeout: float | None
    ) -> None:
        """On an `error` the others cannot be given a whole sum, so it fails the group."""
        self._open = False
        try:
            if error is None:
                await self._complete(call, key, timeout)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            if error is not None:
                self._abort(error)
            self._end()

    async def _complete(self, call: Call, key: str | None, timeout: float | None) -> None:
        def another() -> Call:
            return Call(self.context, self.waiter, call.site)

        traffic, each, private = self._traffic, self.arrays.values(), f"window {self._number}"
        with call.point_to_point(self._spec("end"), -1, timeout):
            await self._wait(call, self._own)
        await moving.agree(another(), self._spec("end"), None, key, timeout)
        mine = np.array([array.contributions for array in each], np.int64)
        totals = await reducing.all_reduce(another(), mine.copy(), key=private, timeout=timeout)
        if self.accumulate == "eager":
            expected = sum(totals[a.index] - mine[a.index] for a in each if len(a.total))
            with another().point_to_point(self._spec("end"), -1, timeout) as last:
                await self._until(
                    last, lambda: traffic.pushes_received >= expected and not traffic.running
                )
            return
        for array in (array for array in each if totals[array.index]):
            x, out = array.deferred().view(array.dtype), array.total.view(array.dtype)
            await reducing.reduce_scatter(
                another(), x, counts=array.counts, out=out, key=private, timeout=timeout
            )

    def _spec(self, edge: str) -> Spec:
        return Spec.of(f"{edge} of epoch", window=f"{self._number:x}")

    def _abort(self, error: BaseException) -> None:
        context = self.context
        text = f"{context.name(context.rank)} left an epoch on {describe_exception(error)}"
        with context.engine.lock:
            context.fail(Fault("aborted", (context.rank,), text))

    def _end(self) -> None:
        assert self._epoch
        with self.context.engine.lock:
            self._traffic.close()
        self._prefetched.clear()
        self._own.clear()
        self._epoch.close()
        self._epoch = None

    # Within an epoch

    def find(self, name: str) -> Sharded:
        if name not in self.arrays:
            raise ValueError(f"the window has no {name!r}, only {list(self.arrays)[:20]}")
        return self.arrays[name]

    def _usable(self, operation: str, name: str) -> Sharded:
        if fault := self.context.fault:
            raise fault.error()
        if not self._open:
            raise EpochError(f"{operation}({name!r}) must be called inside `with window.epoch()`")
        return self.find(name)

    def prefetch(self, name: str) -> None:
        array = self._usable("prefetch", name)
        if name not in self._prefetched:
            self._prefetched[name] = self._pull(array, None)

    async def gather(self, call: Call, name: str, out: Any, timeout: float | None) -> Any:
        array = self._usable("gather", name)
        target = None if out is None else array.check("out", out, array.length, writable=True)
        with call.point_to_point(Spec(f"window.gather({name!r})"), -1, timeout):
            direct = target is not None and is_direct(target) and name not in self._prefetched
            pull = self._prefetched.pop(name, None) or self._pull(array, target if direct else None)
            await self._wait(call, pull.transfers, np.empty_like if direct else None)
        if target is None:
            return array.present(pull.row)
        if not direct:
            store(target, pull.row)
        return out

    def _pull(self, array: Sharded, target: Array | None) -> _Pull:
        dtype = array.reduction.dtype
        row = np.empty(array.length, dtype) if target is None else numbers(target, dtype)
        transfers = self._request(array, row, push=False)
        row[array.slices[self.context.rank]] = array.shard
        return _Pull(row, transfers)

    async def scatter_accumulate(
        self, call: Call, name: str, x: Any, timeout: float | None
    ) -> None:
        array = self._usable("scatter_accumulate", name)
        row = array.row("x", x, array.length)
        if self.accumulate == "deferred":
            if timeout is not None:
                check_timeout(timeout)
            array.defer(row)
            return
        with call.point_to_point(Spec(f"window.scatter_accumulate({name!r})"), -1, timeout):
            transfers = self._request(array, row, push=True)
            array.add_own(call.engine, row[array.slices[self.context.rank]])
            await self._wait(call, transfers, np.copy)

    def _request(self, array: Sharded, row: Array, *, push: bool) -> list[Transfer]:
        """Start with the next rank's slice, so that ranks in step do not all ask the same owner."""
        context, transfers = self.context, []
        with context.engine.lock:
            for distance in range(1, context.size):
                owner = (context.rank + distance) % context.size
                if array.counts[owner]:
                    piece = row[array.slices[owner]]
                    piece = piece if push else arrays.raw(piece)
                    transfers.append(self._traffic.request(owner, array.index, piece, push=push))
            array.contributions += push
            self._own = {each for each in (*self._own, *transfers) if not each.done}
        return transfers

    async def _wait(
        self,
        call: Call,
        transfers: Iterable[Transfer],
        replace: Callable[[Array], Array] | None = None,
    ) -> None:
        """If interrupted, the transfers go on in what `replace` makes of the user's memory."""
        running, transfers = self._traffic.running, list(transfers)
        try:
            for transfer in transfers:
                if (owner := running.get(transfer)) is not None:
                    call.partner = owner  # whom a timeout blames
                    await self._until(call, partial(getattr, transfer, "done"))
                if transfer.fault:
                    raise transfer.fault.error()
        except BaseException:
            with call.engine.lock:
                for transfer in transfers:
                    if replace and not transfer.done:
                        transfer.rebind([replace(transfer.arrays[0])])
            raise

    async def _until(self, call: Call, reached: Callable[[], bool]) -> None:
        with call.engine.lock:
            goal = self._traffic.watch(call, reached)
        await call.wait(goal)
