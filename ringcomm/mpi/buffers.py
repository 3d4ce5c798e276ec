"""mpi4py's ways to give a buffer, such as `array` or `[array, count, datatype]`.

What travels is a *row*: the elements packed into one flat array of their basic type. For a
contiguous buffer that is a view, and for any other it is a copy.
"""

import ctypes
import math
import os
import struct
from collections.abc import Callable, Collection
from enum import Enum
from itertools import accumulate
from operator import index
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine import split_evenly
from ringcomm.mpi.datatypes import BYTE, Datatype, Typemap, _typedict, of_dtype
from ringcomm.support.arrays import EMPTY, Array, Dtype
from ringcomm.support.memory import HAS_MEMFD, read_process

Marker = Enum("Marker", ["BOTTOM", "IN_PLACE"])
BOTTOM, IN_PLACE = Marker.BOTTOM, Marker.IN_PLACE
_DL_TENSOR = struct.Struct("PiiiBBHPPQ")
_GetPointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_open_capsule = _GetPointer(("PyCapsule_GetPointer", ctypes.pythonapi))


def flat(x: Any) -> Array:
    """The items of `x` in the order in which they lie."""
    array: Array = x if isinstance(x, np.ndarray) else EMPTY if x is None else _adapt(x)
    if array.dtype.hasobject or not array.flags.forc:
        raise ValueError("a buffer must be contiguous, and hold no objects: pass a copy")
    return np.asarray(array).ravel("K")


def _adapt(x: Any) -> Array:
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        if hasattr(x, "__cuda_array_interface__"):
            return _mapped_to_host(x)
        if hasattr(x, "__dlpack__"):
            return _from_dlpack(x)
    raise TypeError(f"expected a buffer, not {type(x).__name__}: the lower-case calls take objects")


def _from_dlpack(x: Any) -> Array:
    """numpy's own function takes no long double, and makes the result read-only."""
    head = ctypes.string_at(_open_capsule(capsule := x.__dlpack__(), b"dltensor"), _DL_TENSOR.size)
    address, device, _, ndim, code, bits, lanes, *lists, offset = _DL_TENSOR.unpack(head)
    if device != 1 or code > 6:
        raise TypeError(f"this {type(x).__name__} is not an array of numbers in host memory")
    shape, steps = (at_address(at, 8 * ndim * bool(at)).view(np.int64) for at in lists)
    dtype = np.dtype(f"{'iuf??cb'[5 if lanes == 2 else code]}{bits * lanes // 8}")
    row = at_address(address + offset, int(shape.prod()) * dtype.itemsize, capsule)
    return np.ndarray(shape.tolist(), dtype, row, 0, (steps * dtype.itemsize).tolist() or None)


def _mapped_to_host(x: Any) -> Array:
    """A GPU array whose memory the CPU can read too, as it can pinned or managed memory."""
    interface, byte = x.__cuda_array_interface__, ctypes.c_char()
    (address, readonly), dtype = interface["data"], np.dtype(interface["typestr"])
    nbytes, here = math.prod(interface["shape"]) * dtype.itemsize, ctypes.addressof(byte)
    if nbytes and not (HAS_MEMFD and read_process(os.getpid(), [(here, address, 1)])):
        raise TypeError(f"this {type(x).__name__} is on a GPU: copy it to the host first")
    row = at_address(address, nbytes, x)
    row.flags.writeable = not readonly
    return np.ndarray(interface["shape"], dtype, row, 0, interface.get("strides"))


def at_address(address: int, nbytes: int, owner: object = None) -> Array:
    there: Any = (ctypes.c_char * nbytes).from_address(address or 1)
    there.owner = owner
    return np.frombuffer(there, np.uint8)


def Get_address(location: Any) -> int:
    return 0 if location is BOTTOM else int(flat(location).ctypes.data)


