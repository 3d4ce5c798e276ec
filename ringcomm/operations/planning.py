"""Laying a collective's algorithm over its input and output arrays."""

from collections.abc import Sequence

from ringcomm import engine
from ringcomm.algorithms.registry import Algorithm
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.engine import Communicator, Pieces, Schedule
from ringcomm.reductions import ReduceOp, Reduction


def lay_out(
    comm: Communicator,
    algorithm: Algorithm,
    size: int | Sequence[int],
    *,
    root: int = 0,
    in_place: bool = False,
    reduction: Reduction | None = None,
) -> Schedule:
    """The schedule for the arrays `(input, output)`, or for the one array if `in_place`.

    `size` is that of the whole array, or else of each rank's chunk.
    """
    team, collective = Team(comm.topology.hosts, root), algorithm.collective
    sizes = engine.split_evenly(size, algorithm.chunks(team)) if isinstance(size, int) else size
    source = (engine.single if collective.endswith("gather") else engine.adjacent)(0, sizes)
    scattered = collective == "reduce_scatter"
    target = source if in_place else (engine.single if scattered else engine.adjacent)(1, sizes)
    averaged: Pieces = ()
    if reduction and reduction.op is ReduceOp.AVG:
        if collective == "all_reduce" or (collective == "reduce" and comm.rank == root):
            averaged = target
        elif scattered:
            averaged = [target[comm.rank]]
    schedule = engine.build_schedule(
        algorithm.rounds(team, comm.rank),
        {Buffer.INPUT: source, Buffer.OUTPUT: target},
        comm.sizes(cma=not reduction),  # reducing straight out of the outbox is one copy already
        reduction=reduction,
        redundant=algorithm.redundant,
        averaged=averaged,
    )
    schedule.check_root(collective, root, comm.rank, comm.size)
    return schedule
