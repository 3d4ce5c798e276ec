"""torch's short forms of a group's methods, and its keywords, turned into the one full form.

In the full form every argument is positional, the tensors are in lists, and the last argument is
an options object. `allreduce(x, op=MAX)` is short for `allreduce([x], options)`.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, get_args, get_origin

import torch.distributed as dist
from torch import Tensor

_SYNONYMS = {
    "output": "outputs output_tensor output_tensors output_lists outputTensor",
    "input": "inputs input_tensor input_tensors input_list inputTensor tensor tensors",
    "received": "output_split_sizes",
    "sent": "input_split_sizes",
    "dst": "dstRank",
    "src": "srcRank",
}
_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
"""For each argument of the short forms, the field of the options that it sets."""


class Overloads:
    """The forms of one method. Its annotations describe the full one."""

    def __init__(self, method: Callable[..., Any]) -> None:
        _, *parameters = inspect.signature(method).parameters.values()
        self.count, self.last = len(parameters), parameters[-1].annotation
        self.first = get_origin(parameters[0].annotation) or parameters[0].annotation
        """A call is in the full form if it has `count` arguments, from a `first` to a `last`."""
        self._method = method.__name__.strip("_")
        self._depths = {
            _NAMES.get(each.name, each.name): _depth_of_type(each.annotation)
            for each in parameters
            if each.name != "opts"
        }

    def full_form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        names = [*self._depths, *map(_name_of, args[len(self._depths) :])]
        given = dict(zip(names, args, strict=False))
        given |= {_NAMES.get(name, name): value for name, value in kwargs.items()}
        if len(given) != len(args) + len(kwargs):
            raise TypeError(f"{self._method}() got an argument twice")
        if "tag" in self._depths:
            given.setdefault("tag", 0)
        if missing := self._depths.keys() - given.keys():
            raise TypeError(f"{self._method}() is missing its {min(missing)}")
        full = [_nested(given.pop(name), depth) for name, depth in self._depths.items()]
        if len(full) < self.count:
            full.append(given.pop("opts", None) or self.last())
        for name, value in given.items():
            if not hasattr(full[-1], _FIELDS.get(name, "")):
                raise TypeError(f"{self._method}() takes no {name}")
            if value is not None:
                setattr(full[-1], _FIELDS[name], value)
        return tuple(full)


def _name_of(option: Any) -> str:
    """The positional options of a short form all differ in type."""
    if isinstance(option, timedelta | None):
        return "timeout"
    if isinstance(option, dist.ReduceOp):
        return "op"
    return "opts" if hasattr(option, "timeout") else "root"


def _depth_of_type(kind: Any) -> int:
    """In how many lists it holds its tensors. It is 0 for a type that holds none."""
    if get_origin(kind) is not list or get_args(kind) == (int,):
        return 0
    return 1 + _depth_of_type(get_args(kind)[0])


def _nested(value: Any, depth: int) -> Any:
    """`value`, with lists around it until its tensors lie at `depth`."""
    if not depth:
        return value
    if isinstance(value, Tensor):
        return [_nested(value, depth - 1)]
    value = list(value)
    return [value] if depth == 2 and value and isinstance(value[0], Tensor) else value
