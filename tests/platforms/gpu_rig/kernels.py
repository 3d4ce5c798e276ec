"""torch's arithmetic on the simulated GPUs: each CUDA kernel is replaced by the CPU's.

The replacement waits for the current stream, and then works on the same memory. So it keeps its
place in the stream's order, but unlike a real kernel it blocks its caller. Plain copies are left to
torch, and stay asynchronous.
"""

import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_LAUNCH_NOTHING = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("is_pinned", "_local_scalar_dense", "_efficientzerotensor"),
}
_library = torch.library.Library("aten", "IMPL")


def register():
    torch.cuda._sleep = _sleep
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            if _computes(name):
                _library.impl(name, functools.partial(_run_on_cpu, name), "CUDA")
        own = torch.library.get_kernel("aten::copy_", "CUDA")
        _library.impl("copy_", functools.partial(_copy, own), "CUDA", with_keyset=True)


def _sleep(cycles):
    """Keep the current stream busy, at a thousand cycles to the microsecond."""
    c, stream = ctypes.CDLL(None), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    c.cudaLaunchHostFunc(stream, c.usleep, ctypes.c_void_p(cycles // 1000))


def _computes(name):
    namespace, _, rest = name.partition("::")
    if namespace != "aten" or rest.partition(".")[0] in _LAUNCH_NOTHING:
        return False
    return not _operator(name).is_view


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _copy(own, keys, target, source, non_blocking=False):
    def layout(x):
        return x.dtype, x.shape, x.is_contiguous(), x.is_conj(), x.is_neg()

    is_plain = torch.is_tensor(source) and layout(source) == layout(target)
    if is_plain and source.is_contiguous() and not _are_on_two_gpus(source, target):
        return own.call_boxed(keys, target, source, non_blocking)
    return _run_on_cpu("aten::copy_", target, source)


def _are_on_two_gpus(one, other):
    return one.is_cuda and other.is_cuda and one.device != other.device


def _run_on_cpu(name, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    devices = [x.device for x in tensors if x.is_cuda] or [kwargs["device"]]
    for device in set(devices):
        torch.cuda.current_stream(device).synchronize()
    views = {id(x): _view(x) if x.is_cuda else x for x in tensors}
    originals = {id(views[id(x)]): x for x in tensors}

    def to_cpu(x):
        return torch.device("cpu") if isinstance(x, torch.device) else views.get(id(x), x)

    def to_gpu(result):
        if not torch.is_tensor(result):
            return result
        target = originals.get(id(result))
        if target is None:
            target = torch.empty_like(result, device=devices[0])
        elif target.shape != result.shape:  # an empty `out`, which the kernel has resized
            target.resize_(result.shape)
        else:
            return target
        _view(target).copy_(result)
        return target

    # The packet chooses the overload again, since a number may have come in a tensor's place.
    function = _operator(name).overloadpacket
    return tree_map(to_gpu, function(*tree_map(to_cpu, args), **tree_map(to_cpu, kwargs)))


def _view(tensor):
    """A CPU tensor over the memory of one on a simulated GPU."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    row = torch.frombuffer(memory, dtype=tensor.dtype, count=len(memory) // tensor.itemsize)
    view = row.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view
