"""Running an operation on copies in pinned host memory."""

from typing import Any

import torch
from torch import Tensor

from ringcomm.gpu import hardware, tensors, ties
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.worker import GpuSteps
from ringcomm.support import arrays
from ringcomm.support.arrays import Array, is_tensor


async def collective(invocation: Invocation, bridge: Bridge) -> Any:
    copies = await bridge.worker.run(invocation, download(invocation))
    if invocation.name.endswith("_object"):  # users' encoders and decoders stay out of the engine
        plan, work, value, finish = await invocation.call.apply(invocation.prepare, copies)
        await plan.run(invocation.call, work)
        return lambda: finish(value) if finish else invocation.given["obj"]
    result = await invocation.call.perform(invocation.prepare(copies))
    if result is None:
        return None
    if invocation.nests and invocation.name.endswith("reduce"):  # its tensors change in place
        await bridge.worker.run(invocation, upload(invocation["x"], copies["x"]))
        pairs = zip(tensors.leaves(copies["x"]), tensors.leaves(invocation["x"]), strict=True)
        originals = {id(copy): original for copy, original in pairs}
        return tensors.replace(result, lambda copy: originals[id(copy)], is_tensor)
    name = "out" if invocation["out"] is not None else "x" if result is copies.get("x") else None
    if name is None:
        return await bridge.worker.run(invocation, _upload_new(invocation, result))
    if invocation.name != "broadcast" or not invocation.is_source:
        await bridge.worker.run(invocation, upload(invocation[name], copies[name]))
    return invocation[name]


def download(invocation: Invocation) -> GpuSteps:
    """The arguments, with host tensors in the place of those on GPUs."""
    inputs = [invocation[name] for name in ("x", "pieces", "obj", "objs")]
    read = set(map(id, tensors.leaves(inputs))) if invocation.is_source else set()
    tied = ties.on_host(invocation.ties, _pinned_bytes)

    def copy(tensor: Tensor) -> Tensor:
        host = tied[id(tensor)] if id(tensor) in tied else hardware.current.pinned(tensor)
        if id(tensor) in read:
            host.copy_(tensor.data, non_blocking=True)
        return tensors.in_place_of(tensor, host) if invocation.name.endswith("_object") else host

    yield from ()
    return invocation.replaced(copy)


def _pinned_bytes(nbytes: int) -> Tensor:
    return hardware.current.pinned(torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def upload(targets: Any, copies: Any) -> GpuSteps:
    for target, host in zip(tensors.leaves(targets), tensors.leaves(copies), strict=True):
        if tensors.on_gpu(target):
            target.data.copy_(host, non_blocking=True)
    yield from ()


def deliver(out: Tensor, host: Array) -> GpuSteps:
    yield from upload(out, pin(arrays.to_tensor(host)))


def pin(host: Tensor) -> Tensor:
    return hardware.current.pinned(host).copy_(host)


def _upload_new(invocation: Invocation, result: Any) -> GpuSteps:
    def move(host: Tensor) -> Tensor:
        tensor = invocation.new(host.shape, host.dtype)
        tensor.data.copy_(pin(host), non_blocking=True)
        return tensor

    yield from ()
    return tensors.replace(result, move, is_tensor)
