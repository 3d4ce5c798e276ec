"""mpi4py's ways to give a buffer, such as `array` or `[array, count, datatype]`.

What travels is a *row*: the elements packed into one flat array of their basic type. For a
contiguous buffer that is a view, and for any other it is a copy.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import index
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine import split_evenly
from ringcomm.mpi.constants import ERR_BUFFER
from ringcomm.mpi.datatypes import BYTE, Datatype, _typedict, of_dtype
from ringcomm.mpi.errors import MPIError
from ringcomm.mpi.memory import BOTTOM, at_address, flat
from ringcomm.mpi.typemaps import Typemap
from ringcomm.support.arrays import EMPTY, Array, Dtype

Store = Callable[[Any], None] | None
"""Puts a row that is a copy back into the user's memory. It ignores its argument."""
_NDARRAY, _LISTS = np.ndarray, (list, tuple)
_BASIC = frozenset(map(np.dtype, _typedict))


class Region(NamedTuple):
    """Elements in the user's memory: all of `view`, or those at `positions` in its last axis."""

    view: Array
    positions: Array | None = None

    def pack(self) -> Array:
        return (self.view if self.positions is None else self.view[..., self.positions]).ravel()

    def unpack(self, row: Array) -> None:
        if self.positions is None:
            self.view[...] = row.reshape(self.view.shape)
        else:
            self.view[..., self.positions] = row.reshape(*self.view.shape[:-1], -1)

    def room(self, keep: bool = True) -> tuple[Array, Store]:
        """A row to receive into. With `keep`, it starts with what the memory holds."""
        view = self.view
        if not view.flags.writeable and view.size:
            raise BufferError("the call writes to this buffer, but it is read-only")
        if self.positions is None and view.flags.c_contiguous:
            return view.ravel(), None
        row = self.pack() if keep or self.positions is not None else np.empty(view.size, view.dtype)
        return row, lambda _: self.unpack(row)


def select(memory: Array | None, typemap: Typemap, start: int, count: int) -> Region:
    """`count` items from byte `start` on. With no `memory`, offsets are addresses."""
    base = typemap.base
    if count < 0:
        raise ValueError(f"a count must not be negative, but is {count}")
    if not (count and typemap.length):
        return Region(np.empty(0, base))
    if typemap.is_dense and memory is not None:
        if 0 <= start <= memory.nbytes - count * typemap.extent:
            return Region(np.ndarray(count * typemap.length, base, memory, start))
    whole = typemap if count == 1 else typemap.repeated(count, typemap.extent)
    (low, high), positions = whole.bounds, whole.index
    if memory is None:
        memory, start = at_address(start + low, high - low), -low
    if start + low < 0 or start + high > memory.nbytes:
        text = f"the datatype and count reach from byte {start + low} to {start + high}"
        raise MPIError(ERR_BUFFER, f"{text}, but the buffer has {memory.nbytes}")
    axes, start = whole.axes or ((1, 0),), start + whole.offset
    if positions is not None:  # the last axis has an element at every byte
        start, positions = start + positions.min(), positions - positions.min()
        axes = *axes, (positions.max() + 1, 1)
    shape, strides = zip(*axes, strict=True)
    return Region(np.ndarray(shape, base, memory, start, strides), positions)


def _take_apart(spec: Any) -> tuple[Array | None, Any, Any, Any]:
    """The memory, counts, displacements and datatypes. What is left out is `None`."""
    buf, *rest = spec if isinstance(spec, _LISTS) and spec else (spec,)
    if len(rest) > 3:
        raise ValueError(f"a buffer is given by up to four items, not {len(spec)}")
    memory = None if buf is BOTTOM else flat(buf)
    kind = rest.pop() if len(rest) > 1 or (rest and isinstance(rest[0], Datatype | str)) else None
    if isinstance(kind, str):
        kind = Datatype.fromcode(kind)
    elif kind is None:
        kind = BYTE if memory is None else of_dtype(memory.dtype)
    if len(rest) == 1 and isinstance(rest[0], tuple) and len(rest[0]) == 2:
        rest = list(rest[0])
    counts, displacements, *_ = *rest, None, None
    return memory, counts, displacements, kind


