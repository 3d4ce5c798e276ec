"""Reducing scalars, alone or nested in lists and dicts beside arrays.

A Python number has no dtype for the ranks to agree on: a sum is `0` on one rank and `0.5` on the
next. So these *numbers* are gathered, each with its kind, and every rank folds them itself. That is
exact, and every rank sees the same overflow. Other scalars are reduced as 0-d arrays.
"""

import functools
import itertools
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms.selection import select
from ringcomm.engine import (
    SHORT,
    SHORT_SLOT,
    Call,
    Communicator,
    Operation,
    Plan,
    Prepared,
    Signature,
    SlotMemory,
    Steps,
    Traffic,
    digest,
    then,
)
from ringcomm.operations import custom, fused, two_level
from ringcomm.operations.planning import Collective
from ringcomm.reductions import Function, Op, ReduceOp
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array, Layout

NUMBERS = float, int
"""These include `bool` and numpy's float64."""
SCALARS = *NUMBERS, complex, np.generic
CONTAINERS = list, tuple, Mapping
METRICS = *SCALARS, *CONTAINERS

_FLOAT, _INT, _BOOL, _TOO_LARGE = range(4)
_DTYPES = np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.bool_)
_FLOAT_CELL, _INT_CELL = struct.Struct("<dq"), struct.Struct("<qq")
"""A number, and then its kind."""
_LIMIT = 1 << 63
_ADVICE = "does not fit in 64 bits: use floats, or all_reduce_object"
_BYTE = np.dtype(np.uint8)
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
_PLAIN = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX


class _Gathering:
    """The slots' program for a few bytes from each rank, which is quicker than the general one."""

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        assert comm.slots
        self._views = [[slot.data[:nbytes] for slot in side] for side in comm.slots.short_slots]
        others = {rank: nbytes for rank in range(comm.size) if rank != comm.rank}
        self.traffic = Traffic(others, others)

    def run(self, slots: SlotMemory, arrays: Sequence[Any]) -> Steps:
        views: list[Any] = self._views[slots.barrier].copy()
        views[slots.rank][:] = arrays[0]
        views[slots.rank] = arrays[0]  # of two ranks, the other may write there after the barrier
        yield SHORT
        arrays[1].data[:] = b"".join(views)


class _NumbersPlan(Plan):
    """Gathers `count` numbers from each rank, in a call whose data is as `described`."""

    def __init__(
        self,
        comm: Communicator,
        collective: str,
        described: str,
        count: int,
        given: ReduceOp | str | custom.Named,
        root: int | None,
        name: str | None,
        keyed: bool,
    ) -> None:
        op = given if isinstance(given, custom.Named) else reductions.resolve(given)
        self.op = op if isinstance(op, ReduceOp) else None
        self.nbytes, self._step = comm.size * count * _INT_CELL.size, 2 * count
        self.unpack = struct.Struct("<" + "dq" * count * comm.size).unpack
        self._is_scan = collective.endswith("scan")
        self._folded = comm.rank + (collective == "scan") if self._is_scan else comm.size
        is_plain = op in _PLAIN and collective == "all_reduce"
        self.fold_floats = _FOLDS[self.op] if self.op and is_plain else None
        """Set if, when all the numbers are floats, the result is nothing but this fold of them."""
        self._longest = comm.size - (collective == "exscan")
        choice = select("all_gather", comm.topology, self.nbytes, name=name, keyed=keyed)
        each = count * _INT_CELL.size
        build, compile, phases = two_level.executors(Collective(comm, choice, [each] * comm.size))
        if compile and each <= SHORT_SLOT:
            compile = functools.partial(_Gathering, comm, each)
        signature = Signature.of(collective, described, op=op, root=root, algorithm=choice.name)
        super().__init__(comm, signature, build, compile, phases)

    def fold(self, cells: tuple[Any, ...], row: Array, index: int, function: Any) -> Any:
        """The result for each rank's number `index`. `function` is the user's op, if it is one."""
        values: Sequence[Any] = cells[2 * index :: self._step]
        kinds, kind, op = cells[2 * index + 1 :: self._step], _FLOAT, self.op
        if any(kinds):
            values, kind = _promote(values, row.view("<i8")[2 * index :: self._step], kinds)
        if op is None:
            if not self._folded:
                return custom.identity(function)
            return functools.reduce(function, values[: self._folded])
        reductions.reduction(op, _DTYPES[kind])  # refuses an op that has no meaning for them
        if kind == _INT:
            self._check_results(op, values)
        if not self._folded:
            return reductions.identity(op, _DTYPES[kind]).item()
        result = functools.reduce(_FOLDS[op], values[: self._folded])
        if op is ReduceOp.AVG:
            return result / self._folded
        return bool(result) if kind == _BOOL else result

    def _check_results(self, op: ReduceOp, values: Sequence[int]) -> None:
        """Those of all ranks, so that all raise."""
        prefixes = list(itertools.accumulate(values[: self._longest], _FOLDS[op]))
        if not all(-_LIMIT <= n < _LIMIT for n in (prefixes if self._is_scan else prefixes[-1:])):
            raise OverflowError(f"the {op} of the ranks' ints {_ADVICE}")


