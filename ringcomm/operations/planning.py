"""Laying a collective's algorithm over its input and output arrays."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from ringcomm import engine
from ringcomm.algorithms.registry import Algorithm
from ringcomm.algorithms.selection import SMALL, Choice, is_two_shot
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.algorithms.supersteps import chunks, supersteps
from ringcomm.engine import (
    Communicator,
    Extents,
    Plan,
    Program,
    Schedule,
    SchedulePlan,
    Signature,
    Sizes,
    SlotsPlan,
    SuperstepProgram,
    Variant,
)
from ringcomm.reductions import Reduction
from ringcomm.support import limits

_SHARED_FROM = 512 * limits.KIB
"""Below this, staging a shared array is quicker than the barriers of reading it in place. For the
all-reduce of two ranks, whose slots stay in their caches, that holds up to four times as much."""
ONE_WAY = "broadcast", "reduce", "gather", "scatter", "scan", "exscan"
"""The collectives that some rank may end before another has begun. With a key they must not."""


class Collective(NamedTuple):
    """What both executors need to know of a collective on fixed arrays.

    The arrays are `(input, output)`, or `(array, EMPTY)` if `in_place`. The second is writable.
    """

    choice: Choice
    size: int | tuple[int, ...]
    """The length of the whole array, or else of each rank's chunk."""
    root: int = 0
    in_place: bool = False
    reduction: Reduction | None = None
    keyed: bool = False
    ranks: tuple[int, ...] | None = None
    """The ranks that take part, if not all do. `root` is then a place among them."""
    divisor: float = 0
    """For an average, what this rank's result is divided by."""

    @property
    def algorithm(self) -> Algorithm:
        return self.choice.algorithm

    @property
    def nbytes(self) -> int:
        elements = self.size if isinstance(self.size, int) else sum(self.size)
        return elements * (self.reduction.dtype.itemsize if self.reduction else 1)

    def plan(self, comm: Communicator, signature: Signature) -> Plan:
        """One that runs in a single level."""

        def build() -> Schedule:
            sizes = comm.sizes(self.nbytes, 2 if self.algorithm.collective == "all_reduce" else 1)
            make = _shared_schedule if comm.size <= _FEW else Collective._schedule
            return make(self, comm.topology.hosts, comm.rank, sizes)

        plan = SchedulePlan(comm, signature, build)
        if not self.choice.in_slots:
            return plan
        return SlotsPlan(plan, partial(self._program, comm), self.nbytes <= SMALL)

    def _places(self, chunks: int) -> dict[Buffer, Extents]:
        size, collective = self.size, self.algorithm.collective
        sizes = engine.split_evenly(size, chunks) if isinstance(size, int) else size
        source = (engine.single if collective.endswith("gather") else engine.adjacent)(0, sizes)
        target = (engine.single if collective == "reduce_scatter" else engine.adjacent)(1, sizes)
        return {Buffer.INPUT: source, Buffer.OUTPUT: source if self.in_place else target}

    def _schedule(self, hosts: tuple[int, ...], me: int, sizes: Sizes) -> Schedule:
        algorithm, root = self.algorithm, self.root
        ranks: Sequence[int] = self.ranks or range(len(hosts))
        collective, rank = algorithm.collective, ranks.index(me)
        team = Team(tuple(hosts[each] for each in ranks) if self.ranks else hosts, root)
        places = self._places(algorithm.chunks(team))
        averaged: Extents = ()
        folds = self.reduction and self.reduction.folds and (algorithm.folds or team.size == 2)
        if self.divisor and not folds and (collective != "reduce" or rank == root):
            averaged = places[Buffer.OUTPUT]
            averaged = [averaged[rank]] if collective == "reduce_scatter" else averaged
        schedule = engine.build_schedule(
            algorithm.rounds(team, rank),
            places,
            sizes,
            reduction=self.reduction,
            redundant=algorithm.redundant,
            averaged=averaged,
            divisor=self.divisor if folds or averaged else 0,
        )
        schedule.check_root(collective, root, rank, team.size)
        if self.keyed and collective in ONE_WAY:
            schedule.synchronize(rank, team.size)
        for stage in schedule.stages if self.ranks else ():
            for move in (*stage.sends, *stage.receives):
                move.peer = ranks[move.peer]
        return schedule

    def _program(self, comm: Communicator) -> Program:
        collective, reduction = self.algorithm.collective, self.reduction
        nbytes, size = self.nbytes, len(self.ranks or range(comm.size))

        def variant(two_shot: bool) -> Variant:
            two_shot &= collective == "all_reduce"
            steps = partial(supersteps, collective, size, root=self.root, two_shot=two_shot)
            return Variant(steps, self._places(chunks(collective, size, two_shot)))

        least = _SHARED_FROM * (4 if (collective, size) == ("all_reduce", 2) else 1)
        # An all-reduce that reads arrays in place takes two shots, since it also overwrites them.
        shared = variant(True) if nbytes >= least else None
        staged = variant(is_two_shot(size, nbytes, bool(reduction and reduction.half)))
        assert comm.slots
        return SuperstepProgram(comm.slots, staged, shared, reduction, self.divisor)


_FEW = 16
_shared_schedule = lru_cache(64)(Collective._schedule)
"""Short-lived subgroups tend to make the same calls, and a schedule is of no one communicator."""
