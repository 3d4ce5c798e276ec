"""The basic datatypes, and the constructors of derived ones."""

from collections.abc import Sequence
from dataclasses import replace
from operator import index
from typing import Any, Self

import numpy as np

from ringcomm.mpi import constants, typemaps
from ringcomm.mpi.constants import ERR_ARG, ERR_TYPE, ORDER_C
from ringcomm.mpi.errors import MPIError, lacking
from ringcomm.mpi.handles import PREDEFINED, Handle
from ringcomm.mpi.typemaps import Typemap
from ringcomm.support.arrays import Dtype

Integers = Sequence[int]


@lacking("""Create_darray Create_f90_integer Create_f90_real Create_f90_complex Get_value_index
    Get_envelope Get_contents Pack Unpack Pack_size Pack_external Unpack_external
    Pack_external_size Get_attr Set_attr Delete_attr Create_keyval Free_keyval""")
class Datatype(Handle[Typemap]):
    _ERROR = ERR_TYPE

    def Get_size(self) -> int:
        return self._open.size

    def Get_extent(self) -> tuple[int, int]:
        return self._open.lb, self._open.extent

    def Get_true_extent(self) -> tuple[int, int]:
        low, high = self._open.bounds
        return low, high - low

    def Get_name(self) -> str:
        return self._open.name

    def Set_name(self, name: str) -> None:
        self._open.name = name

    def tocode(self) -> str:
        if not (code := _typecode(self)):
            raise ValueError("only a basic datatype has a typecode")
        return code

    size, name, typechar = property(Get_size), property(Get_name, Set_name), property(tocode)
    typestr = property(lambda self: np.dtype(self.tocode()).str[1:])
    lb, extent = property(lambda self: self._open.lb), property(lambda self: self._open.extent)
    ub = property(lambda self: self.lb + self.extent)
    true_lb = property(lambda self: self._open.bounds[0])
    true_ub = property(lambda self: self._open.bounds[1])
    true_extent = property(lambda self: self.true_ub - self.true_lb)
    is_named = property(lambda self: not self._open.recipe)
    combiner = property(lambda self: getattr(constants, f"COMBINER_{self.decode()[1]}"))

    @classmethod
    def fromcode(cls, code: str) -> "Datatype":
        return of_dtype(np.dtype(code))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> "Datatype":
        return cls.fromcode(f"{' ifc'[typeclass]}{size}")

    def Commit(self) -> Self:
        return self

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        """The type that it was made from, the name of the constructor, and its arguments."""
        old, combiner, arguments = self._open.recipe or (self._open, "NAMED", {})
        if combiner == "STRUCT":
            arguments = arguments | {"datatypes": [*map(Datatype, arguments["datatypes"])]}
        return Datatype._of(old), combiner, arguments

    def _derive(self, made: Typemap, combiner: str, **arguments: Any) -> "Datatype":
        pair = made.pair if combiner in ("DUP", "CONTIGUOUS") else None
        recipe = self._state, combiner, arguments
        return Datatype._of(replace(made, name="", pair=pair, recipe=recipe))

    def _run(self, count: int) -> Typemap:
        return self._open.repeated(index(count), self.extent)

    def Dup(self) -> "Datatype":
        return self._derive(self._open, "DUP")

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> "Datatype":
        return self._derive(self._run(count), "CONTIGUOUS", count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> "Datatype":
        made = self._run(blocklength).repeated(index(count), index(stride) * self.extent)
        return self._derive(made, "VECTOR", count=count, blocklength=blocklength, stride=stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> "Datatype":
        made = self._run(blocklength).repeated(index(count), index(stride))
        return self._derive(made, "HVECTOR", count=count, blocklength=blocklength, stride=stride)

    def _indexed(self, combiner: str, unit: int, places: Integers, **lengths: Any) -> "Datatype":
        (counts,) = lengths.values()
        made = self._open.in_blocks(counts, np.asarray(places, np.intp) * unit)
        return self._derive(made, combiner, displacements=list(places), **lengths)

    def Create_indexed(self, blocklengths: Integers, displacements: Integers) -> "Datatype":
        return self._indexed("INDEXED", self.extent, displacements, blocklengths=[*blocklengths])

    def Create_hindexed(self, blocklengths: Integers, displacements: Integers) -> "Datatype":
        return self._indexed("HINDEXED", 1, displacements, blocklengths=[*blocklengths])

    def Create_indexed_block(self, blocklength: int, displacements: Integers) -> "Datatype":
        return self._indexed("INDEXED_BLOCK", self.extent, displacements, blocklength=blocklength)

    def Create_hindexed_block(self, blocklength: int, displacements: Integers) -> "Datatype":
        return self._indexed("HINDEXED_BLOCK", 1, displacements, blocklength=blocklength)

    @classmethod
    def Create_struct(
        cls, blocklengths: Integers, displacements: Integers, datatypes: Sequence["Datatype"]
    ) -> "Datatype":
        fields = zip(datatypes, blocklengths, displacements, strict=True)
        made = typemaps.join([kind._open.in_blocks(n, [place]) for kind, n, place in fields])
        lists = {"blocklengths": [*blocklengths], "displacements": [*displacements]}
        return Datatype()._derive(made, "STRUCT", **lists, datatypes=[*map(Datatype, datatypes)])

    def Create_subarray(
        self, sizes: Integers, subsizes: Integers, starts: Integers, order: int = ORDER_C
    ) -> "Datatype":
        given = {"sizes": [*sizes], "subsizes": [*subsizes], "starts": [*starts]}
        axes = [[*map(index, axis)] for axis in zip(*given.values(), strict=True)]
        made, stride, offset = self._open, self.extent, self._open.offset
        for size, count, start in reversed(axes) if order == ORDER_C else axes:
            if not 0 <= start <= size - count:
                raise MPIError(ERR_ARG, f"the subarray does not lie within its array: {given}")
            made, offset = made.repeated(count, stride), offset + start * stride
            stride *= size
        made = replace(made, offset=offset, lb=0, extent=stride)
        return self._derive(made, "SUBARRAY", **given, order=order)

    def Create_resized(self, lb: int, extent: int) -> "Datatype":
        made = replace(self._open, lb=index(lb), extent=index(extent), alignment=1)
        return self._derive(made, "RESIZED", lb=lb, extent=extent)

    Resized = Create_resized


_BASIC = {
    "?": "C_BOOL=BOOL CXX_BOOL",
    "b": "SIGNED_CHAR INT8_T=SINT8_T INTEGER1",
    "B": "UNSIGNED_CHAR UINT8_T BYTE PACKED CHAR CHARACTER",
    "h": "SHORT=SIGNED_SHORT INT16_T=SINT16_T INTEGER2",
    "H": "UNSIGNED_SHORT UINT16_T",
    "i": "INT=SIGNED_INT INT32_T=SINT32_T INTEGER=F_INT INTEGER4 LOGICAL=F_BOOL WCHAR",
    "I": "UNSIGNED=UNSIGNED_INT UINT32_T",
    "l": "LONG=SIGNED_LONG",
    "L": "UNSIGNED_LONG",
    "q": "LONG_LONG=SIGNED_LONG_LONG INT64_T=SINT64_T INTEGER8 AINT OFFSET COUNT",
    "Q": "UNSIGNED_LONG_LONG UINT64_T",
    "e": "FLOAT16_T REAL2",
    "f": "FLOAT FLOAT32_T REAL=F_FLOAT REAL4",
    "d": "DOUBLE FLOAT64_T DOUBLE_PRECISION=F_DOUBLE REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX=C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX=F_COMPLEX=F_FLOAT_COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX=F_DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}
"""By numpy's typecode. An array gets the first, and `=` joins the names of a single type."""
_PAIRS = "SHORT_INT INT_INT=TWOINT LONG_INT FLOAT_INT DOUBLE_INT LONG_DOUBLE_INT"
_NULL = "DATATYPE_NULL=BFLOAT16_T=INTEGER16=REAL16=COMPLEX4=COMPLEX32"


def _predefine(names: str, typemap: Typemap | None) -> Datatype:
    name = f"MPI_{names.partition('=')[0]}"
    typemap = typemap and replace(typemap, name=name)
    return next(iter([Datatype._predefine(each, typemap) for each in names.split("=")]))


def _basic(code: str, names: str) -> Datatype:
    one = Typemap(dtype := np.dtype(code), 0, dtype.itemsize, dtype.alignment)
    return next(iter([_predefine(each, one) for each in names.split()]))


_typedict = {code: _basic(code, names) for code, names in _BASIC.items()}
BYTE, DATATYPE_NULL = Datatype(PREDEFINED["BYTE"]), _predefine(_NULL, None)
for _code, _names in zip("hilfdg", _PAIRS.split(), strict=True):
    _place = np.dtype(f"{_code},i", align=True).fields["f1"][1]  # type: ignore[index]
    _made = typemaps.join([_typedict[_code]._open, _typedict["i"]._open.in_blocks(1, [_place])])
    _predefine(_names, replace(_made, pair=np.dtype(f"{_code},i")))


def of_dtype(dtype: Dtype) -> Datatype:
    """The datatype of an array that is given without one."""
    code = {"S": "B", "U": "i"}.get(dtype.char, dtype.char)
    if code not in _typedict or not dtype.isnative:
        raise ValueError(f"no basic MPI datatype is {dtype}: give one, as in [array, datatype]")
    return _typedict[code]


def _typecode(datatype: Datatype) -> str | None:
    typemap = datatype._state
    return None if not typemap or typemap.recipe or typemap.pair else typemap.base.char


def _typealign(datatype: Datatype) -> int | None:
    return datatype._open.alignment if _typecode(datatype) else None
