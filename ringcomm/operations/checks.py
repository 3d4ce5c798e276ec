"""Checking the arguments that many operations have."""

import operator
from collections.abc import Mapping, Sequence, ValuesView
from typing import Any

import numpy as np

from ringcomm.engine import Communicator, Plan, check_timeout
from ringcomm.support import arrays
from ringcomm.support.arrays import Array, Layout


def check_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def check_rank(comm: Communicator, name: str, rank: Any) -> int:
    if type(rank) is int and rank in comm.all_ranks:
        return rank
    if not 0 <= (checked := check_integer(name, rank)) < comm.size:
        raise ValueError(f"{name}={rank} is not a rank of this group of {comm.size}")
    return checked


def check_out(out: Any, dtype: arrays.Dtype, shape: arrays.Shape, x: Any = None) -> Array:
    """If `out` takes the place of `x`, element by element, their labels must not differ."""
    target = arrays.view(out, writable=True)
    if target is not out and (own := arrays.labels(out)) and own != (arrays.labels(x) or own):
        raise ValueError(f"out has {own}, but the result has {arrays.labels(x)}")
    if target.shape != shape or target.dtype != dtype:
        given, needed = Layout.of(target), Layout(dtype, shape)
        if str(given) != str(needed):
            raise ValueError(f"out is {given}, but the result is {needed}")
    return target


def one_each(comm: Communicator, name: str, pieces: Any) -> list[Any]:
    """The entries of a list, a tuple or an array that has one for each rank."""
    if type(pieces) is list and len(pieces) == comm.size:
        return pieces
    is_sequence = isinstance(pieces, Sequence | np.ndarray | ValuesView) or arrays.is_tensor(pieces)
    if isinstance(pieces, str | bytes) or not (is_sequence or _iterates_by_row(pieces)):
        kind = type(pieces).__name__
        raise TypeError(f"{name} must be a list with an entry for each rank, not a {kind}")
    if len(pieces) != comm.size:
        raise ValueError(f"{name} has {len(pieces)} entries for {comm.size} ranks")
    if isinstance(pieces, np.ndarray) and not (pieces.dtype.hasobject and pieces.ndim == 1):
        return [pieces[rank, ...] for rank in range(comm.size)]
    return list(pieces)


def _iterates_by_row(pieces: Any) -> bool:
    """Another library's array does. A table gives its columns, and a set has no order."""
    return (
        hasattr(pieces, "__array__")
        and hasattr(pieces, "__len__")
        and not (hasattr(pieces, "columns") or isinstance(pieces, Mapping))
    )


def are_apart(one: Array, other: Array) -> bool:
    """Whether two arrays surely share no memory. Two that own theirs need no closer look."""
    if one.base is None and other.base is None:
        return one is not other
    return not np.may_share_memory(one, other)


def check_options(key: object, timeout: object) -> None:
    if timeout is not None:
        check_timeout(timeout)
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, not {type(key).__name__}")


def with_labels(plan: Plan, *given: Any) -> Plan:
    """For a call that combines or overwrites `given` by position, so their labels must agree."""
    labels = [type(each) is not np.ndarray and arrays.labels(each) for each in given]
    if not any(labels):
        return plan
    return plan.signed(plan.signature.adding(f"with {'; '.join(x or 'none' for x in labels)}"))
