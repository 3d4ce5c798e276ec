"""Plain functions that return coroutines, and so can act at the moment they are called."""

import inspect
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def as_coroutine_function(method: Callable[P, T]) -> Callable[P, T]:
    if sys.version_info >= (3, 12):
        return inspect.markcoroutinefunction(method)
    # In 3.11 the flag is all that `inspect` reads, and the interpreter does not.
    flags = method.__code__.co_flags | inspect.CO_COROUTINE
    method.__code__ = method.__code__.replace(co_flags=flags)
    return method
