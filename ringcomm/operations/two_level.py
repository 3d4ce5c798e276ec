"""Collectives of a group that has several ranks on some of its several hosts.

Each has up to three phases: one in the slots of each host, one by messages between the hosts, and
one more in the slots. Every phase is a plain collective of the ranks that take part in it.

One rank of each host, its *leader*, does the phase between the hosts, and a root leads its own. But
if the array is long and the hosts have equally many ranks, those share that work: the k-th ranks of
all hosts exchange the k-th part. Either way, the data crosses a host's link only once.

Long arrays go a segment at a time, so that the slots work while the link does.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ringcomm.algorithms.selection import SLOTS, SMALL, Choice, Medium, choose
from ringcomm.engine import Call, Communicator, Completion, Plan, Signature, split_evenly
from ringcomm.operations.planning import Collective
from ringcomm.support import limits
from ringcomm.support.arrays import EMPTY, Array

_SHARED_ABOVE = 128 * limits.KIB
_LONGEST_SEGMENT = 8 * limits.MIB
_IN_FLIGHT = 3

Phase = tuple[Plan, tuple[Array, Array]] | None
"""A plan with its arrays, as `Collective` has them, or `None` where this rank has nothing to do."""


def plan(comm: Communicator, signature: Signature, whole: Collective) -> Plan:
    """One that runs in two levels, if that is the collective's choice."""
    return (
        TwoLevels(comm, signature, whole)
        if whole.choice.two_levels
        else whole.plan(comm, signature)
    )


