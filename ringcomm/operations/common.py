"""Checking arguments, and laying a collective's arrays out for the engine."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringcomm.algorithms.registry import Algorithm
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.engine import schedule
from ringcomm.engine.context import Context
from ringcomm.engine.schedule import Schedule
from ringcomm.reductions import ReduceOp, Reduction
from ringcomm.support import arrays
from ringcomm.support.arrays import Array, Layout


def check_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def check_rank(context: Context, name: str, rank: Any) -> int:
    checked = rank if type(rank) is int else check_integer(name, rank)
    if not 0 <= checked < context.size:
        raise ValueError(f"{name}={rank} is not a rank of this group of {context.size}")
    return checked


def check_out(out: Any, dtype: arrays.Dtype, shape: arrays.Shape) -> Array:
    target = arrays.view(out, writable=True)
    if target.shape != shape or target.dtype != dtype:
        given, needed = Layout.of(target), Layout(dtype, shape)
        if str(given) != str(needed):
            raise ValueError(f"out is {given}, but the result is {needed}")
    return target


def room(target: Array, source: Array | None = None) -> Array:
    """Where to build a result for `target`: there, unless it is strided or overlaps `source`."""
    if target.flags.c_contiguous and (source is None or not np.may_share_memory(target, source)):
        return target
    return np.empty(target.shape, target.dtype)


def lay_out(
    context: Context,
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
    team = Team(context.topology.hosts, root)
    sizes = schedule.split_evenly(size, algorithm.chunks(team)) if isinstance(size, int) else size
    collective = algorithm.collective
    source = (schedule.single if collective.endswith("gather") else schedule.row)(0, sizes)
    scattered = collective == "reduce_scatter"
    target = source if in_place else (schedule.single if scattered else schedule.row)(1, sizes)
    averaged: schedule.Pieces = ()
    if reduction and reduction.op is ReduceOp.AVG:
        if collective == "all_reduce" or (collective == "reduce" and context.rank == root):
            averaged = target
        elif scattered:
            averaged = [target[context.rank]]
    built = schedule.build(
        context,
        algorithm.rounds(team, context.rank),
        {Buffer.INPUT: source, Buffer.OUTPUT: target},
        reduction=reduction,
        redundant=algorithm.redundant,
        averaged=averaged,
        eager=collective == "all_reduce",  # waiting for the results paces it already
    )
    return schedule.add_witness(context, built, collective, root)
