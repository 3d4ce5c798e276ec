"""Laying a collective's algorithm over its input and output arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ringcomm import engine
from ringcomm.algorithms.selection import Choice, is_two_shot
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.algorithms.supersteps import chunks, supersteps
from ringcomm.engine import (
    Communicator,
    Pieces,
    Program,
    Schedule,
    SuperstepProgram,
    Variant,
    sizes_for,
)
from ringcomm.reductions import ReduceOp, Reduction
from ringcomm.support import limits

_SHARED_FROM = 512 * limits.KIB
"""Below this, staging a shared array is quicker than the barriers of reading it in place. For the
all-reduce of two ranks, whose slots stay in their caches, that holds up to four times as much."""


class Collective(NamedTuple):
    """What both executors need to know of a collective on fixed arrays.

    The arrays are `(input, output)`, or `(array, EMPTY)` if `in_place`. The second is writable.
    """

    comm: Communicator
    choice: Choice
    size: int | Sequence[int]
    """That of the whole array, or else of each rank's chunk."""
    root: int = 0
    in_place: bool = False
    reduction: Reduction | None = None
    ranks: Sequence[int] | None = None
    """Those that take part, if not all do. `root` is then a place among them."""
    partial: bool = False
    """The result is to be reduced further, so an average is not yet divided."""

    def executors(self) -> tuple[Callable[[], Schedule], Callable[[], Program] | None]:
        """As a `Plan` takes them."""
        return self._schedule, self._program if self.choice.in_slots else None

    def _places(self, chunks: int) -> dict[Buffer, Pieces]:
        size, collective = self.size, self.choice.algorithm.collective
        sizes = engine.split_evenly(size, chunks) if isinstance(size, int) else size
        source = (engine.single if collective.endswith("gather") else engine.adjacent)(0, sizes)
        target = (engine.single if collective == "reduce_scatter" else engine.adjacent)(1, sizes)
        return {Buffer.INPUT: source, Buffer.OUTPUT: source if self.in_place else target}

    @property
    def nbytes(self) -> int:
        elements = self.size if isinstance(self.size, int) else sum(self.size)
        return elements * (self.reduction.dtype.itemsize if self.reduction else 1)

    def _averages(self) -> bool:
        """The operation itself divides the result of a scan."""
        is_scan = self.choice.algorithm.collective.endswith("scan")
        is_average = bool(self.reduction and self.reduction.op is ReduceOp.AVG)
        return is_average and not (is_scan or self.partial)

    def _schedule(self) -> Schedule:
        comm, algorithm, root = self.comm, self.choice.algorithm, self.root
        ranks, collective = self.ranks or range(comm.size), algorithm.collective
        hosts, rank = comm.topology.hosts, ranks.index(comm.rank)
        team = Team(tuple(hosts[each] for each in ranks) if self.ranks else hosts, root)
        places = self._places(algorithm.chunks(team))
        averaged: Pieces = ()
        if self._averages() and (collective != "reduce" or rank == root):
            averaged = places[Buffer.OUTPUT]
            averaged = [averaged[rank]] if collective == "reduce_scatter" else averaged
        trips = 2 if collective == "all_reduce" else 1
        schedule = engine.build_schedule(
            algorithm.rounds(team, rank),
            places,
            # Reducing out of the outbox is one copy already.
            sizes_for(comm, self.nbytes, cma=not self.reduction, trips=trips),
            reduction=self.reduction,
            redundant=algorithm.redundant,
            averaged=averaged,
        )
        schedule.check_root(collective, root, rank, team.size)
        for stage in schedule.stages if self.ranks else ():
            for move in (*stage.sends, *stage.receives):
                move.peer = ranks[move.peer]
        return schedule

    def _program(self) -> Program:
        comm, collective, reduction = self.comm, self.choice.algorithm.collective, self.reduction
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
        return SuperstepProgram(comm.slots, staged, shared, reduction, comm.size * self._averages())