class TwoLevels(Plan):
    """Each collective is a method that yields the three phases of one segment."""

    def __init__(self, comm: Communicator, signature: Signature, whole: Collective) -> None:
        super().__init__(comm, signature)
        name, self.in_slots, self.is_small = whole.algorithm.collective, True, whole.nbytes <= SMALL
        self._whole, self._rank = whole, comm.rank
        self._hosts = hosts = comm.topology.ranks_by_host()
        self._local = local = comm.topology.local_ranks(comm.rank)
        can_share = name in ("all_reduce", "all_gather", "reduce_scatter")
        alike = all(len(ranks) == len(local) for ranks in hosts)
        self._shares = can_share and alike and whole.nbytes > _SHARED_ABOVE
        # Chunks are staged in the order of these parts, each of which one rank exchanges.
        if self._shares:
            self._parts = [list(ranks) for ranks in zip(*hosts, strict=True)]
            self._across, self._leader = self._parts[local.index(comm.rank)], comm.rank
        else:
            self._parts = hosts
            self._across = [whole.root if whole.root in ranks else ranks[0] for ranks in hosts]
            self._leader = next(rank for rank in self._across if rank in local)
        self._order = [rank for part in self._parts for rank in part]
        self._sizes = [whole.size] if isinstance(whole.size, int) else whole.size
        self._starts = list(accumulate(self._sizes, initial=0))
        nbytes = min(comm.sizes(whole.nbytes).segment * comm.size, _LONGEST_SEGMENT)
        itemsize = whole.reduction.dtype.itemsize if whole.reduction else 1
        self._segment = max(1, nbytes // itemsize // len(self._sizes))
        # 16-bit floats could overflow in a host's sum, so an average divides that in part.
        self._folds = bool(whole.reduction and whole.reduction.folds)
        self._scale = max(map(len, hosts)) if self._folds and whole.divisor else 0
        self._in_host = self._between_hosts = whole.reduction
        if whole.reduction:
            self._in_host, self._between_hosts = whole.reduction.by_host(max(map(len, hosts)))
        if len(local) == 1 and self._in_host != whole.reduction:
            self._scale = 1  # so that a lone rank too turns its array into a partial sum
        self._plans: dict[tuple[Any, ...], Plan] = {}

    async def run(self, call: Call, work: Sequence[Array]) -> None:
        running: deque[tuple[int, Completion | None, Iterator[Phase]]] = deque()
        phases_of = getattr(self, f"_{self._whole.algorithm.collective}")
        for start in range(0, max(1, *self._sizes), self._segment):
            phases = phases_of(work[0], work[-1], slice(start, start + self._segment))
            number = call.reserve_phases(3)
            if first := _launch(call, number, next(phases)):
                await call.until(first)
            running.append((number, _launch(call, number + 1, next(phases)), phases))
            if len(running) == _IN_FLIGHT:
                await _finish(call, *running.popleft())
                await call.pause()
        while running:
            await _finish(call, *running.popleft())

    # The collectives. `x` and `y` are the whole input and output, and `cut` is the segment.

    def _barrier(self, x: Array, y: Array, cut: slice) -> Iterator[Phase]:
        yield self._within("barrier", x, x, 0)
        yield self._between("barrier", x, x, 0)
        yield self._within("barrier", x, x, 0)

    def _broadcast(self, x: Array, y: Array, cut: slice) -> Iterator[Phase]:
        x = x[cut]
        yield None
        yield self._between("broadcast", x, x, len(x))
        yield self._spread(x)

    def _reduce(self, x: Array, y: Array, cut: slice) -> Iterator[Phase]:
        x, y = self._cut_both(x, y, cut)
        if self._rank != self._whole.root:
            y = self._leaders_room(len(x), x)
        yield self._within("reduce", x, y, len(x))
        yield self._between("reduce", y, y, len(x))
        yield None

    def _all_reduce(self, x: Array, y: Array, cut: slice) -> Iterator[Phase]:
        x, y = self._cut_both(x, y, cut)
        if not self._shares:
            yield self._within("reduce", x, y, len(x))
            yield self._between("all_reduce", y, y, len(x))
            yield self._spread(y)
            return
        sizes = tuple(split_evenly(len(x), len(self._local)))
        part = np.empty(sizes[self._local.index(self._rank)], x.dtype)
        yield self._within("reduce_scatter", x, part, sizes)
        yield self._between("all_reduce", part, part, len(part))
        sizes = tuple(size * x.itemsize for size in sizes)
        yield self._within("all_gather", part.view(np.uint8), y.view(np.uint8), sizes)

    def _all_gather(self, x: Array, y: Array, cut: slice) -> Iterator[Phase]:
        size, ranks = len(mine := x[cut]), len(self._order)
        staged, by_part = np.empty(size * ranks, x.dtype), self._by_part([size] * ranks)
        if self._shares:
            part = np.empty(by_part[0], x.dtype)
            yield None
            yield self._between("all_gather", mine, part, (size,) * len(self._hosts))
            yield self._within("all_gather", part, staged, by_part)
        else:
            part = self._leaders_room(size * len(self._local), x)
            yield self._within("gather", mine, part, (size,) * len(self._local))
            yield self._between("all_gather", part, staged, by_part)
            yield self._spread(staged)
        y.reshape(ranks, len(x))[self._order, cut] = staged.reshape(ranks, size)

    def _reduce_scatter(self, x: Array, y: Array, cut: slice) -> Iterator[Phase]:
        starts = self._starts
        chunks = [x[starts[rank] : starts[rank + 1]][cut] for rank in range(len(self._order))]
        staged, sizes = np.concatenate([chunks[n] for n in self._order]), [*map(len, chunks)]
        ranks = self._across if self._shares else self._local
        part = np.empty(sum(sizes[rank] for rank in ranks), x.dtype)
        if self._shares:
            yield self._within("reduce_scatter", staged, part, self._by_part(sizes))
            yield self._between("reduce_scatter", part, y[cut], tuple(sizes[n] for n in ranks))
            yield None
        else:
            yield self._within("reduce", staged, staged, len(staged))
            yield self._between("reduce_scatter", staged, part, self._by_part(sizes))
            yield self._spread(part)
            start = sum(sizes[rank] for rank in ranks if rank < self._rank)
            y[cut] = part[start : start + sizes[self._rank]]

    # Their phases

    def _cut_both(self, x: Array, y: Array, cut: slice) -> tuple[Array, Array]:
        return (part := x[cut]), part if self._whole.in_place else y[cut]

    def _leaders_room(self, size: int, like: Array) -> Array:
        return np.empty(size, like.dtype) if self._rank == self._leader else EMPTY

    def _by_part(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sum(sizes[rank] for rank in part) for part in self._parts)

    def _spread(self, array: Array) -> Phase:
        data = array.view(np.uint8)
        return self._within("broadcast", data, data, len(data))

    def _within(self, name: str, x: Array, y: Array, size: int | tuple[int, ...]) -> Phase:
        if x is y and len(self._local) == 1 and not (self._scale and name == "reduce"):
            return None
        return self._plan(name, True, size, x is y), (x, EMPTY if x is y else y)

    def _between(self, name: str, x: Array, y: Array, size: int | tuple[int, ...]) -> Phase:
        if self._rank != self._leader:
            return None
        return self._plan(name, False, size, x is y), (x, EMPTY if x is y else y)

    def _plan(self, name: str, local: bool, size: int | tuple[int, ...], in_place: bool) -> Plan:
        if plan := self._plans.get(key := (name, local, size, in_place)):
            return plan
        whole, comm = self._whole, self.comm
        ranks, root = (self._local, self._leader) if local else (self._across, whole.root)
        reduces, scale = "reduce" in name, self._scale
        reduction = self._in_host if local else self._between_hosts
        part = whole._replace(
            size=size,
            root=ranks.index(root) if root in ranks else 0,
            in_place=in_place,
            reduction=reduction if reduces else None,
            ranks=tuple(ranks),
            divisor=reduces * (scale if local else whole.divisor / (scale or 1)),
        )
        topology = comm.topology._replace(
            hosts=tuple(comm.topology.hosts[rank] for rank in ranks),
            medium=Medium.MEMORY if local else Medium.NETWORK,
        )
        algorithm = choose(name, topology, part.nbytes, folds=reduces and self._folds)
        part = part._replace(choice=Choice(SLOTS, local, algorithm))
        return self._plans.setdefault(key, part.plan(comm, self.signature))


def _launch(call: Call, number: int, phase: Phase) -> Completion | None:
    """A phase has the same `number` on all ranks, whichever others they take part in."""
    return phase[0].launch(call, phase[1], number) if phase else None


async def _finish(
    call: Call, number: int, between: Completion | None, phases: Iterator[Phase]
) -> None:
    if between:
        await call.until(between)
    for phase in phases:
        if last := _launch(call, number + 2, phase):
            await call.until(last)
