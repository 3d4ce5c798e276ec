"""Windows: sharded arrays that any rank reads and adds to, with no call by their owners.

The ranks synchronise twice in an epoch. They publish their shards before the first barrier, so
every request finds its array. They wait for their own transfers before the second, so no shard is
read after it. Then they sum how often each array was contributed to. That tells an eager owner how
many contributions to wait for, and tells deferring ranks which arrays need a reduce-scatter.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from ringcomm.engine import (
    ANY,
    Body,
    Call,
    Communicator,
    Exposure,
    Plan,
    Prepared,
    Signature,
    Site,
    Transfer,
    Waiter,
    check_timeout,
    describe_exception,
)
from ringcomm.errors import DistributedError
from ringcomm.operations import reducing, vcollectives
from ringcomm.operations.data_movement import plan_barrier
from ringcomm.operations.precision import is_direct, numbers, store
from ringcomm.operations.sharded import Sharded
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array

T = TypeVar("T")
Accumulate = Literal["deferred", "eager"]


class EpochError(DistributedError, RuntimeError):
    """A window was used outside an epoch, or entered while in one."""


class _Pull(NamedTuple):
    row: Array
    transfers: list[Transfer]


class WindowState:
    """The window behind both front ends. Each operation is told the site of the user's call."""

    def __init__(
        self, comm: Communicator, waiter: Waiter, shards: Mapping[str, Any], accumulate: Accumulate
    ) -> None:
        if accumulate not in ("deferred", "eager"):
            raise ValueError(f"accumulate must be 'deferred' or 'eager', not {accumulate!r}")
        if accumulate == "eager" and comm.deterministic:
            raise ValueError("eager sums depend on timing: a deterministic group needs 'deferred'")
        if not isinstance(shards, Mapping) or not all(isinstance(name, str) for name in shards):
            raise TypeError("shards must map names, which are strings, to 1-D arrays")
        self.comm, self.waiter = comm, waiter
        self.shards, self.accumulate = shards, accumulate
        self.arrays = {
            name: Sharded(name, i, shards[name]) for i, name in enumerate(sorted(shards))
        }
        self.accumulated = MappingProxyType(
            {name: self.arrays[name].present(self.arrays[name].total) for name in shards}
        )
        self._exposure: Exposure | None = None
        self._open = False
        self._prefetched: dict[str, _Pull] = {}

    def create(self, key: str | None, timeout: float | None) -> Prepared[Self]:
        each = self.arrays.values()
        contents = ", ".join(f"{a.name!r}: {arrays.dtype_name(a.dtype)}" for a in each)
        operation, lengths = f"window[{contents}; {self.accumulate}]", [len(a.total) for a in each]
        sharing = vcollectives.share(self.comm, operation, lengths, None, key, timeout)

        async def work(call: Call) -> Self:
            counts = await call.perform(sharing)
            for array in each:
                array.cut([theirs[array.index] for theirs in counts])
            self._number = self.comm.name_after(call)
            return self

        return sharing[0], work, None, key, timeout

    async def _run(self, site: Site, prepared: Prepared[T]) -> T:
        return await self.comm.run(prepared, self.waiter, site)

    async def _run_alone(self, site: Site, text: str, work: Body[T], timeout: float | None) -> T:
        """Run `work` as a call of this rank alone, outside the order of the collectives."""
        plan = Plan(self.comm, Signature(text), partner=ANY)
        return await self._run(site, (plan, work, None, None, timeout))

    # Epochs

    async def enter(self, site: Site, key: str | None, timeout: float | None) -> None:
        if self._exposure:
            raise EpochError("the window is in an epoch already")
        each = self.arrays.values()
        rows = [a.row("the shard", self.shards[a.name], len(a.total)) for a in each]
        exposed = [array.publish(row) for array, row in zip(each, rows, strict=True)]
        self._exposure = Exposure(self.comm, self._number, exposed)
        try:
            await self._run(site, self._barrier("start", key, timeout))
        except BaseException:
            self._end()
            raise
        self._open = True

    async def leave(
        self, site: Site, error: BaseException | None, key: str | None, timeout: float | None
    ) -> None:
        """On an `error` the others cannot be given a whole sum, so it fails the group."""
        self._open = False
        try:
            if error is None:
                await self._complete(site, key, timeout)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            if error is not None:
                self.comm.abort(f"left an epoch on {describe_exception(error)}")
            self._end()

    async def _complete(self, site: Site, key: str | None, timeout: float | None) -> None:
        comm, each, private = self.comm, self.arrays.values(), f"window {self._number}"
        exposure, barrier = self._exposure, self._barrier("end", key, timeout)
        assert exposure
        text = barrier[0].signature.text
        await self._run_alone(site, text, exposure.wait, timeout)
        await self._run(site, barrier)
        mine = np.array([array.contributions for array in each], np.int64)
        summing = reducing.all_reduce(comm, mine.copy(), key=private, timeout=timeout)
        totals = await self._run(site, summing)
        if self.accumulate == "eager":
            expected = sum(totals[a.index] - mine[a.index] for a in each if len(a.total))
            await self._run_alone(site, text, lambda call: exposure.drain(call, expected), timeout)
            return
        for array in (array for array in each if totals[array.index]):
            x, out = array.deferred().view(array.dtype), array.total.view(array.dtype)
            options: dict[str, Any] = {"out": out, "key": private, "timeout": timeout}
            await self._run(site, reducing.reduce_scatter(comm, x, counts=array.counts, **options))

    def _barrier(self, edge: str, key: str | None, timeout: float | None) -> Prepared[None]:
        signature = Signature.of(f"{edge} of epoch", window=f"{self._number:x}")
        return (
            self.comm.plans[plan_barrier, None, key is not None, signature],
            (EMPTY,),
            None,
            key,
            timeout,
        )

    def _end(self) -> None:
        assert self._exposure
        self._exposure.close()
        self._prefetched.clear()
        self._exposure = None

    # Within an epoch

    def find(self, name: str) -> Sharded:
        if name not in self.arrays:
            raise ValueError(f"the window has no {name!r}, only {list(self.arrays)[:20]}")
        return self.arrays[name]

    def _usable(self, operation: str, name: str) -> tuple[Exposure, Sharded]:
        if fault := self.comm.fault:
            raise fault.error()
        if not (self._open and self._exposure):
            raise EpochError(f"{operation}({name!r}) must be called inside `with window.epoch()`")
        return self._exposure, self.find(name)

    async def prefetch(self, name: str) -> None:
        exposure, array = self._usable("prefetch", name)
        if name not in self._prefetched:
            self._prefetched[name] = self._pull(exposure, array, None)

    async def gather(self, site: Site, name: str, out: Any, timeout: float | None) -> Any:
        exposure, array = self._usable("gather", name)
        target = None if out is None else array.check("out", out, array.length, writable=True)

        async def work(call: Call) -> Any:
            pull = self._prefetched.pop(name, None)
            direct = target is not None and is_direct(target) and not pull
            pull = pull or self._pull(exposure, array, target if direct else None)
            if direct:
                call.undo += [transfer.detach for transfer in pull.transfers]
            await exposure.wait(call, pull.transfers)
            if target is not None and not direct:
                await store(call, target, pull.row)
            return array.present(pull.row) if target is None else out

        return await self._run_alone(site, f"window.gather({name!r})", work, timeout)

    def _pull(self, exposure: Exposure, array: Sharded, target: Array | None) -> _Pull:
        dtype = array.reduction.dtype
        row = np.empty(array.length, dtype) if target is None else numbers(target, dtype)
        transfers = self._request(exposure, array, row, accumulate=False)
        row[array.slices[self.comm.rank]] = array.shard
        return _Pull(row, transfers)

    async def scatter_accumulate(
        self, site: Site, name: str, x: Any, timeout: float | None
    ) -> None:
        exposure, array = self._usable("scatter_accumulate", name)
        row = array.row("x", x, array.length)

        async def work(call: Call) -> None:
            transfers = self._request(exposure, array, row, accumulate=True)
            call.undo += [transfer.detach for transfer in transfers]
            array.count_contribution()
            array.add_own(exposure, row[array.slices[self.comm.rank]])
            await exposure.wait(call, transfers)

        if self.accumulate == "eager":
            return await self._run_alone(
                site, f"window.scatter_accumulate({name!r})", work, timeout
            )
        if timeout is not None:
            check_timeout(timeout)
        return array.defer(row)

    def _request(
        self, exposure: Exposure, array: Sharded, row: Array, *, accumulate: bool
    ) -> list[Transfer]:
        """Start with the next rank's slice, so that ranks in step do not all ask the same owner."""
        comm, transfers = self.comm, []
        for distance in range(1, comm.size):
            owner = (comm.rank + distance) % comm.size
            if array.counts[owner]:
                piece = row[array.slices[owner]]
                piece = piece if accumulate else arrays.raw(piece)
                transfers.append(exposure.start(owner, array.index, piece, accumulate=accumulate))
        return transfers
