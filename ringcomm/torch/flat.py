"""Tensors as the flat arrays that the operations take.

torch requires only that tensors have the same number of elements, whatever their shapes and
strides. A tensor that is not contiguous is copied, and copied back if the call writes to it.
With `raw`, the array is one of bytes, so that dtypes need not agree either.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from ringcomm.base import GroupBase, route
from ringcomm.engine import Call, Operation, Prepared, Receive, Request
from ringcomm.support import overlap
from ringcomm.support.arrays import footprint, is_expanded, tensor_memory
from ringcomm.torch import private

Flat = Any
"""One-dimensional: a numpy array over a CPU tensor's memory, or else a tensor."""
Startable = Prepared[Any] | Request[Any]
"""A collective that is prepared, or the request of a message that has not begun."""
S = TypeVar("S", Prepared[Any], Request[Any])
PLAIN = (Tensor, torch.nn.Parameter)
_STRIDED, _BYTES = torch.strided, np.dtype(np.uint8)


class NoDataError(TypeError):
    """The tensor is a meta or fake one, which only torch's dispatcher can serve."""


def collective(group: GroupBase, operation: Operation, *args: Any) -> Prepared[Any]:
    """Prepare one of ringcomm's collectives, by the GPU route if its arguments need that."""
    return route(group, operation, args)(group._comm, False, *args)  # type: ignore[no-any-return]


@overload
def ending_with(first: Prepared[Any], last: Callable[[Any], object]) -> Prepared[Any]: ...
@overload
def ending_with(first: Request[Any], last: Callable[[Any], object]) -> Request[Any]: ...
def ending_with(first: Any, last: Callable[[Any], object]) -> Startable:
    """The same `Startable`, which passes its result to `last` before it ends."""
    body = first.body if isinstance(first, Call) else None

    async def work(call: Call) -> None:
        if isinstance(first, Receive):
            call.receive = first
            await call.until(first.as_part_of(call).posted())
            result = first.value
        else:
            result = await (body(call) if body else call.perform(first))
        await call.apply(last, result)

    if isinstance(first, Request):
        return Call(first.context, first.signature, first.counters, work, first.partner)
    return first[0].composed, work, None, None


def view(tensor: Tensor, raw: bool = False) -> Flat | None:
    """The tensor's own memory, or `None` if its elements do not lie there in order as they are."""
    if tensor.layout is not _STRIDED:
        raise TypeError(f"this call needs a dense tensor, not one of layout {tensor.layout}")
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
        return None
    if type(tensor) in PLAIN and tensor.is_cpu:
        array = tensor_memory(tensor, tensor.numel())
        return array.view(_BYTES) if raw else array
    if (inner := private.unwrapped(tensor)) is not tensor:
        return view(inner, raw)
    if private.has_no_data(tensor):
        raise NoDataError("this tensor has no data to send or receive")
    whole = tensor.data.view(-1)  # autograd does not count a write through this
    # A tensor of at most one element is contiguous with any stride, but `view` needs 1.
    return whole.as_strided(whole.shape, (1,)).view(torch.uint8) if raw else whole


def read(tensor: Tensor, raw: bool = False) -> Flat:
    if (own := view(tensor, raw)) is not None:
        return own
    return view(tensor.detach().resolve_conj().resolve_neg().contiguous(), raw)


def check_alike(tensors: list[Tensor]) -> None:
    """For the calls in which a rank gives several tensors in the place of one."""
    if len({(each.dtype, each.shape, each.layout) for each in tensors}) != 1:
        raise ValueError("this call needs one or more tensors, all of one dtype, shape and layout")


def fill(targets: Iterable[Tensor], source: Tensor) -> None:
    """Copy a call's result into all `targets`, on whichever thread ends the call."""
    for target in map(private.unwrapped, targets):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            # Autograd does not count a write through `data`, but a sparse tensor would not see it.
            (target if target.is_sparse else target.data).copy_(source.to(target.device))
        synchronize(target)


class Outputs:
    """The tensors that one call writes to."""

    def __init__(self, raw: bool = False) -> None:
        self._raw = raw
        self._copies: list[tuple[Tensor, Tensor]] = []

    def add(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Flat:
        """Where to write. It starts with the tensor's values, converted if a `dtype` is given."""
        if (own := view(tensor, self._raw)) is not None and dtype in (None, tensor.dtype):
            return own
        return view(self.copy_of(tensor, dtype), self._raw)

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy, which is copied back once the call has written to it."""
        tensor = private.unwrapped(tensor).data  # autograd does not count a write through this
        if is_expanded(tensor):
            raise ValueError("this call writes to the tensor, but it is expanded: clone it first")
        copy = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
        self._copies.append((tensor, copy))
        return copy

    def add_each(self, tensors: list[Tensor]) -> list[Flat]:
        """As `add`, for outputs that get different results, and so must not share memory."""
        targets = [self.add(each) for each in tensors]
        if not self._copies and all(type(each) is np.ndarray for each in targets):
            overlap.check_apart(targets)
        else:
            overlap.check_apart([footprint(private.unwrapped(each)) for each in tensors])
        return targets

    def filled_by(self, call: S) -> S:
        return ending_with(call, self._copy_back) if self._copies else call

    def _copy_back(self, _: object) -> None:
        with torch.inference_mode():  # the only mode that may write to every kind of tensor
            for tensor, copy in self._copies:
                tensor.copy_(copy)
                synchronize(tensor)


def synchronize(tensor: Tensor) -> None:
    """Finish this thread's writes to `tensor`, which its owner may read on another GPU stream."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
