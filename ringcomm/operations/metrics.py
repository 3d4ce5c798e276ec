"""Reducing and gathering scalars, alone or nested in lists and dicts beside arrays.

A Python number has no dtype for the ranks to agree on: a sum is `0` on one rank, and `0.5` or a
numpy scalar on the next. So these *numbers* are gathered, each with its kind, and every rank folds
them itself. Every rank then sees the same overflow. Other scalars are reduced as 0-d arrays.
"""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms.selection import select
from ringcomm.engine import Call, Communicator, Plan, Prepared, Signature, digest
from ringcomm.operations import custom, two_level
from ringcomm.operations.checks import with_labels
from ringcomm.operations.containers import CONTAINERS, flatten, rebuild
from ringcomm.operations.planning import Collective
from ringcomm.reductions import Function, Op, ReduceOp
from ringcomm.support import arrays, overlap
from ringcomm.support.arrays import Array, Layout

_INTEGERS = {np.dtype(code).type for code in np.typecodes["AllInteger"]}
NUMBERS: tuple[type, ...] = float, int, np.bool_, *_INTEGERS, np.float32, np.float16
"""These include `bool` and numpy's float64, but not its timedelta."""
SCALARS: tuple[type, ...] = *NUMBERS, complex, np.generic
METRICS: tuple[type, ...] = *SCALARS, *CONTAINERS