def _capacity(memory: Array | None, typemap: Typemap, start: int, blocks: int) -> int:
    """The count of a buffer that is given without one."""
    if memory is None or (nbytes := memory.nbytes - start) <= 0:
        return 0
    if typemap.extent <= 0 or nbytes % (typemap.extent * blocks):
        text = f"{blocks} equal parts, of " * (blocks > 1) + f"items of {typemap.extent} bytes"
        raise ValueError(f"a buffer of {nbytes} bytes cannot be cut into {text}: give a count")
    return nbytes // typemap.extent // blocks


def region(spec: Any, blocks: int = 1) -> Region:
    """With several `blocks`, a count is that of each one."""
    memory, count, displacement, datatype = _take_apart(spec)
    typemap = datatype._open
    start = index(displacement or 0) * typemap.extent
    count = _capacity(memory, typemap, start, blocks) if count is None else index(count)
    return select(memory, typemap, start, count * blocks)


def datatype_of(spec: Any) -> Datatype:
    return _take_apart(spec)[3]  # type: ignore[no-any-return]


def outgoing(spec: Any, blocks: int = 1) -> Array:
    if type(spec) is _NDARRAY and spec.dtype in _BASIC and spec.flags.c_contiguous:
        if blocks == 1 or not spec.size % blocks:
            return spec if spec.ndim == 1 else spec.ravel()
    return region(spec, blocks).pack()


def incoming(spec: Any, blocks: int = 1) -> tuple[Array, Store]:
    if type(spec) is _NDARRAY and spec.dtype in _BASIC and spec.flags.carray:
        if blocks == 1 or not spec.size % blocks:
            return spec if spec.ndim == 1 else spec.ravel(), None
    return region(spec, blocks).room()


def _one_each(what: str, values: Any, ranks: int) -> list[Any]:
    if len(values) != ranks:
        raise ValueError(f"there are {len(values)} {what} for {ranks} ranks")
    return values.tolist() if type(values) is _NDARRAY else list(values)


def _starts(lengths: list[int]) -> list[int]:
    return [0, *accumulate(lengths[:-1])]


def blocks(spec: Any, ranks: int) -> list[Region]:
    """Equal parts, one for each rank."""
    memory, count, displacement, datatype = _take_apart(spec)
    typemap = datatype._open
    start = index(displacement or 0) * typemap.extent
    count = _capacity(memory, typemap, start, ranks) if count is None else index(count)
    step = count * typemap.extent
    return [select(memory, typemap, start + rank * step, count) for rank in range(ranks)]


def vector(spec: Any, ranks: int) -> list[Region]:
    """The parts of a call whose name ends in `v`."""
    memory, counts, places, datatype = _take_apart(spec)
    typemap = datatype._open
    if counts is None:
        counts = split_evenly(_capacity(memory, typemap, 0, 1), ranks)
    counts = _one_each("counts", counts if hasattr(counts, "__len__") else [counts] * ranks, ranks)
    if places is None:
        places = _starts(counts)
    elif not hasattr(places, "__len__"):
        places = [rank * places for rank in range(ranks)]
    parts = zip(_one_each("displacements", places, ranks), counts, strict=True)
    return [select(memory, typemap, int(at) * typemap.extent, int(n)) for at, n in parts]


def typed_vector(spec: Any, ranks: int) -> list[Region]:
    """The parts of `Alltoallw`, each with its own datatype and a displacement in bytes."""
    memory, counts, places, kinds = _take_apart(
        [spec[0], None, spec[1]] if len(spec) == 2 else spec
    )
    typemaps = [kind._open for kind in _one_each("datatypes", kinds, ranks)]
    counts = [1] * ranks if counts is None else _one_each("counts", counts, ranks)
    if places is None:
        places = _starts([n * each.extent for n, each in zip(counts, typemaps, strict=True)])
    parts = zip(typemaps, _one_each("displacements", places, ranks), counts, strict=True)
    return [select(memory, each, int(at), int(n)) for each, at, n in parts]


def _meaning(dtype: Dtype) -> tuple[bool, int]:
    return dtype.kind in "fc", dtype.itemsize // (2 if dtype.kind == "c" else 1)


def may_receive(sent: Dtype, wanted: Dtype) -> bool:
    """Whether the bits keep their meaning. Bytes stand for anything."""
    return sent == wanted or EMPTY.dtype in (sent, wanted) or _meaning(sent) == _meaning(wanted)
