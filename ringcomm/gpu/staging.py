"""Running an operation on copies in pinned host memory."""

from typing import Any

from torch import Tensor

from ringcomm.gpu import hardware, tensors
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Steps, Worker
from ringcomm.support import arrays
from ringcomm.support.arrays import Array, is_tensor


async def collective(request: Request, worker: Worker) -> Any:
    """Inside the request's call, which has its place in the order already."""
    copies = await worker.run(request, download(request))
    result = await request.operation(request.call, **copies)
    if request.name.endswith("_object"):
        return request["obj"] if result is copies.get("obj") else result
    if result is None:
        return None
    name = "out" if request["out"] is not None else "x" if result is copies.get("x") else None
    if name is None:
        return await worker.run(request, _upload_new(request, result))
    if not _is_source(request):
        await worker.run(request, upload(request[name], copies[name]))
    return request[name]


def _is_source(request: Request) -> bool:
    return request.name == "broadcast" and request["root"] == request.context.rank


def download(request: Request) -> Steps:
    """The arguments, with host tensors in the place of those on GPUs."""
    reads = request.name != "broadcast" or _is_source(request)
    inputs = [request[name] for name in ("x", "pieces", "obj", "objs")] if reads else []
    read = set(map(id, tensors.leaves(inputs)))

    def copy(tensor: Tensor) -> Tensor:
        host = hardware.current.pinned(tensor)
        if id(tensor) in read:
            host.copy_(tensor.data, non_blocking=True)
        return host

    yield from ()
    return request.replaced(copy)


def upload(targets: Any, copies: Any) -> Steps:
    for target, host in zip(tensors.leaves(targets), tensors.leaves(copies), strict=True):
        if tensors.on_gpu(target):
            target.data.copy_(host, non_blocking=True)
    yield from ()


def deliver(out: Tensor, host: Array) -> Steps:
    yield from upload(out, pin(arrays.to_tensor(host)))


def pin(host: Tensor) -> Tensor:
    return hardware.current.pinned(host).copy_(host)


def _upload_new(request: Request, result: Any) -> Steps:
    def move(host: Tensor) -> Tensor:
        tensor = request.new(host.shape, host.dtype)
        tensor.data.copy_(pin(host), non_blocking=True)
        return tensor

    yield from ()
    return tensors.replace(result, move, is_tensor)