_FLOAT, _SINGLE, _HALF, _UNSIGNED, _INT, _BOOL, _TOO_LARGE = range(7)
"""The kinds, widest first. Only a numpy integer from 2**63 on is `_UNSIGNED`."""
_DTYPES = tuple(map(np.dtype, (np.float64, np.float32, np.float16, np.uint64, np.int64, np.bool_)))
_FLOAT_CELL, _INT_CELL = struct.Struct("=dq"), struct.Struct("=qq")
"""A number, and then its kind."""
_CELL, _LIMIT = _INT_CELL.size, 1 << 63
_TYPE = _CELL - 2
"""A spare byte of the kind. In a gather it names a numpy integer's type, which the result keeps."""
_ADVICE = "does not fit in 64 bits: use floats, or all_reduce_object"
_SEQUENCES = list, tuple
_BYTE, _NDARRAY = np.dtype(np.uint8), np.ndarray
_Cells = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The gathered words, as floats and as integers."""
_FOLDS: dict[ReduceOp, Function] = {
    ReduceOp.SUM: operator.add,
    ReduceOp.AVG: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: lambda a, b: a if a <= b or a != a else b,  # NaN propagates, as in arrays
    ReduceOp.MAX: lambda a, b: a if a >= b or a != a else b,
    ReduceOp.BAND: operator.and_,
    ReduceOp.BOR: operator.or_,
    ReduceOp.BXOR: operator.xor,
}
_COUNTING = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.AVG


class _Numbers:
    """Gathers `count` numbers from each rank, for a `collective` that then works on them."""

    def __init__(
        self,
        comm: Communicator,
        collective: str,
        count: int,
        given: ReduceOp | str | custom.Named | None,
        root: int | None,
        name: str | None,
        keyed: bool,
    ) -> None:
        op = (
            given if given is None or isinstance(given, custom.Named) else reductions.resolve(given)
        )
        self.op = op if isinstance(op, ReduceOp) else None
        self.has_result = root in (None, comm.rank)
        self.nbytes, self._step = comm.size * count * _CELL, 2 * count
        self._as_floats = struct.Struct(f"={self.nbytes // 8}d").unpack
        self._as_ints = struct.Struct(f"={self.nbytes // 8}q").unpack
        self._is_scan = collective.endswith("scan")
        self._folded = comm.rank + (collective == "scan") if self._is_scan else comm.size
        self._longest = comm.size - (collective == "exscan")
        self._fold = _FOLDS[self.op] if self.op else None
        is_plain = self.op in (*_COUNTING[:2], ReduceOp.MIN, ReduceOp.MAX) and not self._is_scan
        self._fold_plainly = self._fold if is_plain else None
        """Set if the result of floats or of ints is nothing but this fold of them."""
        choice = select("all_gather", comm.topology, self.nbytes, name=name, keyed=keyed)
        self._sign = functools.partial(
            Signature.of, collective, op=op, root=root, algorithm=choice.name
        )
        whole = Collective(choice, (count * _CELL,) * comm.size)
        self.plan = two_level.plan(comm, self._sign("number"), whole)
        self._signed = functools.lru_cache(8)(self._plan_for)

    def plan_for(self, described: str) -> Plan:
        """That of a container, which the ranks must agree on."""
        return (self._signed if len(described) < 1000 else self._plan_for)(described)

    def _plan_for(self, described: str) -> Plan:
        return self.plan.signed(self._sign(described))

    def read(self, row: Array) -> _Cells:
        return self._as_floats(data := row.tobytes()), self._as_ints(data)

    def values(self, cells: _Cells, index: int = 0) -> tuple[Sequence[Any], int]:
        """Each rank's number `index` as the widest of their kinds, and that kind."""
        (floats, ints), start, step = cells, 2 * index, self._step
        if not any(kinds := ints[start + 1 :: step]):
            return floats[start::step], _FLOAT
        if (widest := min(kinds)) == max(kinds) == _INT:
            return ints[start::step], _INT
        if _TOO_LARGE in kinds:
            raise OverflowError(f"the int that rank {kinds.index(_TOO_LARGE)} gave {_ADVICE}")
        mixed = zip(floats[start::step], ints[start::step], kinds, strict=True)
        exact = [
            x if kind <= _HALF else n % (2 * _LIMIT) if kind == _UNSIGNED else n
            for x, n, kind in mixed
        ]
        return [*map((float, float, float, int, int, bool)[widest], exact)], widest

    def fold(self, cells: _Cells, index: int, leaf: Any, function: Any) -> Any:
        """The result for `leaf`, this rank's number `index`. `function` may be the user's op."""
        (values, kind), op = self.values(cells, index), self.op
        if kind == _FLOAT and self._fold_plainly:
            result = functools.reduce(self._fold_plainly, values)
        elif kind == _INT and self._fold_plainly:
            if not -_LIMIT <= (result := functools.reduce(self._fold_plainly, values)) < _LIMIT:
                raise OverflowError(f"the {op} of the ranks' ints {_ADVICE}")
        elif op is None or self._fold is None:
            values = values[: self._folded]
            values = [*map(_DTYPES[kind].type, values)] if kind in (_SINGLE, _HALF) else values
            result = functools.reduce(function, values) if values else custom.identity(function)
        else:
            kind = _INT if kind == _BOOL and op in _COUNTING else kind
            reductions.reduction(op, _DTYPES[kind])  # refuses an op that has no meaning for them
            if kind > _HALF:
                self._check_results(self._fold, values, kind == _UNSIGNED)
            if not self._folded:
                result = reductions.identity(op, _DTYPES[kind]).item()
            elif kind in (_SINGLE, _HALF):
                with np.errstate(all="ignore"):  # as arrays are: in float32, and rounded once
                    total = functools.reduce(self._fold, np.array(values[: self._folded], "f4"))
                    total = total / np.float32(self._folded if op is ReduceOp.AVG else 1)
                    result = _DTYPES[kind].type(total).item()
            else:
                result = functools.reduce(self._fold, values[: self._folded])
                result = result / self._folded if op is ReduceOp.AVG else result
                result = int(result) if kind == _INT else result
        is_plain = type(leaf) is float or type(leaf) is int
        return result if is_plain else _like_number(leaf, result, kind)

    def _check_results(self, fold: Function, values: Sequence[int], is_unsigned: bool) -> None:
        """Those of all ranks, so that all raise."""
        prefixes = list(itertools.accumulate(values[: self._longest], fold))
        for result in prefixes if self._is_scan else prefixes[-1:]:
            if not -_LIMIT <= result < _LIMIT << is_unsigned:
                raise OverflowError(f"the {self.op} of the ranks' ints {_ADVICE}")