def _promote(floats: Sequence[float], ints: Array, kinds: Sequence[int]) -> tuple[list[Any], int]:
    """The ranks' numbers as the widest of their kinds, and that kind."""
    if _TOO_LARGE in kinds:
        raise OverflowError(f"the int that rank {kinds.index(_TOO_LARGE)} gave {_ADVICE}")
    if (widest := min(kinds)) != _FLOAT:
        return (ints.astype(bool) if widest == _BOOL else ints).tolist(), widest
    cells = zip(floats, ints.tolist(), kinds, strict=True)
    return [float(n) if kind else x for x, n, kind in cells], _FLOAT


def _pack(number: float) -> bytes:
    if isinstance(number, float):
        return _FLOAT_CELL.pack(number, _FLOAT)
    if not -_LIMIT <= number < _LIMIT:
        return _INT_CELL.pack(0, _TOO_LARGE)
    return _INT_CELL.pack(number, _BOOL if isinstance(number, bool) else _INT)


def _describe(collective: str, op: Op) -> ReduceOp | custom.Named:
    described = custom.describe(op)
    if collective == "exscan" and isinstance(described, custom.Named):
        custom.identity(op)
    return described


def of_number(
    comm: Communicator,
    x: float,
    collective: str,
    op: Op,
    root: int | None,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[Any]:
    given = op if type(op) is str else _describe(collective, op)
    plan = comm.plans[
        _NumbersPlan, collective, "number", 1, given, root, algorithm, key is not None
    ]
    row = np.empty(plan.nbytes, _BYTE)

    def finish(_: None) -> Any:
        cells = plan.unpack(row)
        if plan.fold_floats and not any(cells[1::2]):
            result = functools.reduce(plan.fold_floats, cells[::2])
            return result if type(x) is float else _like(x, result)
        result = plan.fold(cells, row, 0, op)
        return _like(x, result) if root is None or root == comm.rank else None

    return then((plan, (np.frombuffer(_pack(x), _BYTE), row), None, key, timeout), finish)


def prepare(
    comm: Communicator,
    x: Any,
    again: Operation,
    collective: str,
    op: Op,
    root: int | None,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[Any]:
    """`x` is a scalar or a container, and `again` prepares the same collective for its arrays.

    The numbers go first, which also compares the ranks' calls. The arrays are further phases.
    """
    if isinstance(x, NUMBERS):
        return of_number(comm, x, collective, op, root, algorithm, key, timeout)
    of_arrays = functools.partial(again, comm, algorithm=algorithm, key=key, timeout=timeout)
    if isinstance(x, SCALARS):
        return then(of_arrays(np.array(x)), functools.partial(_like, x))
    leaves: list[Any] = []
    described, given = _flatten(x, leaves, 0), _describe(collective, op)
    numbers = [leaf for leaf in leaves if isinstance(leaf, NUMBERS)]
    others = [leaf for leaf in leaves if not isinstance(leaf, NUMBERS)]
    others = [np.array(leaf) if isinstance(leaf, SCALARS) else leaf for leaf in others]
    if others and isinstance(given, custom.Named):
        raise ValueError("a custom op takes one array, or else only Python's numbers")
    together = collective == "all_reduce" and bool(others)
    if root == comm.rank and fused.find_tied(views := [arrays.view(each) for each in others]):
        parts = [of_arrays(view.copy(), out=each) for view, each in zip(views, others, strict=True)]
    else:
        parts = [of_arrays(others)] if together else [of_arrays(each) for each in others]
    if parts:  # they have the algorithm and the options, which the ranks must agree in too
        options = digest(str([part[0].signature.fingerprint for part in parts]))
        described, algorithm = f"{described} #{options:x}", None
    description = described, len(numbers) or 1, given, root, algorithm, key is not None
    plan = comm.plans[_NumbersPlan, collective, *description]
    row = np.empty(plan.nbytes, _BYTE)
    gathered = np.frombuffer(b"".join(map(_pack, numbers or [0])), _BYTE), row

    async def work(call: Call) -> Any:
        await call.run(plan, gathered)
        results = [await call.perform(part) for part in parts]
        return results[0] if together else results

    def finish(results: list[Any]) -> Any:
        cells, reduced = plan.unpack(row), iter(results)
        folded = iter([plan.fold(cells, row, index, op) for index in range(len(numbers))])
        new = (
            _like(each, next(folded if isinstance(each, NUMBERS) else reduced)) for each in leaves
        )
        return _rebuild(x, new) if root in (None, comm.rank) else None

    return then((plan, work if parts else gathered, [], key, timeout), finish)


def _like(leaf: Any, result: Any) -> Any:
    """`result` as the kind of thing that `leaf` is."""
    if type(leaf) is np.float64:
        return np.float64(result)
    if isinstance(leaf, NUMBERS) or result is None or not isinstance(leaf, SCALARS):
        return result
    return result[()] if isinstance(leaf, np.generic) else result.item()


def _flatten(x: Any, leaves: list[Any], depth: int) -> str:
    """Add what `x` holds to `leaves`, and describe it. Keys are sorted, so that all ranks agree."""
    if not isinstance(x, CONTAINERS):
        leaves.append(x)
        if isinstance(x, NUMBERS):
            return "number"
        array = arrays.view(np.array(x) if isinstance(x, SCALARS) else x)
        return str(Layout(array.dtype.newbyteorder("="), array.shape))
    if depth > limits.NESTING:
        raise ValueError(f"x nests more than {limits.NESTING} deep, or contains itself")
    if isinstance(x, Mapping):
        items = (
            f"{name!r}: {_flatten(x[name], leaves, depth + 1)}" for name in sorted(x, key=repr)
        )
        return f"{{{', '.join(items)}}}"
    return f"[{', '.join(_flatten(item, leaves, depth + 1) for item in x)}]"


def _rebuild(x: Any, leaves: Iterator[Any]) -> Any:
    """New containers like those of `x`, which hold `leaves`."""
    if isinstance(x, Mapping):
        new = {name: _rebuild(x[name], leaves) for name in sorted(x, key=repr)}
        return {name: new[name] for name in x}
    if not isinstance(x, list | tuple):
        return next(leaves)
    items = [_rebuild(item, leaves) for item in x]
    return items if isinstance(x, list) else getattr(x, "_make", tuple)(items)


def is_flat(x: Any) -> bool:
    """Whether `x` is an array, or a container of nothing but arrays."""
    if not isinstance(x, CONTAINERS):
        return not isinstance(x, SCALARS)
    return not any(
        isinstance(item, METRICS) for item in (x.values() if isinstance(x, Mapping) else x)
    )
