"""What the ranks of a strict group must agree in, beyond the number of their tensors' elements."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ringcomm.engine import Prepared
from ringcomm.torch import data_movement, reducing

_ALIKE: dict[Callable[..., Any], Callable[..., list[Tensor]]] = {
    reducing.all_reduce: lambda tensors, *_: tensors,
    reducing.all_reduce_many: lambda tensors, *_: tensors,
    reducing.reduce: lambda tensor, *_: [tensor],
    reducing.reduce_scatter: lambda output, inputs, *_: inputs,
    reducing.reduce_scatter_single: lambda output, input, *_: [output, input],
    data_movement.broadcast: lambda tensors, *_: tensors,
    data_movement.gather: lambda tensors, input, root, *_: tensors if root is None else [input],
    data_movement.gather_several: lambda lists, inputs, *_: inputs,
    data_movement.gather_single: lambda output, input, *_: [input],
    data_movement.scatter: lambda output, *_: [output],
}
"""For each function that prepares a call, those of its tensors that are alike on all ranks."""


def signed(prepared: Prepared[Any], prepare: Callable[..., Any], args: Any) -> Prepared[Any]:
    """The same collective, which fails unless the ranks agree in those dtypes and shapes."""
    if prepare is data_movement.gather and args[2] is None:
        own, given = args[0][prepared[0].comm.rank], args[1]
        if own.shape != given.shape:
            shapes = f"{list(given.shape)}, but its entry in the list has {list(own.shape)}"
            raise ValueError(f"this rank's tensor has the shape {shapes}")
    if prepare not in _ALIKE:
        return prepared
    text = ", ".join(f"{each.dtype}{list(each.shape)}" for each in _ALIKE[prepare](*args))
    return prepared[0].signed(prepared[0].signature.adding(f"of {text}")), *prepared[1:]
