"""Moving pieces whose shapes the receivers do not know.

Each piece has a label with its layout. In the slots, the label and the data go together. With
messages, the same algorithm runs twice: first for the labels, and then for what did not fit them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ringcomm import engine
from ringcomm.algorithms.selection import choose, select
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.engine import Call, Communicator, Plan, Signature, sizes_for
from ringcomm.operations.data_movement import all_agree
from ringcomm.operations.labels import HEAD, Arrival, write_label
from ringcomm.operations.pieces import PieceProgram, segment
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import EMPTY, Array

_GATHERED = 16
TYPICAL = 4 * limits.MIB
"""The size that the second run's algorithm is chosen for, since no rank knows the real one."""


class LabelledPlan(Plan):
    """For the public `operation`, which moves its pieces as `collective` does.

    Its own schedule is that of the labels.
    """

    def __init__(
        self,
        comm: Communicator,
        collective: str,
        operation: str,
        root: int | None,
        name: str | None,
        keyed: bool,
        dtype: arrays.Dtype | None = None,
        op: object = None,
    ) -> None:
        in_slots = select(collective, comm.topology, 0, name=name, keyed=keyed).in_slots
        name = None if in_slots else name
        chunks = 1 if collective == "broadcast" else comm.size
        label = max(128, 2048 // chunks + 64)
        tables = [engine.adjacent(array, [label] * chunks) for array in (0, 1)]
        # A rank that only passes a piece on needs its label too, so scratch is the same table.
        places = dict.fromkeys(Buffer, tables[0])
        if collective == "all_to_all":
            places[Buffer.OUTPUT] = tables[1]
        first = choose(collective, comm.topology, label * chunks, name=name)
        table, starts = label * chunks, range(0, label * chunks, label)
        if collective == "all_to_all" and comm.topology.oversubscribed and 4 <= chunks <= _GATHERED:
            # All ranks get all labels, which takes far fewer messages than n squared.
            first, rows = choose("all_gather", comm.topology, 0), [table] * chunks
            places = dict.fromkeys(Buffer, engine.adjacent(1, rows))
            places[Buffer.INPUT] = engine.single(0, rows)
            table, starts = table * chunks, range(comm.rank * label, table * chunks, table)
        self.algorithm = choose(collective, comm.topology, TYPICAL, name=name)
        if collective in ("gather", "scatter"):
            first = self.algorithm  # only a rank on a piece's path learns its label
        self.comm, self.root, self.label, self.chunks = comm, root or 0, label, chunks
        self.segment = segment(comm, collective) if in_slots else 0
        self.table = table
        """The bytes of labels that come in."""
        self.starts = starts
        """Where among them the label of each chunk lies."""

        def build() -> engine.Schedule:
            rounds = first.rounds(Team(comm.topology.hosts, self.root), comm.rank)
            schedule = engine.build_schedule(rounds, places, sizes_for(comm))
            schedule.check_root(collective, self.root, comm.rank, comm.size)
            return schedule

        kind = () if dtype is None else (arrays.dtype_name(dtype),)
        signature = Signature.of(operation, *kind, op=op, root=root, algorithm=name)
        compile = partial(PieceProgram, comm, collective, self.root, signature.operation)
        super().__init__(comm, signature, build, compile if in_slots else None)
        self.without_slots = partial(_without_slots, self)


async def _without_slots(plan: LabelledPlan, call: Call, arguments: Sequence[Any]) -> None:
    """Given what `PieceProgram` takes, whose short pieces may overlap their targets."""
    pieces, wanted, found, on_gpu, _ = arguments
    copies = {n: x.copy() if x.nbytes <= plan.segment else x for n, x in pieces.items()}
    arrived = await _exchange_messages(call, plan, copies, wanted, on_gpu)
    found.update(zip(wanted, arrived, strict=False))


async def exchange(
    call: Call,
    plan: LabelledPlan,
    pieces: Mapping[int, Array],
    wanted: Mapping[int, Array | None],
    on_gpu: bool = False,
) -> list[Array]:
    """Give `pieces` and return the `wanted` ones, each put in the array given for it, if any.

    Both are keyed by chunk, as `algorithms.steps` describes. The root of a scatter may first send
    blank labels, to ask whether all ranks can take their pieces `on_gpu`. On a rank that can, this
    then returns nothing.
    """
    if not (call.slots and plan.compile):
        return await _exchange_messages(call, plan, pieces, wanted, on_gpu)
    found: dict[int, Array] = {}
    await call.run(plan, (pieces, wanted, found, on_gpu, None))
    return [found[chunk] for chunk in wanted] if found else []


async def _exchange_messages(
    call: Call,
    plan: LabelledPlan,
    pieces: Mapping[int, Array],
    wanted: Mapping[int, Array | None],
    on_gpu: bool,
) -> list[Array]:
    comm, swaps = plan.comm, plan.algorithm.collective == "all_to_all"
    mine = np.zeros(plan.label * plan.chunks, np.uint8)
    room, label = mine.data, plan.label
    theirs = np.zeros(plan.table, np.uint8) if swaps else mine
    outgoing = [EMPTY] * plan.chunks
    for chunk, piece in pieces.items():
        outgoing[chunk] = write_label(room[chunk * label : (chunk + 1) * label], piece)
    await call.run(plan, (mine, theirs))
    scatters = plan.algorithm.collective == "scatter"
    if scatters and not HEAD.unpack_from(theirs.data, plan.starts[comm.rank])[0]:
        if on_gpu:
            return []
        await all_agree(comm, call, False)
        await call.run(plan, (mine, theirs))
    table = theirs.data
    labels = [table[start : start + label] for start in plan.starts]
    arrivals = {n: Arrival(call, labels[n], target, n) for n, target in wanted.items()}
    sizes = tuple([HEAD.unpack_from(each)[1] for each in labels])
    given = tuple(map(len, outgoing)) if swaps else sizes
    if any(sizes) or any(given):
        incoming = [arrivals[n].rest if n in arrivals else outgoing[n] for n in range(len(sizes))]
        await call.run(comm.plans[_plan_rest, plan, given, sizes], outgoing + incoming)
    return [arrival.finish() for arrival in arrivals.values()]


def _plan_rest(
    comm: Communicator, plan: LabelledPlan, given: tuple[int, ...], sizes: tuple[int, ...]
) -> Plan:
    """The second run, of the pieces that did not fit their labels."""
    rounds = plan.algorithm.rounds(Team(comm.topology.hosts, plan.root), comm.rank)
    places = {Buffer.INPUT: engine.apart(0, given), Buffer.OUTPUT: engine.apart(len(given), sizes)}
    known_to_all = plan.algorithm.collective in ("broadcast", "all_gather")
    cut = sizes_for(comm, sum(sizes) if known_to_all else None, cma=True)
    schedule = engine.build_schedule(rounds, places, cut, separate=True)
    return Plan(comm, plan.signature, lambda: schedule)
