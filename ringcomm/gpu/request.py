"""A call whose arguments hold GPU tensors."""

import contextlib
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from ringcomm.engine.call import Call, Spec, digest
from ringcomm.gpu import hardware, tensors
from ringcomm.support.arrays import Array

Operation = Callable[..., Coroutine[Any, Any, Any]]
DATA = ("x", "pieces", "obj", "objs", "out")
"""The parameters of operations that may hold tensors."""


class Compound(Call):
    """A collective inside which whole operations run, as further phases of the one call."""

    depth = 0

    def collective(self, spec: Spec, key: str | None, timeout: float | None) -> Self:
        return self if self.depth else super().collective(spec, key, timeout)

    def __enter__(self) -> Self:
        self.depth += 1
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.depth -= 1
        if not self.depth:
            super().__exit__(kind, error, traceback)


class _Rehearsed(Exception):
    pass


class _Rehearsal(Call):
    """Stops an operation once it has checked its arguments, just before it would take effect."""

    def collective(self, spec: Spec, key: str | None, timeout: float | None) -> NoReturn:
        self.spec = spec
        raise _Rehearsed

    def point_to_point(self, spec: Spec, partner: int, timeout: float | None) -> NoReturn:
        self.collective(spec, None, timeout)


class Request:
    """Made where the user called, since each thread has current streams of its own."""

    def __init__(
        self, operation: Operation, call: Call, arguments: dict[str, Any], found: list[Tensor]
    ) -> None:
        self.operation, self.name, self.arguments = operation, operation.__name__, arguments
        self.call, self.context = Compound(call.context, call.waiter, call.site), call.context
        if hasattr(call, "timeout"):  # torch's backend sets it before the call starts
            arguments["timeout"] = call.timeout
        self.model = found[0]
        """New results go to this tensor's GPU."""
        current = hardware.current.streams.current_stream
        self.streams = {device: current(device) for device in {each.device for each in found}}
        self.marks: dict[torch.device, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def replaced(self, function: Callable[[Tensor], Any]) -> dict[str, Any]:
        """The arguments, with `function` applied once to each GPU tensor."""
        done: dict[int, Any] = {}

        def once(tensor: Tensor) -> Any:
            if id(tensor) not in done:
                done[id(tensor)] = function(tensor)
            return done[id(tensor)]

        data = {name: tensors.replace(self[name], once) for name in DATA if name in self.arguments}
        return self.arguments | data

    def rehearse(self) -> Spec:
        """Have the operation itself check the arguments and describe the call, on blank arrays."""
        rehearsal = _Rehearsal(self.context, self.call.waiter, None)
        with contextlib.suppress(_Rehearsed):
            self.operation(rehearsal, **self.replaced(tensors.blank)).send(None)
        return rehearsal.spec

    def mark_streams(self) -> None:
        """The call comes after all that the caller's streams hold now."""
        self.marks = {device: hardware.mark(stream) for device, stream in self.streams.items()}

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A GPU tensor that the caller will keep."""
        with torch.inference_mode(False):
            tensor = self.model.new_empty(shape, dtype=dtype)
        hardware.current.hand_over(tensor, self.streams[self.model.device])
        return tensor

    def fit_for_library(self) -> bool:
        """Whether all the arrays are tensors on one GPU."""
        given = tensors.leaves([self[name] for name in DATA])
        return len(self.streams) == 1 and all(x is None or tensors.on_gpu(x) for x in given)

    def whereabouts(self) -> Array:
        """This rank's library and the call's GPU, as two numbers. 0 stands for none."""
        gpu = hardware.current.identity(self.model.device) if self.fit_for_library() else None
        texts = hardware.current.library, gpu
        return np.array([digest(text) if text else 0 for text in texts], np.uint64)