class buffer(np.ndarray[Any, Any]):
    """Bytes, whoever owns them. It is an array because Python 3.11 lets no other class be one."""

    def __new__(cls, buf: Any = None) -> "buffer":
        return flat(buf).view(np.uint8).view(cls)

    allocate = staticmethod(lambda nbytes, clear=False: np.zeros(nbytes, np.uint8).view(buffer))
    fromaddress = staticmethod(lambda address, nbytes: buffer(at_address(address, nbytes)))
    frombuffer = staticmethod(lambda obj: buffer(obj))
    address, readonly = property(Get_address), property(lambda self: not self.flags.writeable)
    cast, toreadonly = property(lambda self: self.data.cast), lambda x: buffer(x.data.toreadonly())
    format, obj, release = "B", property(lambda self: self.base), lambda self: None

    def __bool__(self) -> bool:
        return self.size > 0

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value if isinstance(value, int) else buffer(value))


Store = Callable[[Any], None] | None
"""Puts a row that is a copy back into the user's memory. It ignores its argument."""
_NDARRAY, _LISTS, _KINDS = np.ndarray, (list, tuple), (Datatype, str)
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


Part = Region | Array
"""One rank's share of a collective. An array is a writable row of the user's own memory."""


def select(memory: Array | None, typemap: Typemap, start: int, count: int) -> Region:
    """`count` items from byte `start` on. With no `memory`, offsets are addresses."""
    base = typemap.base
    if not (count and typemap.length):
        return Region(np.empty(0, base))
    room = -1 if memory is None else memory.nbytes - count * typemap.extent
    if typemap.is_dense and count > 0 and 0 <= start <= room:
        return Region(np.ndarray(count * typemap.length, base, memory, start))
    whole = typemap if count == 1 else typemap.repeated(count, typemap.extent)
    (low, high), positions = whole.bounds, whole.index
    if memory is None:
        memory, start = at_address(start + low, high - low), -low
    if start + low < 0 or start + high > memory.nbytes:
        text = f"the datatype and count reach from byte {start + low} to {start + high}"
        raise ValueError(f"{text}, but the buffer has {memory.nbytes}")
    axes, start = whole.axes or ((1, 0),), start + whole.offset
    if positions is not None:  # the last axis has an element at every byte
        start, positions = start + positions.min(), positions - positions.min()
        axes = *axes, (positions.max() + 1, 1)
    shape, strides = zip(*axes, strict=True)
    return Region(np.ndarray(shape, base, memory, start, strides), positions)


def _take_apart(spec: Any, pairs: Any = _LISTS, kinds: Any = Datatype) -> tuple[Any, ...]:
    """The memory, counts, displacements and datatypes. What is left out is `None`."""
    buf, *rest = spec if isinstance(spec, _LISTS) and spec else (spec,)
    memory = None if buf is BOTTOM else flat(buf) if (row := _as_row(buf, 1)) is None else row
    kind = rest.pop() if len(rest) > 1 or (rest and isinstance(rest[0], _KINDS)) else None
    if isinstance(kind, str):
        kind = Datatype.fromcode(kind)
    elif kind is None:
        kind = BYTE if memory is None else of_dtype(memory.dtype)
    elif not isinstance(kind, kinds):
        raise TypeError(f"expected an MPI datatype after the buffer and its counts, not {kind!r}")
    if len(rest) == 1 and isinstance(rest[0], pairs) and len(rest[0]) == 2:
        rest = list(rest[0])
    counts, displacements = rest + [None] * (2 - len(rest))
    return memory, counts, displacements, kind


def _capacity(memory: Array | None, typemap: Typemap, start: int, blocks: int) -> int:
    """The count of a buffer that is given without one."""
    if memory is None or (nbytes := memory.nbytes - start) <= 0:
        return 0
    if typemap.extent <= 0 or nbytes % (typemap.extent * blocks):
        text = f"{blocks} equal parts, of " * (blocks > 1) + f"items of {typemap.extent} bytes"
        raise ValueError(f"a buffer of {nbytes} bytes cannot be cut into {text}: give a count")
    return nbytes // typemap.extent // blocks


