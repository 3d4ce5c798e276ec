"""Windows: sharded arrays that any rank reads and adds to, with no call by their owners.

The ranks synchronise twice in an epoch. They publish their shards before the first barrier, so
every request finds its array. They wait for their own transfers before the second, so no shard is
read after it. Then they sum how often each array was contributed to. That tells an eager owner how
many contributions to wait for, and tells deferring ranks which arrays need a reduce-scatter.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from ringcomm.algorithms.selection import Medium
from ringcomm.engine import (
    ANY,
    Body,
    Call,
    Communicator,
    Copy,
    Exposure,
    Plan,
    Prepared,
    Signature,
    Transfer,
    describe_exception,
)
from ringcomm.errors import DistributedError
from ringcomm.operations import reducing
from ringcomm.operations.barriers import plan_barrier
from ringcomm.operations.object_collectives import share
from ringcomm.operations.precision import is_direct, numbers, store
from ringcomm.operations.sharded import Sharded
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array

Accumulate = Literal["deferred", "eager"]


class EpochError(DistributedError, RuntimeError):
    """A window was used outside an epoch, or entered while in one."""


class _Pull(NamedTuple):
    row: Array
    transfers: list[Transfer]
    own: Copy


class WindowState:
    """The window behind both front ends. Its methods that take a communicator are operations."""

    def __init__(self, comm: Communicator, shards: Mapping[str, Any], accumulate: Accumulate):
        if accumulate not in ("deferred", "eager"):
            raise ValueError(f"accumulate must be 'deferred' or 'eager', not {accumulate!r}")
        if accumulate == "eager" and comm.deterministic:
            raise ValueError("eager sums depend on timing: a deterministic group needs 'deferred'")
        if not isinstance(shards, Mapping) or not all(isinstance(name, str) for name in shards):
            raise TypeError("shards must map names, which are strings, to 1-D arrays")
        self.comm, self.shards, self.accumulate = comm, shards, accumulate
        self.arrays = {
            name: Sharded(name, i, shards[name], accumulate == "eager")
            for i, name in enumerate(sorted(shards))
        }
        self.accumulated = MappingProxyType(
            {name: self.arrays[name].accumulated for name in shards}
        )
        self._exposure: Exposure | None = None
        self._open = False
        self._prefetched: dict[str, _Pull] = {}

    def create(self, keyed: bool) -> Prepared["WindowState"]:
        comm, each = self.comm, self.arrays.values()
        contents = ", ".join(f"{a.name!r}: {arrays.dtype_name(a.dtype)}" for a in each)

        def cut(shared: list[Any]) -> WindowState:
            for array in each:
                array.cut([counts[array.index] for _, counts in shared])
            self._number = shared[0][0]
            return self

        mine = comm.unique_id(), [len(a.total) for a in each]
        plan, work, value, finish = share(comm, keyed, "window", mine, then=cut)
        signature = Signature.of("window", f"[{contents}; {self.accumulate}]")
        return plan.signed(signature), work, value, finish

    # Epochs

    def enter(self, comm: Communicator, keyed: bool) -> Prepared[None]:
        if self._exposure and not comm.fault:
            raise EpochError("the window is in an epoch already")
        each, barrier = self.arrays.values(), self._barrier("start", keyed)
        rows = [a.row("the shard", self.shards[a.name], len(a.total)) for a in each]

        async def work(call: Call) -> None:
            exposed = [array.publish(row) for array, row in zip(each, rows, strict=True)]
            self._exposure = Exposure(comm, self._number, exposed)
            await barrier.run(call, (EMPTY,))
            self._open = True

        return barrier.composed, work, None, None

    def leave(self, comm: Communicator, keyed: bool) -> Prepared[None]:
        self._open, barrier = False, self._barrier("end", keyed)

        async def work(call: Call) -> None:
            assert self._exposure
            await self._exposure.wait(call)
            await barrier.run(call, (EMPTY,))
            await self._add_up(call, self._exposure, keyed)
            self._exposure.close()
            self._prefetched.clear()
            self._exposure = None

        return barrier.composed, work, None, None

    def give_up(self, error: BaseException) -> None:
        """Leave an epoch on `error`. The others cannot be given a whole sum, so the group fails."""
        self.comm.abort(f"left an epoch on {describe_exception(error)}")
        self._prefetched.clear()

    async def _add_up(self, call: Call, exposure: Exposure, keyed: bool) -> None:
        comm, each = self.comm, self.arrays.values()
        mine = np.array([array.contributions for array in each], np.int64)
        # A rank that is alone on its host may round its own sum of 16-bit floats.
        may_round = comm.topology.medium is Medium.NETWORK and not comm.deterministic
        needs = np.array([array.needs_float32(may_round) for array in each], np.int64)
        counted = reducing.all_reduce(comm, keyed, np.stack([mine, needs]))
        totals, needed = await call.perform(counted)
        if self.accumulate == "eager":
            expected = sum(totals[a.index] - mine[a.index] for a in each if len(a.total))
            await exposure.drain(call, expected)
            for array in each:
                await array.round(call)
            return
        for array in (array for array in each if totals[array.index]):
            wide = bool(needed[array.index])
            x, out = (
                await array.deferred(call, wide),
                None if wide else array.total.view(array.dtype),
            )
            summing = reducing.reduce_scatter(comm, keyed, x, "sum", array.counts, out)
            total = await call.perform(summing)
            if wide:
                await array.round(call, total)

    def _barrier(self, edge: str, keyed: bool) -> Plan:
        plan: Plan = self.comm.plans[plan_barrier, None, keyed]
        signed = plan.signed(Signature.of(f"{edge} of epoch", window=f"{self._number:x}"))
        signed.is_small = False  # what follows it may not be
        return signed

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

    def _alone(self, operation: str, name: str, work: Body[Any]) -> Call:
        """A call of this rank alone, outside the order of the collectives."""
        signature = Signature(f"window.{operation}({name!r})")
        return Call(self.comm, signature, self.comm.counters[signature.operation], work, ANY)

    def prefetch(self, comm: Communicator, name: str) -> Call:
        exposure, array = self._usable("prefetch", name)

        async def work(call: Call) -> None:
            if name not in self._prefetched:
                self._prefetched[name] = self._pull(exposure, array, None)

        return self._alone("prefetch", name, work)

    def gather(self, comm: Communicator, name: str, out: Any) -> Call:
        exposure, array = self._usable("gather", name)
        target = None if out is None else array.check("out", out, array.length, writable=True)

        async def work(call: Call) -> Any:
            pull = self._prefetched.pop(name, None)
            direct = target is not None and is_direct(target) and not pull
            pull = pull or self._pull(exposure, array, target if direct else None)
            if direct:
                call.undo += [*(transfer.detach for transfer in pull.transfers), pull.own.end]
            await call.until(pull.own)
            await exposure.wait(call, pull.transfers)
            if target is not None and not direct:
                await store(call, target, pull.row)
            return array.present(pull.row) if target is None else out

        return self._alone("gather", name, work)

    def _pull(self, exposure: Exposure, array: Sharded, target: Array | None) -> _Pull:
        dtype = array.reduction.dtype
        row = np.empty(array.length, dtype) if target is None else numbers(target, dtype)
        transfers = self._request(exposure, array, row, accumulate=False)
        own = self.comm.start_copy(row[array.slices[self.comm.rank]], array.shard)
        return _Pull(row, transfers, own)

    def scatter_accumulate(self, comm: Communicator, name: str, x: Any) -> Call:
        exposure, array = self._usable("scatter_accumulate", name)
        row = array.row("x", x, array.length)
        if labels := arrays.labels(x):
            raise TypeError(f"x is added by position, which would lose its {labels}")

        async def work(call: Call) -> None:
            if self.accumulate == "deferred":
                return await array.defer(call, row)
            transfers = self._request(exposure, array, row, accumulate=True)
            call.undo += [transfer.detach for transfer in transfers]
            array.contributions += 1
            await array.add_own(call, exposure, row[array.slices[comm.rank]])
            return await exposure.wait(call, transfers)

        return self._alone("scatter_accumulate", name, work)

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
