"""Tensors as the flat rows that the operations take.

torch's contract is that tensors have the same number of elements, whatever their shapes and
strides. A tensor that does not lie in order is copied to a row, and back if the call writes to it.
"""

from collections.abc import Coroutine
from typing import Any

import torch
from torch import Tensor

from ringcomm.support import arrays
from ringcomm.torch import private

Row = Any
"""A numpy array over a CPU tensor's memory, or else a tensor."""
Running = Coroutine[Any, Any, Any]
_PLAIN = (Tensor, torch.nn.Parameter)


def is_direct(tensor: Tensor) -> bool:
    """Whether `row` gives the tensor's own memory, with no need of a copy."""
    if tensor.layout is not torch.strided:
        raise TypeError(f"this call needs a dense tensor, not one of layout {tensor.layout}")
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def row(tensor: Tensor) -> Row:
    """The memory of a tensor that `is_direct`."""
    if type(tensor) not in _PLAIN:
        tensor = private.unwrapped(tensor)
    if type(tensor) not in _PLAIN or not tensor.is_cpu:
        return tensor.detach().view(-1)
    return arrays.tensor_memory(tensor, (tensor.numel(),))


def read(tensor: Tensor) -> Row:
    if is_direct(tensor):
        return row(tensor)
    return row(tensor.detach().resolve_conj().resolve_neg().contiguous())


class Outputs:
    """The rows that one call writes to."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def row(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Row:
        """Starts with the tensor's values, converted if a `dtype` is given."""
        if is_direct(tensor) and dtype in (None, tensor.dtype):
            return row(tensor)
        tensor = private.unwrapped(tensor).data  # a write through this is not autograd's concern
        if arrays.is_expanded(tensor):
            raise ValueError("this call writes to the tensor, but it is expanded: clone it first")
        copy = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
        self._copies.append((tensor, copy))
        return row(copy)

    def after(self, operation: Running) -> Running:
        return self._copy_back(operation) if self._copies else operation

    async def _copy_back(self, operation: Running) -> Any:
        result = await operation
        with torch.inference_mode():  # the only mode that may write to every kind of tensor
            for tensor, copy in self._copies:
                tensor.copy_(copy)
                settle(tensor)
        return result


def settle(tensor: Tensor) -> None:
    """Finish this thread's writes to `tensor`, which its owner may read on another GPU stream."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
