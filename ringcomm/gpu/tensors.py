"""Finding the GPU tensors among a call's arguments, and seeing them as flat memory."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from ringcomm.gpu import hardware
from ringcomm.support import arrays, limits, overlap, plain_arrays
from ringcomm.support.arrays import Array, Layout

_CONTAINERS = list, tuple, Mapping


def on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and hardware.current.holds(value)


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """What lies in nested lists, tuples and dicts."""
    if not isinstance(value, _CONTAINERS):
        yield value
    elif depth > limits.NESTING:
        raise ValueError(f"the object nests more than {limits.NESTING} deep, or contains itself")
    else:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item, depth + 1)


def replace(
    value: Any, function: Callable[[Any], Any], kind: Callable[[Any], bool] = on_gpu
) -> Any:
    """A copy of nested containers, with `function` applied to the leaves of that `kind`.

    The containers keep their types, since an object must arrive as it was sent.
    """
    if not isinstance(value, _CONTAINERS):
        return function(value) if kind(value) else value
    if isinstance(value, tuple):
        items = [replace(item, function, kind) for item in value]
        is_same = all(map(operator.is_, items, value))
        return value if is_same else getattr(type(value), "_make", tuple)(items)
    new = copy.copy(value) if isinstance(value, list | dict) else {}
    for key, item in enumerate(value) if isinstance(value, list) else value.items():
        new[key] = replace(item, function, kind)
    return new


@cache
def torch_dtype(dtype: arrays.Dtype) -> torch.dtype:
    found: torch.dtype = arrays.to_tensor(np.empty(0, dtype)).dtype
    return found


def layout_of(tensor: Tensor) -> Layout:
    if tensor.layout != torch.strided:
        raise TypeError(f"expected a dense tensor, not {tensor.layout} on {tensor.device}")
    if tensor.is_nested:
        raise TypeError("a nested tensor would lose its shapes: pass its unbind() as a list")
    if type(tensor) not in (Tensor, Parameter):
        plain_arrays.check_subclass(tensor, "x.as_subclass(torch.Tensor)")
    return Layout(arrays.numpy_type(tensor.dtype), tuple(tensor.shape))


def describe(tensor: Tensor) -> Array:
    """An array of `tensor`'s dtype and shape with room for one element, to prepare a call with.

    torch refuses to write to an expanded tensor, so the array for one is read-only.
    """
    dtype, shape = layout_of(tensor)
    array: Array = np.ndarray(
        shape, dtype, overlap.NoMemory(dtype.itemsize), strides=[0] * len(shape)
    )
    array.flags.writeable = not (array.size and arrays.is_expanded(tensor))
    return array


def in_place_of(model: Tensor, host: Tensor) -> Tensor:
    """`host`, with all else that an object carries of `model`: its type, flag and attributes."""
    host = Parameter(host, False) if type(model) is Parameter else host
    vars(host).update(vars(model))
    return host.requires_grad_(model.requires_grad)


def row(tensor: Tensor) -> Tensor:
    """The elements in C order: a view if they already lie so."""
    dense = tensor.data.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,))


def raw(tensor: Tensor) -> Tensor:
    return row(tensor).view(torch.uint8)


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def fill(target: Tensor, source: Tensor) -> None:
    """Make `target` hold the elements, or the bytes, in the row `source`, unless it does."""
    if target.numel() and source.data_ptr() != target.data_ptr():
        target.data.copy_(source.view(target.dtype).view(target.shape), non_blocking=True)