def _like_number(leaf: Any, result: Any, kind: int) -> Any:
    """For numpy's scalar, `result` as another: of the type of `leaf`, if that can hold it."""
    if not isinstance(leaf, np.generic):
        return result
    if kind <= _HALF and isinstance(result, int | float):
        return _DTYPES[kind].type(result)
    if isinstance(leaf, np.integer) and type(result) is int:
        limits = np.iinfo(leaf.dtype)
        if limits.min <= result <= limits.max:
            return type(leaf)(result)
    return np.array(result)[()] if isinstance(result, int | float) else result


def _pack(number: Any) -> bytes:
    if isinstance(number, float):
        return _FLOAT_CELL.pack(number, _FLOAT)
    if type(number) is not int and isinstance(number, np.floating):
        return _FLOAT_CELL.pack(number, _SINGLE if type(number) is np.float32 else _HALF)
    if -_LIMIT <= (value := int(number)) < _LIMIT:
        return _INT_CELL.pack(value, _BOOL if isinstance(number, bool | np.bool_) else _INT)
    if isinstance(number, np.integer):
        return _INT_CELL.pack(value - 2 * _LIMIT, _UNSIGNED)
    return _INT_CELL.pack(0, _TOO_LARGE)


def _describe_op(collective: str, op: Op) -> ReduceOp | custom.Named:
    described = custom.describe(op)
    if collective == "exscan" and isinstance(described, custom.Named):
        custom.identity(op)
    return described


def of_number(
    comm: Communicator,
    keyed: bool,
    x: Any,
    collective: str,
    op: Op,
    root: int | None,
    algorithm: str | None,
) -> Prepared[Any]:
    given = op if type(op) is str and collective != "exscan" else _describe_op(collective, op)
    numbers: _Numbers = comm.plans[_Numbers, collective, 1, given, root, algorithm, keyed]

    def finish(row: Array) -> Any:
        result = numbers.fold(numbers.read(row), 0, x, op)
        return result if numbers.has_result else None

    row = np.empty(numbers.nbytes, _BYTE)
    return numbers.plan, (np.frombuffer(_pack(x), _BYTE), row), row, finish


def gather_number(
    comm: Communicator,
    keyed: bool,
    x: Any,
    collective: str,
    root: int | None,
    out: Any,
    name: str | None,
) -> Prepared[Any]:
    target = None if out is None else arrays.view(out, writable=True)
    if target is not None and target.shape != (comm.size,):
        raise ValueError(f"out is {Layout.of(target)}, but the result has shape ({comm.size},)")
    numbers: _Numbers = comm.plans[_Numbers, collective, 1, None, root, name, keyed]

    def finish(row: Array) -> Any:
        if types := set(row.data[_TYPE::_CELL]) - {0}:
            row = row.copy()
            row[_TYPE::_CELL] = 0
        values, kind = numbers.values(numbers.read(row))
        result = np.array(values, _DTYPES[kind])
        if len(types) == 1 and kind > _HALF:
            narrow = result.astype(chr(types.pop()))
            result = narrow if narrow.tolist() == [*values] else result
        if target is None:
            return result if numbers.has_result else None
        if target.dtype.kind in "iu" and kind > _HALF:
            target[...] = values  # which refuses an int that does not fit
        else:
            np.copyto(target, result, "same_kind")
        return out

    row, cell = np.empty(numbers.nbytes, _BYTE), bytearray(_pack(x))
    if isinstance(x, np.integer):
        cell[_TYPE] = ord(np.dtype(x.dtype.str).char)
    return numbers.plan, (np.frombuffer(cell, _BYTE), row), row, finish


