"""The basic datatypes, derived ones, and where their elements lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import index
from typing import Any

import numpy as np

from ringcomm.mpi.constants import COMBINER_NAMED, ERR_ARG, ERR_TYPE, ORDER_C
from ringcomm.mpi.handles import PREDEFINED, Handle, MPIError, getter, lacking, missing
from ringcomm.support.arrays import EMPTY, Array, Dtype


@dataclass(eq=False)
class Typemap:
    """Each element lies at `offset`, plus a step along each axis, plus an entry of `index`.

    Offsets and strides are in bytes. Regular types, such as subarrays, need no index.
    """

    base: Dtype  # of every element: bytes, for a struct of several types
    lb: int
    extent: int
    alignment: int
    offset: int = 0
    axes: tuple[tuple[int, int], ...] = ()  # each a count and a stride, the outermost first
    index: Array | None = None
    is_mixed: bool = False
    elements: int = 1  # as MPI counts them
    pair: Dtype | None = None  # the packed value and index, for `MINLOC` and `MAXLOC`
    name: str = ""
    code: str | None = None  # numpy's, for a basic type

    @cached_property
    def length(self) -> int:
        """How many items of `base` it has."""
        return math.prod(n for n, _ in self.axes) * (1 if self.index is None else len(self.index))

    @cached_property
    def is_dense(self) -> bool:
        """Whether any number of them is one run of memory, from the start of the buffer."""
        is_run = self.index is None and self.axes in ((), ((self.length, self.base.itemsize),))
        return is_run and self.length * self.base.itemsize == self.extent and not self.offset

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        if not self.length:
            return 0, 0
        spans = [(count - 1) * stride for count, stride in self.axes]
        low, high = (0, 0) if self.index is None else (int(self.index.min()), int(self.index.max()))
        low += sum(min(0, span) for span in spans)
        high += sum(max(0, span) for span in spans) + self.base.itemsize
        return self.offset + low, self.offset + high

    def repeated(self, count: int, stride: int) -> "Typemap":
        if count < 0:
            raise ValueError(f"a count must not be negative, but is {count}")
        axes, span = self.axes, (count - 1) * stride
        if axes and stride == axes[0][0] * axes[0][1]:
            axes = (count * axes[0][0], axes[0][1]), *axes[1:]
        elif count != 1:
            axes = (count, stride), *axes
        lb, extent = (self.lb + min(0, span), self.extent + abs(span)) if count else (0, 0)
        return replace(self, axes=axes, lb=lb, extent=extent, elements=self.elements * count)

    def positions(self) -> Array:
        """The offset of every element, in order."""
        found = self.offset + (np.zeros(1, np.intp) if self.index is None else self.index)
        for count, stride in reversed(self.axes):
            found = np.add.outer(np.arange(count) * stride, found).ravel()
        return found

    def in_blocks(self, lengths: Any, displacements: Any) -> "Typemap":
        """Runs of that many of this type, at those offsets."""
        starts = np.asarray(displacements, np.intp)
        counts = np.broadcast_to(np.asarray(lengths, np.intp), starts.shape)
        firsts = starts - (np.cumsum(counts) - counts) * self.extent
        items = np.repeat(firsts, counts) + np.arange(counts.sum()) * self.extent
        if not len(items):
            return self.repeated(0, 0)
        low, high = int(items.min()), int(items.max())
        spread = replace(self, lb=self.lb + low, extent=self.extent + high - low)
        return spread._at(np.add.outer(items, self.positions()).ravel(), len(items) * self.elements)

    def _at(self, positions: Array, elements: int) -> "Typemap":
        steps, first = np.diff(positions), int(positions[0])
        if (steps != steps[:1]).any():
            return replace(self, offset=0, axes=(), index=positions, elements=elements)
        axes = ((len(positions), int(steps[0])),) if len(steps) else ()
        return replace(self, offset=first, axes=axes, index=None, elements=elements)


def join(fields: Sequence[Typemap]) -> Typemap:
    """The struct of fields that are already in their places."""
    if not (fields := [field for field in fields if field.length]):
        return Typemap(EMPTY.dtype, 0, 0, 1).repeated(0, 0)
    is_mixed = any(field.is_mixed or field.base != fields[0].base for field in fields)
    positions = [
        np.add.outer(field.positions(), np.arange(field.base.itemsize if is_mixed else 1)).ravel()
        for field in fields
    ]
    lb, alignment = min(field.lb for field in fields), max(field.alignment for field in fields)
    extent = max(field.lb + field.extent for field in fields) - lb
    base = EMPTY.dtype if is_mixed else fields[0].base
    whole = Typemap(base, lb, extent + -extent % alignment, alignment, is_mixed=is_mixed)
    return whole._at(np.concatenate(positions), sum(field.elements for field in fields))


Integers = Sequence[int] | Array


@lacking("""Create_darray Create_f90_integer Create_f90_real Create_f90_complex Get_value_index
    Get_envelope Get_contents decode Pack Unpack Pack_size Pack_external Unpack_external
    Pack_external_size Get_attr Set_attr Delete_attr Create_keyval Free_keyval Set_name .contents
    .envelope .typestr Resized""")
class Datatype(Handle[Typemap]):
    _ERROR = ERR_TYPE
    Get_size, size = getter(lambda self: self._open.length * self._open.base.itemsize)
    Get_name, name = getter(lambda self: self._open.name)
    tocode, typechar = getter(lambda self: self._open.code or "")
    lb, extent = property(lambda self: self._open.lb), property(lambda self: self._open.extent)
    ub, true_lb = property(lambda it: it.lb + it.extent), property(lambda it: it._open.bounds[0])
    true_extent = property(lambda self: self._open.bounds[1] - self.true_lb)
    Get_extent, Get_true_extent = lambda x: (x.lb, x.extent), lambda x: (x.true_lb, x.true_extent)
    combiner = property(lambda it: COMBINER_NAMED if it.name else missing("Datatype.combiner")())
    fromcode = staticmethod(lambda code: of_dtype(np.dtype(code)))
    Match_size = classmethod(lambda it, typeclass, size: it.fromcode(f"{' ifc'[typeclass]}{size}"))
    is_named, true_ub = property(lambda x: bool(x.name)), property(lambda x: x._open.bounds[1])
    Commit, Dup = _, Create_dup = lambda self: self, lambda self: self.Create_contiguous(1)

    def Create_contiguous(self, count: int) -> "Datatype":
        return _derived(self._open.repeated(index(count), self.extent), self._open.pair)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> "Datatype":
        return self.Create_hvector(count, blocklength, index(stride) * self.extent)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> "Datatype":
        block = self._open.repeated(index(blocklength), self.extent)
        return _derived(block.repeated(index(count), index(stride)))

    def Create_indexed(self, blocklengths: Any, displacements: Integers) -> "Datatype":
        return self.Create_hindexed(blocklengths, np.asarray(displacements, np.intp) * self.extent)

    def Create_hindexed(self, blocklengths: Any, displacements: Integers) -> "Datatype":
        return _derived(self._open.in_blocks(blocklengths, displacements))

    def Create_indexed_block(self, blocklength: int, displacements: Integers) -> "Datatype":
        return self.Create_indexed(blocklength, displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Integers) -> "Datatype":
        return self.Create_hindexed(blocklength, displacements)

    @staticmethod
    def Create_struct(blocklengths: Any, displacements: Integers, datatypes: Any) -> "Datatype":
        fields = zip(datatypes, blocklengths, displacements, strict=True)
        return _derived(join([kind._open.in_blocks(n, [place]) for kind, n, place in fields]))

    def Create_subarray(self, sizes: Any, subsizes: Any, starts: Any, order: int = ORDER_C) -> Any:
        axes = [[*map(index, axis)] for axis in zip(sizes, subsizes, starts, strict=True)]
        made, stride, offset = self._open, self.extent, self._open.offset
        for size, count, start in reversed(axes) if order == ORDER_C else axes:
            if not 0 <= start <= size - count:
                raise MPIError(ERR_ARG, f"{count} items from {start} on lie outside {size}")
            made, offset = made.repeated(count, stride), offset + start * stride
            stride *= size
        return _derived(replace(made, offset=offset, lb=0, extent=stride))

    def Create_resized(self, lb: int, extent: int) -> "Datatype":
        return _derived(replace(self._open, lb=index(lb), extent=index(extent), alignment=1))


def _derived(typemap: Typemap, pair: Dtype | None = None) -> Datatype:
    return Datatype._of(replace(typemap, name="", code=None, pair=pair))


_BASIC = {
    "?": "C_BOOL=BOOL CXX_BOOL", "b": "SIGNED_CHAR INT8_T=SINT8_T INTEGER1",
    "B": "UNSIGNED_CHAR UINT8_T BYTE PACKED CHAR CHARACTER",
    "h": "SHORT=SIGNED_SHORT INT16_T=SINT16_T INTEGER2", "H": "UNSIGNED_SHORT UINT16_T",
    "i": "INT=SIGNED_INT INT32_T=SINT32_T INTEGER=F_INT INTEGER4 LOGICAL=F_BOOL WCHAR",
    "I": "UNSIGNED=UNSIGNED_INT UINT32_T", "l": "LONG=SIGNED_LONG", "L": "UNSIGNED_LONG",
    "q": "LONG_LONG=SIGNED_LONG_LONG INT64_T=SINT64_T INTEGER8 AINT OFFSET COUNT",
    "Q": "UNSIGNED_LONG_LONG UINT64_T", "e": "FLOAT16_T REAL2", "g": "LONG_DOUBLE",
    "f": "FLOAT REAL=F_FLOAT REAL4 FLOAT32_T",
    "d": "DOUBLE DOUBLE_PRECISION=F_DOUBLE REAL8 FLOAT64_T",
    "F": "C_FLOAT_COMPLEX=C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX=F_COMPLEX=F_FLOAT_COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX=F_DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}  # fmt: skip
"""By numpy's typecode. An array gets the first, and `=` joins the names of a single type."""
_PAIRS = "SHORT_INT INT_INT=TWOINT LONG_INT FLOAT_INT DOUBLE_INT LONG_DOUBLE_INT"
_NULL = "DATATYPE_NULL=BFLOAT16_T=INTEGER16=REAL16=COMPLEX4=COMPLEX32"


