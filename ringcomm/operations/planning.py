"""Laying a collective's algorithm over its input and output arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ringcomm import engine
from ringcomm.algorithms.selection import Choice, is_two_shot
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.algorithms.supersteps import chunks, supersteps
from ringcomm.engine import Communicator, Pieces, Program, Schedule, Variant
from ringcomm.reductions import ReduceOp, Reduction
from ringcomm.support import limits

_SHARED_FROM = 32 * limits.KIB
"""Below this, staging a shared array is quicker than the barriers of reading it in place."""


class Collective(NamedTuple):
    """What both executors need to know of a collective on fixed arrays.

    The arrays are `(input, output)`, or just the one if `in_place`.
    """

    comm: Communicator
    choice: Choice
    size: int | Sequence[int]
    """That of the whole array, or else of each rank's chunk."""
    root: int = 0
    in_place: bool = False
    reduction: Reduction | None = None

    def executors(self) -> tuple[Callable[[], Schedule], Callable[[], Program] | None]:
        """As a `Plan` takes them."""
        return self._schedule, self._program if self.choice.in_slots else None

    def _places(self, chunks: int) -> dict[Buffer, Pieces]:
        size, collective = self.size, self.choice.algorithm.collective
        sizes = engine.split_evenly(size, chunks) if isinstance(size, int) else size
        source = (engine.single if collective.endswith("gather") else engine.adjacent)(0, sizes)
        target = (engine.single if collective == "reduce_scatter" else engine.adjacent)(1, sizes)
        return {Buffer.INPUT: source, Buffer.OUTPUT: source if self.in_place else target}

    def _nbytes(self) -> int:
        elements = self.size if isinstance(self.size, int) else sum(self.size)
        return elements * (self.reduction.dtype.itemsize if self.reduction else 1)

    def _averages(self) -> bool:
        """The operation itself divides the result of a scan."""
        is_scan = self.choice.algorithm.collective.endswith("scan")
        return bool(self.reduction and self.reduction.op is ReduceOp.AVG and not is_scan)

    def _schedule(self) -> Schedule:
        comm, algorithm, root = self.comm, self.choice.algorithm, self.root
        team, collective = Team(comm.topology.hosts, root), algorithm.collective
        places = self._places(algorithm.chunks(team))
        averaged: Pieces = ()
        if self._averages() and (collective != "reduce" or comm.rank == root):
            averaged = places[Buffer.OUTPUT]
            averaged = [averaged[comm.rank]] if collective == "reduce_scatter" else averaged
        schedule = engine.build_schedule(
            algorithm.rounds(team, comm.rank),
            places,
            # Reducing out of the outbox is one copy already.
            comm.sizes(self._nbytes(), cma=not self.reduction),
            reduction=self.reduction,
            redundant=algorithm.redundant,
            averaged=averaged,
        )
        schedule.check_root(collective, root, comm.rank, comm.size)
        return schedule

    def _program(self) -> Program:
        comm, collective, reduction = self.comm, self.choice.algorithm.collective, self.reduction
        nbytes = self._nbytes()

        def variant(two_shot: bool) -> Variant:
            two_shot &= collective == "all_reduce"
            steps = partial(supersteps, collective, comm.size, root=self.root, two_shot=two_shot)
            return Variant(steps, self._places(chunks(collective, comm.size, two_shot)))

        # An all-reduce that reads arrays in place takes two shots, since it also overwrites them.
        shared = variant(True) if nbytes >= _SHARED_FROM else None
        staged = variant(is_two_shot(comm.size, nbytes, bool(reduction and reduction.half)))
        return comm.compile(staged, shared, reduction, comm.size * self._averages())
