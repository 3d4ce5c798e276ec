"""Moving pieces whose shapes the receivers do not know.

The same kind of plan runs twice. First it moves a *label* of fixed size for each piece, with the
piece's layout and, if there is room, its data. Then it moves the pieces that did not fit, if any.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ringcomm.algorithms.registry import Algorithm
from ringcomm.algorithms.selection import choose
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.engine import schedule
from ringcomm.engine.call import Call, Spec
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault
from ringcomm.engine.schedule import Schedule
from ringcomm.errors import ProtocolError
from ringcomm.operations.moving import poll
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import EMPTY, Array, Layout

_HEAD = struct.Struct("<QQ")
"""The length of the layout, and of what follows in the second run."""
_GATHERED = 16
TYPICAL = 4 * limits.MIB
"""The size that the second run's algorithm is chosen for, since no rank knows the real one."""


class Route(NamedTuple):
    """One kind of ragged collective, ready to run."""

    spec: Spec
    root: int
    label: int
    chunks: int
    labels: Schedule
    algorithm: Algorithm
    table: int
    """The bytes of labels that come in."""
    starts: range
    """Where among them the label of each chunk lies."""


def route(
    context: Context,
    collective: str,
    operation: str,
    root: int | None,
    name: str | None,
    dtype: arrays.Dtype | None = None,
) -> Route:
    """For the public `operation`, which moves its pieces as `collective` does."""
    request = "ragged", operation, root, name, dtype
    if request in context.cache:
        cached: Route = context.cache[request]
        return cached
    chunks = 1 if collective == "broadcast" else context.size
    label = max(128, 2048 // chunks + 64)
    tables = [schedule.row(slot, [label] * chunks) for slot in (0, 1)]
    # A rank that only passes a piece on needs its label too, so scratch is the same table.
    places = dict.fromkeys(Buffer, tables[0])
    if collective == "all_to_all":
        places[Buffer.OUTPUT] = tables[1]
    first = choose(collective, context.topology, label * chunks, name=name)
    table, starts = label * chunks, range(0, label * chunks, label)
    if collective == "all_to_all" and context.topology.oversubscribed and 4 <= chunks <= _GATHERED:
        # All ranks get all labels, which takes far fewer messages than n squared.
        first, rows = choose("all_gather", context.topology, 0), [table] * chunks
        places = dict.fromkeys(Buffer, schedule.row(1, rows))
        places[Buffer.INPUT] = schedule.single(0, rows)
        table, starts = table * chunks, range(context.rank * label, table * chunks, table)
    second = choose(collective, context.topology, TYPICAL, name=name)
    if collective in ("gather", "scatter"):
        first = second  # only a rank on a piece's path learns its label
    labels = schedule.build(
        context, first.rounds(Team(context.topology.hosts, root or 0), context.rank), places
    )
    schedule.add_witness(context, labels, collective, root or 0)
    kind = () if dtype is None else (arrays.dtype_name(dtype),)
    spec = Spec.of(operation, *kind, root=root, algorithm=name)
    found = Route(spec, root or 0, label, chunks, labels, second, table, starts)
    context.remember(request, found)
    return found


async def exchange(
    call: Call,
    route: Route,
    pieces: Mapping[int, Array],
    wanted: Mapping[int, Array | None],
    key: str | None,
    timeout: float | None,
    on_gpu: bool = False,
) -> list[Array]:
    """Give `pieces` and return the `wanted` ones, each put in the array given for it, if any.

    Both are keyed by chunk, as `plan` describes. The root of a scatter may first send blank labels,
    to ask whether all ranks can take their pieces `on_gpu`. For one that can, this returns none.
    """
    swaps = route.algorithm.collective == "all_to_all"
    mine = np.zeros(route.label * route.chunks, np.uint8)
    room, label = mine.data, route.label
    theirs = np.zeros(route.table, np.uint8) if swaps else mine
    outgoing = [EMPTY] * route.chunks
    for chunk, piece in pieces.items():
        outgoing[chunk] = _write_label(room[chunk * label : (chunk + 1) * label], piece)
    with call.collective(route.spec, key, timeout):
        await call.run(route.labels, (mine, theirs))
        scatters = route.algorithm.collective == "scatter"
        if scatters and not _HEAD.unpack_from(theirs.data, route.starts[call.context.rank])[0]:
            if on_gpu:
                return []
            await poll(call, False)
            await call.run(route.labels, (mine, theirs))
        table = theirs.data
        labels = [table[start : start + label] for start in route.starts]
        arrivals = {n: _Arrival(call, labels[n], target, n) for n, target in wanted.items()}
        sizes = tuple([_HEAD.unpack_from(each)[1] for each in labels])
        given = tuple(map(len, outgoing)) if swaps else sizes
        if any(sizes) or any(given):
            incoming = [
                arrivals[n].rest if n in arrivals else outgoing[n] for n in range(len(sizes))
            ]
            second = _second_run(call.context, route, given, sizes)
            await call.run(second, outgoing + incoming)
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


def _second_run(
    context: Context, route: Route, given: tuple[int, ...], sizes: tuple[int, ...]
) -> Schedule:
    algorithm = route.algorithm
    request = "rest", algorithm.collective, algorithm.name, route.root, given, sizes
    found: Schedule | None = context.cache.get(request)
    if found is None:
        plan = algorithm.rounds(Team(context.topology.hosts, route.root), context.rank)
        inputs, outputs = schedule.apart(0, given), schedule.apart(len(given), sizes)
        places = {Buffer.INPUT: inputs, Buffer.OUTPUT: outputs}
        found = schedule.build(context, plan, places, ragged=True)
        context.remember(request, found)
    return found


def check_fit(call: Call, chunk: int, out: Layout, piece: Layout) -> None:
    """Fail the group if the `out` that this rank gave for a piece cannot take it."""
    if out != piece:
        context = call.context
        text = (
            f"{context.name(context.rank)} gave an out of {out} for piece"
            f" {chunk} of {call.describe()}, but that piece is {piece}"
        )
        fault = Fault("mismatch", (context.rank,), text)
        with context.engine.lock:
            context.fail(fault)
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
