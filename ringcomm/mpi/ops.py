"""The operators of reductions, on buffers and on objects."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ringcomm.mpi import buffers
from ringcomm.mpi.buffers import buffer
from ringcomm.mpi.constants import ERR_OP
from ringcomm.mpi.datatypes import Datatype
from ringcomm.mpi.handles import Handle, MPIError, getter
from ringcomm.support.arrays import Array

Function = Callable[[Any, Any], Any]


class Operator(NamedTuple):
    name: str
    on_objects: Function
    on_rows: Callable[[Datatype, Array, Array], Array]
    kinds: str | None = None  # of the dtypes that a built-in operator takes; `p` is a pair
    native: str | None = None  # the name of ringcomm's own operator that does the same
    commutes: bool = True


class Op(Handle[Operator]):
    _ERROR = ERR_OP
    Is_commutative, is_commutative = getter(lambda self: self._open.commutes)

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        name, on_rows = getattr(function, "__name__", "function"), partial(_by_user, function)
        return cls._of(Operator(name, lambda a, b: function(a, b, None), on_rows, commutes=commute))

    def __call__(self, x: Any, y: Any) -> Any:
        return self._open.on_objects(x, y)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        source, target = buffers.outgoing(inbuf), buffers.region(inoutbuf)
        row, datatype = target.pack(), buffers.datatype_of(inbuf)
        if (source.dtype, len(source)) != (row.dtype, len(row)):
            raise ValueError("the two buffers differ in their datatypes or counts")
        self._for_engine(source, inbuf)
        target.unpack(self._open.on_rows(datatype, source, row))

    def _for_engine(self, row: Array, spec: Any) -> Any:
        """What ringcomm's reductions take as `op`, for the `row` of the buffer `spec`."""
        name, _, on_rows, kinds, native, _ = self._open
        kind = row.dtype.kind
        if native and kinds and kind in kinds and (spec is row or kind != "u"):
            return native
        typemap = (datatype := buffers.datatype_of(spec))._open
        if kinds is not None:
            if ("p" if typemap.pair else "?" if typemap.is_mixed else kind) not in kinds:
                text = f"MPI.{name} is not defined on {typemap.name or 'this datatype'}"
                raise MPIError(ERR_OP, text)
            if native or (kind == "b" and (native := _ON_BOOLS[name])):
                return native
        function: Any = partial(on_rows, datatype)
        function.__name__, function.identity = name, 0  # `Exscan` never uses the identity
        return function


def _by_user(function: Callable[..., Any], datatype: Datatype, a: Array, b: Array) -> Array:
    """The function sees its operands laid out as the datatype says, and overwrites the second."""
    typemap = datatype._open
    count = len(a) // (typemap.length or 1)
    nbytes = max(count * typemap.extent, typemap.repeated(count, typemap.extent).bounds[1])
    memories = buffer.allocate(nbytes), buffer.allocate(nbytes)
    regions = [buffers.select(memory, typemap, 0, count) for memory in memories]
    regions[0].unpack(a)
    regions[1].unpack(b)
    function(*memories, datatype)
    return regions[1].pack()


def _elementwise(name: str, function: Function, ufunc: Any, kinds: str, native: Any = None) -> Op:
    made = Operator(name, function, lambda _, a, b: np.asarray(ufunc(a, b), a.dtype), kinds, native)
    return Op._predefine(name, made)


def _located(name: str, beats: Function) -> Op:
    """Of equal values, the one with the lower index wins."""

    def on_objects(a: Any, b: Any) -> tuple[Any, Any]:
        (x, i), (y, j) = a, b
        return (x, i) if beats(x, y) else (y, j) if beats(y, x) or j < i else (x, i)

    def on_rows(datatype: Datatype, a: Array, b: Array) -> Array:
        pair: Any = datatype._open.pair
        x, y = a.view(pair), b.view(pair)
        takes_second = beats(y["f0"], x["f0"]) | ((y["f0"] == x["f0"]) & (y["f1"] < x["f1"]))
        chosen: Array = np.where(takes_second, y, x)
        return chosen.view(a.dtype)

    return Op._predefine(name, Operator(name, on_objects, on_rows, "p"))


_ON_BOOLS = {"LAND": "band", "LOR": "bor", "LXOR": "bxor"}
SUM = _elementwise("SUM", operator.add, np.add, "iufc", "sum")
_elementwise("PROD", operator.mul, np.multiply, "iufc", "product")
_elementwise("MAX", max, np.maximum, "iuf", "max")
_elementwise("MIN", min, np.minimum, "iuf", "min")
_elementwise("BAND", operator.and_, np.bitwise_and, "biu", "band")
_elementwise("BOR", operator.or_, np.bitwise_or, "biu", "bor")
_elementwise("BXOR", operator.xor, np.bitwise_xor, "biu", "bxor")
_elementwise("LAND", lambda a, b: bool(a and b), np.logical_and, "biu")
_elementwise("LOR", lambda a, b: bool(a or b), np.logical_or, "biu")
_elementwise("LXOR", lambda a, b: bool(a) != bool(b), np.logical_xor, "biu")
_elementwise("REPLACE", lambda a, b: b, None, "")
_elementwise("NO_OP", lambda a, b: a, None, "")
_located("MINLOC", operator.lt)
_located("MAXLOC", operator.gt)
Op._predefine("OP_NULL")
