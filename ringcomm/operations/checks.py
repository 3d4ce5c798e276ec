"""Checking the arguments that many operations have."""

import operator
from typing import Any

from ringcomm.engine import Communicator
from ringcomm.support import arrays
from ringcomm.support.arrays import Array, Layout


def check_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def check_rank(comm: Communicator, name: str, rank: Any) -> int:
    checked = rank if type(rank) is int else check_integer(name, rank)
    if not 0 <= checked < comm.size:
        raise ValueError(f"{name}={rank} is not a rank of this group of {comm.size}")
    return checked


def check_out(out: Any, dtype: arrays.Dtype, shape: arrays.Shape) -> Array:
    target = arrays.view(out, writable=True)
    if target.shape != shape or target.dtype != dtype:
        given, needed = Layout.of(target), Layout(dtype, shape)
        if str(given) != str(needed):
            raise ValueError(f"out is {given}, but the result is {needed}")
    return target