def prepare(
    comm: Communicator,
    keyed: bool,
    x: Any,
    of_arrays: Callable[[Any, Any], Prepared[Any]],
    collective: str,
    op: Op,
    root: int | None,
    algorithm: str | None,
) -> Prepared[Any]:
    """`x` is a scalar or a container. `of_arrays(x, out)` prepares the same call for its arrays.

    The numbers go first, which also compares the ranks' calls. The arrays are further phases.
    """
    if not isinstance(x, CONTAINERS):
        if isinstance(x, NUMBERS):
            return of_number(comm, keyed, x, collective, op, root, algorithm)
        return *of_arrays(np.array(x), None)[:3], functools.partial(_like_scalar, x)
    leaves: list[Any] = []
    described, skeleton = flatten(x, leaves, _describe)
    given = op if type(op) is str and collective != "exscan" else _describe_op(collective, op)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, NUMBERS)]
    parts: list[Prepared[Any]] = []
    others = (
        [n for n, leaf in enumerate(leaves) if not isinstance(leaf, NUMBERS)]
        if len(places) < len(leaves)
        else []
    )
    if others:
        if isinstance(given, custom.Named):
            raise ValueError("a custom op takes one array, or else only Python's numbers")
        items = [
            np.array(leaves[n]) if isinstance(leaves[n], SCALARS) else leaves[n] for n in others
        ]
        parts = _prepare_arrays(items, of_arrays, collective, root == comm.rank)
        # They have the algorithm and the options, which the ranks must agree in too.
        options = digest(str([part[0].signature.fingerprint for part in parts]))
        described, algorithm = f"{described} #{options:x}", None
    count = 1 << (len(places) - 1).bit_length() if places else 1  # so that lengths share plans
    numbers: _Numbers = comm.plans[_Numbers, collective, count, given, root, algorithm, keyed]
    plan, row = numbers.plan_for(described), np.empty(numbers.nbytes, _BYTE)
    mine = b"".join([_pack(leaves[place]) for place in places]).ljust(count * _CELL, b"\0")
    gathered = np.frombuffer(mine, _BYTE), row

    def finish(reduced: Any) -> Any:
        results, cells = leaves.copy(), numbers.read(row)
        for index, place in enumerate(places):
            results[place] = numbers.fold(cells, index, leaves[place], op)
        for place, result in zip(others, reduced, strict=True):
            results[place] = _like_scalar(leaves[place], result)
        return rebuild(skeleton, results) if numbers.has_result else None

    if not parts:
        return plan, gathered, (), finish

    async def work(call: Call) -> Any:
        await plan.run(call, gathered)
        results = [await call.perform(part) for part in parts]
        return results[0] if collective == "all_reduce" else results

    return plan.composed, work, None, finish


def _prepare_arrays(
    items: list[Any], of_arrays: Callable[[Any, Any], Prepared[Any]], collective: str, is_root: bool
) -> list[Prepared[Any]]:
    if collective == "all_reduce":
        return [of_arrays(items, None)]
    if is_root and overlap.overlapping(views := [arrays.view(each) for each in items]):
        parts = [of_arrays(view.copy(), each) for view, each in zip(views, items, strict=True)]
        return [(with_labels(p[0], x), *p[1:]) for p, x in zip(parts, items, strict=True)]
    return [of_arrays(each, None) for each in items]


def _like_scalar(leaf: Any, result: Any) -> Any:
    """`result` as the kind of thing that `leaf` is."""
    if result is None or not isinstance(leaf, SCALARS):
        return result
    return result[()] if isinstance(leaf, np.generic) else result.item()


def _describe(leaf: Any) -> str:
    if isinstance(leaf, NUMBERS):
        return "number"
    array = arrays.view(np.array(leaf) if isinstance(leaf, SCALARS) else leaf)
    text, labels = str(Layout(array.dtype.newbyteorder("="), array.shape)), arrays.labels(leaf)
    return f"{text} with {labels}" if labels else text


def is_flat(x: Any) -> bool:
    """Whether `x` is an array, or a container of nothing but arrays."""
    if not isinstance(x, CONTAINERS):
        return not isinstance(x, SCALARS)
    for item in x if isinstance(x, _SEQUENCES) else x.values():
        if type(item) is not _NDARRAY and isinstance(item, METRICS):
            return False
    return True
