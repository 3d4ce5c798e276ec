"""All the calls into torch that it does not document. Written for torch 2.11 to 2.14."""

import functools
import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.distributed import c10d_logger, distributed_c10d

from ringcomm.engine import Site

T = TypeVar("T", bound=type)
_C: Any = torch._C
_WRAPPERS = {distributed_c10d.__file__, c10d_logger.__file__}

_is_profiling = _C._autograd._profiler_enabled
_UNPROFILED = nullcontext()


def profiled(name: str, tensors: list[torch.Tensor]) -> AbstractContextManager[None]:
    """A range in the profiler, with the shapes of `tensors`."""
    if not _is_profiling():
        return _UNPROFILED
    span: AbstractContextManager[None] = _C._profiler._RecordFunctionFast(
        f"ringcomm:{name}", tensors
    )
    return span


def uncompiled(cls: T) -> T:
    """Keep `torch.compile` out of a class's methods and all that they call, at no cost per call."""
    frames = _C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(cls).values()):
        frames.set_code_exec_strategy(method.__code__, never)
    return cls


def call_site(depth: int) -> Site | None:
    """The line that called `torch.distributed`, looking from `depth` frames above the caller."""
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # one of torch's own threads
        return None
    while frame.f_code.co_filename in _WRAPPERS and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def waits_at_once() -> bool:
    """Whether the caller serves `dist.send` or `dist.recv`, which pose as `isend` and `irecv`."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_filename in _WRAPPERS:
        if frame.f_code.co_name in ("send", "recv"):
            return True
        frame = frame.f_back
    return False


class _PosingAsGloo:
    def __init__(self, group: Any) -> None:
        self._set_default_timeout = group.set_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _C._distributed_c10d.ProcessGroupGloo


def as_backend(group: Any) -> Any:
    """`group` itself, except for `_set_pg_timeout`, which skips all but Gloo and NCCL.

    `dist.breakpoint` needs that to keep the other ranks waiting. It makes one `isinstance` test and
    one Python call, so the pose never reaches C++.
    """
    asker = sys._getframe(1).f_back
    return _PosingAsGloo(group) if asker and asker.f_code.co_name == "_set_pg_timeout" else group


def outlives_its_handle(site: Site | None) -> bool:
    """Whether the work made at `site` must be kept alive for its caller.

    DDP's `join` hands its work to C++ and drops the Python half, without which `wait` hangs.
    """
    return site is not None and site[0].co_name == "notify_join_context"


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective, once it has arrived; any other tensor as it is."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module and isinstance(tensor, module.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor


def store_host(store: Any) -> str | None:
    """Where this process reaches the store, if that is over TCP."""
    inner = getattr(store, "_underlying_non_prefix_store", store)
    return inner.host if isinstance(inner, _C._distributed_c10d.TCPStore) else None


def _all_gather_out(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> Any:
    if isinstance(group, str):
        group = _C._distributed_c10d._resolve_process_group(group)
    _C._distributed_c10d._register_work(out, group._allgather_base(out, input.contiguous()))
    return out


@functools.cache
def add_kernels() -> torch.library.Library:
    """torch's kernel for this operator cannot reach a Python group. This one reaches any group."""
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_out, device)  # type: ignore[no-untyped-call]
    return library
