"""Reducing with a function of the user's.

The function may be any associative one, a matrix product say, so it gets whole arrays in rank
order. It runs on the caller's thread between the plan's rounds, never inside the engine.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringcomm.algorithms import selection
from ringcomm.algorithms.registry import Algorithm, Order
from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Round, Send, Span, Step, Team
from ringcomm.engine import schedule
from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.reductions import Function
from ringcomm.support import arrays
from ringcomm.support.arrays import Array


def name_of(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def choose(context: Context, collective: str, order: Order, name: str | None) -> Algorithm:
    algorithm = selection.choose(collective, context.topology, 0, max(order, Order.RANKS), name)
    if collective == "all_reduce" and algorithm.name == "ordered":
        raise ValueError("'ordered' cuts the array, which a custom op needs whole: use 'linear'")
    return algorithm


async def run(
    call: Call,
    algorithm: Algorithm,
    root: int,
    function: Function,
    chunks: Sequence[Array],
    model: Any,
) -> Array | None:
    """This rank's result, if it has one. Every span of an ordered plan is a single chunk."""
    context = call.context
    held = {Span(Buffer.INPUT, number): chunk for number, chunk in enumerate(chunks)}
    ordinals: Counter[tuple[int, bool]] = Counter()
    for steps in algorithm.rounds(Team(context.topology.hosts, root), context.rank):
        receives = [step for step in steps if isinstance(step, Recv | Combine)]
        theirs = [arrays.Layout.of(chunks[step.into.first]).allocate() for step in receives]
        await _exchange(call, steps, held, theirs, ordinals)
        held |= {step.into: held[step.source] for step in steps if isinstance(step, Copy)}
        for step, value in zip(receives, theirs, strict=True):
            value = value.view(chunks[0].dtype)
            if isinstance(step, Combine):
                mine = held[step.mine].copy()  # the function may well work in place
                operands = (mine, value) if step.mine_first else (value, mine)
                value = _apply(function, operands, model)
            held[step.into] = value
    return held.get(Span(Buffer.OUTPUT, context.rank if len(chunks) > 1 else 0))


async def _exchange(
    call: Call,
    steps: Round,
    held: dict[Span, Array],
    theirs: list[Array],
    ordinals: Counter[tuple[int, bool]],
) -> None:
    """Move one round's messages, into `theirs`."""
    plan: list[Step] = []
    rows: list[Array] = []
    incoming = iter(theirs)
    for step in steps:
        span = Span(Buffer.OUTPUT, len(rows))
        if isinstance(step, Send):
            plan.append(Send(step.peer, span))
            rows.append(arrays.raw(held[step.source]))
        elif not isinstance(step, Copy):
            plan.append(Recv(step.peer, span))
            rows.append(arrays.raw(next(incoming)))
    places = {Buffer.OUTPUT: schedule.apart(0, [len(row) for row in rows])}
    call.phases = 0  # ranks do not number their rounds alike, so all are one phase
    await call.run(schedule.build(call.context, [plan], places, ordinals=ordinals), rows)


def _apply(function: Function, operands: tuple[Array, Array], model: Any) -> Array:
    shape, dtype = operands[0].shape, operands[0].dtype
    result = function(*(arrays.like(model, operand) for operand in operands))
    result = arrays.view(result) if arrays.is_tensor(result) else np.asarray(result)
    if result.shape != shape:
        raise ValueError(f"the op {name_of(function)} turned shape {shape} into {result.shape}")
    return result.astype(dtype, casting="same_kind", copy=False)
