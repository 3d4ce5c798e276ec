"""An operation, with arguments that hold GPU tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringcomm.engine import Call, Communicator, Operation, digest
from ringcomm.gpu import hardware, tensors
from ringcomm.operations import metrics
from ringcomm.operations.containers import CONTAINERS
from ringcomm.support import overlap
from ringcomm.support.arrays import Array, footprint

DATA = ("x", "pieces", "obj", "objs", "out")
"""The parameters of operations that may hold tensors."""


@dataclass
class Invocation:
    operation: Operation
    comm: Communicator
    arguments: dict[str, Any]
    model: Tensor
    """New results go to this tensor's GPU."""
    streams: dict[torch.device, Any]
    """The caller's current stream on each GPU that the arguments use."""
    call: Call = field(init=False)

    @property
    def name(self) -> str:
        return self.operation.__name__

    @property
    def nests(self) -> bool:
        """Whether it reduces metrics, and so returns new containers."""
        x = self["x"]
        if self.name == "all_reduce":
            return isinstance(x, CONTAINERS) and not metrics.is_flat(x)
        return isinstance(x, CONTAINERS)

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

    def prepare(self, arguments: dict[str, Any]) -> Any:
        return self.operation(self.comm, **arguments)

    def claim_outputs(self) -> None:
        """Do for the GPU tensors that the call writes what the operation does for host arrays."""
        is_root = self["root"] == self.comm.rank
        in_place = {"all_reduce": True, "reduce": is_root, "broadcast": not is_root}.get(self.name)
        written = self["x"] if in_place and self["out"] is None else self["out"]
        outputs = [each for each in tensors.leaves(written) if tensors.on_gpu(each)]
        if self.name == "all_to_all":
            overlap.check_apart([footprint(each) for each in outputs])
        torch.autograd.graph.increment_version(outputs)

    def start(self) -> None:
        """On the caller's thread. The call's GPU work comes after all that its streams hold now."""
        self.location = self._locate()
        self.events = {device: hardware.record(stream) for device, stream in self.streams.items()}

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A GPU tensor that the caller will keep."""
        with torch.inference_mode(False):
            tensor = self.model.new_empty(shape, dtype=dtype)
        hardware.current.record_stream(tensor, self.streams[self.model.device])
        return tensor

    def on_one_gpu(self) -> bool:
        """Whether all the arrays are tensors on one GPU."""
        given = tensors.leaves([self[name] for name in DATA])
        return len(self.streams) == 1 and all(x is None or tensors.on_gpu(x) for x in given)

    def _locate(self) -> Array:
        """This rank's library and the call's GPU, as two numbers. 0 stands for none."""
        gpu = hardware.current.identity(self.model.device) if self.on_one_gpu() else None
        texts = hardware.current.library, gpu
        return np.array([digest(text) if text else 0 for text in texts], np.uint64)
