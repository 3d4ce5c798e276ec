"""An operation, with arguments that hold GPU tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringcomm.engine import Call, Communicator, Operation, digest
from ringcomm.gpu import hardware, tensors, ties
from ringcomm.operations import metrics
from ringcomm.operations.containers import CONTAINERS
from ringcomm.support import objects
from ringcomm.support.arrays import Array, footprint

DATA = ("x", "pieces", "obj", "objs", "out")
"""The parameters of operations that may hold tensors."""
_NOT_COPIED = Tensor, np.ndarray, int, float, str, bytes, type(None)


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
    given: dict[str, Any] = field(init=False)
    """The caller's own arguments. `arguments` has copies of their containers."""
    ties: list[list[Tensor]] = field(init=False)
    """The sets of GPU tensors in its containers that share memory."""

    def __post_init__(self) -> None:
        self.given, self.arguments = self.arguments, self.replaced(lambda tensor: tensor)
        if self.name.endswith("_object") and self.is_source:
            for name in self.arguments.keys() & DATA:
                self.arguments[name] = tensors.replace(self[name], _as_sent, _is_mutable)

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

    def described(self) -> dict[str, Any]:
        """The arguments, with what only stands for the GPU tensors. This finds the `ties`."""
        containers = [self[name] for name in DATA if isinstance(self[name], CONTAINERS)]
        contained = [x for x in tensors.leaves(containers) if tensors.on_gpu(x)]
        for x in contained:
            tensors.layout_of(x)  # refuses what is not a dense tensor
        self.ties = ties.find(contained)
        tied = ties.on_host(self.ties, ties.untouched)

        def describe(x: Tensor) -> Any:
            if self.name.endswith("_object"):  # whose encoding must have its final length
                shape = tensors.layout_of(x).shape
                blank = torch.empty((), dtype=x.dtype, device="cpu").expand(shape)
                return tensors.in_place_of(x, tied.get(id(x), blank))
            return footprint(tied[id(x)]) if id(x) in tied else tensors.describe(x)

        return self.replaced(describe)

    def prepare(self, arguments: dict[str, Any]) -> Any:
        return self.operation(self.comm, **arguments)

    def claim_outputs(self) -> None:
        """Do for the GPU tensors that the call writes what the operation does for host arrays."""
        outputs = [each for each in tensors.leaves(self._written()) if tensors.on_gpu(each)]
        torch.autograd.graph.increment_version(outputs)

    def start(self) -> None:
        """On the caller's thread. The call's GPU work comes after all that its streams hold now."""
        self.location = self._locate()
        self.events = {device: hardware.record(stream) for device, stream in self.streams.items()}

    @property
    def is_source(self) -> bool:
        """False on a rank that only receives in a broadcast or a scatter."""
        return not self.name.startswith(("broadcast", "scatter")) or self._is_root

    @property
    def _is_root(self) -> bool:
        return bool(self["root"] in (None, self.comm.rank))

    def _written(self) -> Any:
        """The argument that this rank's result goes into, if there is one."""
        if self.name == "broadcast":
            return None if self._is_root else self["x"]
        if self.name in ("reduce", "gather") and not self._is_root:
            return None
        if self.name == "sendrecv" and self["src"] is None:
            return None
        in_place = self.name in ("reduce", "all_reduce") and self["out"] is None
        return self["x" if in_place else "out"]

    def returned(self, result: Any) -> Any:
        """`result`, but the caller's own container in the place of its copy."""
        for name in self.arguments.keys() & DATA:
            if result is self[name]:
                return self.given[name]
        return result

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


def _is_mutable(leaf: object) -> bool:
    return not isinstance(leaf, _NOT_COPIED)


def _as_sent(leaf: object) -> Any:
    """A copy of part of an object, which its owner may change before the GPU is ready."""
    return objects.loads(objects.dumps(leaf))
