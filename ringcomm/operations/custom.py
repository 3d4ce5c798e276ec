"""Reducing with a function of the user's.

The function may be any associative one, a matrix product say, so it gets whole arrays in rank
order. It runs between the algorithm's rounds as an errand, never inside the engine.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms import selection
from ringcomm.algorithms.registry import Algorithm, Order
from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Round, Send, Span, Step, Team
from ringcomm.engine import Call, Communicator, Completion, SchedulePlan, apart, build_schedule
from ringcomm.reductions import Function, Op, ReduceOp
from ringcomm.support import arrays
from ringcomm.support.arrays import Array


class Named(NamedTuple):
    """All that the ranks can compare of a user's function."""

    name: str

    @classmethod
    def of(cls, function: Function) -> "Named":
        return cls(getattr(function, "__name__", type(function).__name__))

    def __str__(self) -> str:
        return self.name


def describe(op: Op) -> ReduceOp | Named:
    """`op` as a plan depends on it."""
    resolved = reductions.resolve(op)
    return resolved if isinstance(resolved, ReduceOp) else Named.of(resolved)


def identity(function: object) -> Any:
    if (value := getattr(function, "identity", None)) is None:
        raise ValueError("exscan needs an identity for rank 0: give the op an `identity` attribute")
    return value


def choose(comm: Communicator, collective: str, order: Order, name: str | None) -> Algorithm:
    algorithm = selection.choose(collective, comm.topology, 0, max(order, Order.RANKS), name)
    if collective == "all_reduce" and algorithm.name == "ordered":
        raise ValueError("'ordered' cuts the array, which a custom op needs whole: use 'linear'")
    return algorithm


async def run(
    comm: Communicator,
    call: Call,
    algorithm: Algorithm,
    root: int,
    function: Function,
    chunks: Sequence[Array],
    model: Any,
) -> Array | None:
    """This rank's result, if it has one. Every span of an ordered algorithm is a single chunk."""
    held = {Span(Buffer.INPUT, number): chunk for number, chunk in enumerate(chunks)}
    ordinals: Counter[tuple[int, bool]] = Counter()
    phase = call.reserve_phases(1)  # ranks differ in how many rounds they run, so all share one
    for steps in algorithm.rounds(Team(comm.topology.hosts, root), comm.rank):
        receives = [step for step in steps if isinstance(step, Recv | Combine)]
        theirs = [arrays.Layout.of(chunks[step.into.first]).allocate() for step in receives]
        await call.until(_exchange(comm, call, phase, steps, held, theirs, ordinals))
        held |= {step.into: held[step.source] for step in steps if isinstance(step, Copy)}
        for step, value in zip(receives, theirs, strict=True):
            value = value.view(chunks[0].dtype)
            if isinstance(step, Combine):
                mine = held[step.mine].copy()  # the function may well work in place
                operands = (mine, value) if step.mine_first else (value, mine)
                value = await call.apply(_apply, function, operands, model)
            held[step.into] = value
    return held.get(Span(Buffer.OUTPUT, comm.rank if len(chunks) > 1 else 0))


def _exchange(
    comm: Communicator,
    call: Call,
    phase: int,
    steps: Round,
    held: dict[Span, Array],
    theirs: list[Array],
    ordinals: Counter[tuple[int, bool]],
) -> Completion:
    """Move one round's messages, into `theirs`."""
    moves: list[Step] = []
    rows: list[Array] = []
    incoming = iter(theirs)
    for step in steps:
        span = Span(Buffer.OUTPUT, len(rows))
        if isinstance(step, Send):
            moves.append(Send(step.peer, span))
            rows.append(arrays.raw(held[step.source]))
        elif isinstance(step, Recv | Combine):
            moves.append(Recv(step.peer, span))
            rows.append(arrays.raw(next(incoming)))
    places = {Buffer.OUTPUT: apart(0, [len(row) for row in rows])}
    schedule = build_schedule([moves], places, comm.sizes(), ordinals=ordinals)
    return SchedulePlan(comm, call.signature, lambda: schedule).launch(call, rows, phase)


def _apply(function: Function, operands: tuple[Array, Array], model: Any) -> Array:
    shape, dtype = operands[0].shape, operands[0].dtype
    result = function(*(arrays.like(model, operand) for operand in operands))
    result = arrays.view(result) if arrays.is_tensor(result) else np.asarray(result)
    if result.shape != shape:
        raise ValueError(f"the op {Named.of(function)} turned shape {shape} into {result.shape}")
    return result.astype(dtype, casting="same_kind", copy=False)