def blocks(spec: Any, ranks: int, joined: bool = False) -> list[Any]:
    """Equal parts, one for each rank, or one region of them all. A count is that of each part."""
    if not joined and (row := _as_row(spec, ranks)) is not None:
        return [*row.reshape(ranks, len(row) // ranks)]
    memory, count, displacement, kind = _take_apart(spec)
    start = index(displacement or 0) * (typemap := kind._open).extent
    count = _capacity(memory, typemap, start, ranks) if count is None else index(count)
    if joined:
        return [select(memory, typemap, start, count * ranks)]
    step = count * typemap.extent
    return [select(memory, typemap, start + rank * step, count) for rank in range(ranks)]


def region(spec: Any) -> Region:
    return blocks(spec, 1, True)[0]  # type: ignore[no-any-return]


def part(spec: Any) -> Part:
    return region(spec) if (row := _as_row(spec, 1)) is None else row


def datatype_of(spec: Any) -> Datatype:
    return kept(_take_apart(spec)[3])  # type: ignore[no-any-return]


def kept(spec: Any) -> Any:
    """For later use, when the user may have changed this list or freed this datatype."""
    if isinstance(spec, _LISTS):
        return [*map(kept, spec)]
    return Datatype(spec) if isinstance(spec, Datatype) and not spec._name else spec


def _as_row(spec: Any, ranks: int) -> Array | None:
    """A plain array, alone or with its own datatype, is a row as it is."""
    if type(spec) is not _NDARRAY:
        if type(spec) not in _LISTS or len(spec) != 2 or type(spec[1]) is not Datatype:
            return None
        spec, kind = spec[0], spec[1]._state
        if not (type(spec) is _NDARRAY and kind and kind.code and kind.base == spec.dtype):
            return None
    if spec.dtype in _BASIC and spec.flags.carray and (ranks == 1 or not spec.size % ranks):
        return spec if spec.ndim == 1 else spec.ravel()
    return None


def outgoing(spec: Any, ranks: int = 1) -> Array:
    row = _as_row(spec, ranks)
    return blocks(spec, ranks, True)[0].pack() if row is None else row


def incoming(spec: Any, ranks: int = 1) -> tuple[Array, Store]:
    row = _as_row(spec, ranks)
    return blocks(spec, ranks, True)[0].room() if row is None else (row, None)


def _one_each(what: str, values: Any, ranks: int) -> list[Any]:
    if len(values) != ranks:
        raise ValueError(f"there are {len(values)} {what} for {ranks} ranks")
    return values.tolist() if type(values) is _NDARRAY else list(values)


def vector(spec: Any, ranks: int) -> list[Any]:
    """The parts of a call whose name ends in `v`."""
    memory, counts, places, datatype = _take_apart(spec, tuple)  # a list is the counts
    typemap = datatype._open
    if counts is None:
        counts = split_evenly(_capacity(memory, typemap, 0, 1), ranks)
    counts = _one_each("counts", counts if hasattr(counts, "__len__") else [counts] * ranks, ranks)
    if places is None:
        places = [0, *accumulate(counts[:-1])]
    elif not hasattr(places, "__len__"):
        places = [rank * places for rank in range(ranks)]
    parts = [*zip(_one_each("displacements", places, ranks), counts, strict=True)]
    if typemap.code and _as_row(memory, 1) is not None and memory.dtype == typemap.base:
        rows = [memory[at : at + n] for at, n in parts if at >= 0]
        if [*map(len, rows)] == counts:
            return rows
    return [select(memory, typemap, int(at) * typemap.extent, int(n)) for at, n in parts]


def typed_vector(spec: Any, ranks: int) -> list[Any]:
    """The parts of `Alltoallw`, each with its own datatype and a displacement in bytes."""
    spec = [spec[0], None, spec[1]] if len(spec) == 2 else spec
    memory, counts, places, kinds = _take_apart(spec, kinds=Collection)
    typemaps = [kind._open for kind in _one_each("datatypes", kinds, ranks)]
    counts = [1] * ranks if counts is None else _one_each("counts", counts, ranks)
    if places is None:
        places = [0, *accumulate(n * x.extent for n, x in zip(counts, typemaps, strict=True))][:-1]
    parts = zip(typemaps, _one_each("displacements", places, ranks), counts, strict=True)
    return [select(memory, each, int(at), int(n)) for each, at, n in parts]


def may_receive(sent: Dtype, wanted: Dtype) -> bool:
    """Whether the bits keep their meaning. Bytes stand for anything."""
    if sent is wanted or EMPTY.dtype in (sent, wanted):
        return True
    return len({(x.kind in "fc", x.itemsize >> (x.kind == "c")) for x in (sent, wanted)}) == 1