def _predefine(names: str, typemap: Typemap | None) -> Datatype:
    typemap = typemap and replace(typemap, name=f"MPI_{names.partition('=')[0]}")
    return next(iter([Datatype._predefine(each, typemap) for each in names.split("=")]))


def _basic(code: str, names: str) -> Datatype:
    one = Typemap(dtype := np.dtype(code), 0, dtype.itemsize, dtype.alignment, code=code)
    return next(iter([_predefine(each, one) for each in names.split()]))


_typedict = {code: _basic(code, names) for code, names in _BASIC.items()}
BYTE, DATATYPE_NULL = PREDEFINED["BYTE"], _predefine(_NULL, None)
for _code, _names in zip("hilfdg", _PAIRS.split(), strict=True):
    _place = np.dtype(f"{_code},i", align=True).fields["f1"][1]  # type: ignore[index]
    _made = join([_typedict[_code]._open, _typedict["i"]._open.in_blocks(1, [_place])])
    _predefine(_names, replace(_made, pair=np.dtype(f"{_code},i")))


def of_dtype(dtype: Dtype) -> Datatype:
    """The datatype of an array that is given without one."""
    code = {"S": "B", "U": "i"}.get(dtype.char, dtype.char)
    if code not in _typedict or not dtype.isnative:
        raise ValueError(f"no basic MPI datatype is {dtype}: give one, as in [array, datatype]")
    return _typedict[code]


def _typecode(datatype: Datatype) -> str | None:
    return datatype._open.code if datatype else None


def _typealign(datatype: Datatype) -> int | None:
    return datatype._open.alignment if _typecode(datatype) else None
