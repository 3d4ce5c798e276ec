"""Moving pieces whose shapes the receivers do not know.

The same algorithm runs twice. First it moves a *label* of fixed size for each piece, with the
piece's layout and, if there is room, its data. Then it moves the pieces that did not fit, if any.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ringcomm import engine
from ringcomm.algorithms.selection import choose
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.engine import Call, Communicator, Fault, Plan, Signature
from ringcomm.errors import ProtocolError
from ringcomm.operations.data_movement import all_agree
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import EMPTY, Array, Layout

_HEAD = struct.Struct("<QQ")
"""The length of the layout, and of what follows in the second run."""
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
        dtype: arrays.Dtype | None = None,
    ) -> None:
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
        self.table = table
        """The bytes of labels that come in."""
        self.starts = starts
        """Where among them the label of each chunk lies."""

        def build() -> engine.Schedule:
            rounds = first.rounds(Team(comm.topology.hosts, self.root), comm.rank)
            schedule = engine.build_schedule(rounds, places, comm.sizes())
            schedule.check_root(collective, self.root, comm.rank, comm.size)
            return schedule

        kind = () if dtype is None else (arrays.dtype_name(dtype),)
        super().__init__(comm, Signature.of(operation, *kind, root=root, algorithm=name), build)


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
    comm, swaps = plan.comm, plan.algorithm.collective == "all_to_all"
    mine = np.zeros(plan.label * plan.chunks, np.uint8)
    room, label = mine.data, plan.label
    theirs = np.zeros(plan.table, np.uint8) if swaps else mine
    outgoing = [EMPTY] * plan.chunks
    for chunk, piece in pieces.items():
        outgoing[chunk] = _write_label(room[chunk * label : (chunk + 1) * label], piece)
    await call.run(plan, (mine, theirs))
    scatters = plan.algorithm.collective == "scatter"
    if scatters and not _HEAD.unpack_from(theirs.data, plan.starts[comm.rank])[0]:
        if on_gpu:
            return []
        await all_agree(comm, call, False)
        await call.run(plan, (mine, theirs))
    table = theirs.data
    labels = [table[start : start + label] for start in plan.starts]
    arrivals = {n: _Arrival(call, labels[n], target, n) for n, target in wanted.items()}
    sizes = tuple([_HEAD.unpack_from(each)[1] for each in labels])
    given = tuple(map(len, outgoing)) if swaps else sizes
    if any(sizes) or any(given):
        incoming = [arrivals[n].rest if n in arrivals else outgoing[n] for n in range(len(sizes))]
        await call.run(comm.plans[_plan_rest, plan, given, sizes], outgoing + incoming)
    return [arrival.finish() for arrival in arrivals.values()]


class _Heading(NamedTuple):
    """How the label of a piece begins."""

    text: bytes
    spilled: bytes
    """The layout, if even that does not fit."""
    inline: bool
    """Whether the data fits behind it."""


@lru_cache(1024)
def _heading(dtype: arrays.Dtype, shape: arrays.Shape, room: int) -> _Heading:
    layout = Layout(arrays.portable(dtype), shape)
    description, nbytes = layout.encode(), layout.nbytes
    length, free = len(description), room - _HEAD.size - len(description)
    if free < 0:
        return _Heading(_HEAD.pack(length, length + nbytes), description, False)
    return _Heading(_HEAD.pack(length, nbytes * (nbytes > free)) + description, b"", nbytes <= free)


def _write_label(label: memoryview, piece: Array) -> Array:
    """Returns what did not fit."""
    text, spilled, inline = _heading(piece.dtype, piece.shape, len(label))
    data = arrays.raw(piece)
    label[: len(text)] = text
    if inline:
        label[len(text) : len(text) + len(data)] = data.data
        return EMPTY
    return np.concatenate((np.frombuffer(spilled, np.uint8), data)) if spilled else data


def _plan_rest(
    comm: Communicator, plan: LabelledPlan, given: tuple[int, ...], sizes: tuple[int, ...]
) -> Plan:
    """The second run, of the pieces that did not fit their labels."""
    rounds = plan.algorithm.rounds(Team(comm.topology.hosts, plan.root), comm.rank)
    places = {Buffer.INPUT: engine.apart(0, given), Buffer.OUTPUT: engine.apart(len(given), sizes)}
    schedule = engine.build_schedule(rounds, places, comm.sizes(cma=True), separate=True)
    return Plan(comm, plan.signature, lambda: schedule)


def check_fit(call: Call, chunk: int, out: Layout, piece: Layout) -> None:
    """Fail the group if the `out` that this rank gave for a piece cannot take it."""
    if out != piece:
        group = call.group
        text = (
            f"{group.name(group.rank)} gave an out of {out} for piece"
            f" {chunk} of {call.describe()}, but that piece is {piece}"
        )
        group.fail(fault := Fault("mismatch", (group.rank,), text))
        raise fault.error()


class _Arrival:
    """A piece on its way in. `rest` is where the second run puts its part."""

    def __init__(self, call: Call, label: memoryview, target: Array | None, chunk: int) -> None:
        self._call, self._target, self._chunk = call, target, chunk
        self._array: Array | None = None
        if target is not None and target.flags.c_contiguous:
            text, spilled, inline = _heading(target.dtype, target.shape, len(label))
            if not (spilled or inline) and label[: len(text)].tobytes() == text:  # as expected
                self._array, self.rest = target, arrays.raw(target)
                return
        self._length, remaining = _HEAD.unpack_from(label)
        start = _HEAD.size + self._length
        if start > len(label):
            self.rest = np.empty(remaining, np.uint8)
            return
        self.rest = self._make_room(label[_HEAD.size : start])
        if not remaining:
            _fill(self.rest, label[start : start + len(self.rest)])
            self.rest = EMPTY
        elif remaining != len(self.rest):
            raise ProtocolError("a piece's label contradicts itself")

    def _make_room(self, description: memoryview) -> Array:
        layout, target = Layout.decode(description.tobytes()), self._target
        if target is not None:
            check_fit(self._call, self._chunk, Layout.of(target), layout)
        direct = target is not None and target.flags.c_contiguous
        self._array = target if target is not None and direct else layout.allocate()
        return arrays.raw(self._array)

    def finish(self) -> Array:
        if self._array is None:
            rest = self.rest.data
            _fill(self._make_room(rest[: self._length]), rest[self._length :])
        assert self._array is not None
        if self._target is not None and self._target is not self._array:
            self._target[...] = self._array.view(self._target.dtype)
        return self._array


def _fill(row: Array, data: memoryview) -> None:
    if len(data) != len(row):
        raise ProtocolError("a piece's label contradicts itself")
    row.data[:] = data
