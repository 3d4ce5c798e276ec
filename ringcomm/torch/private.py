"""All the calls into torch that it does not document. Written for torch 2.11 to 2.14."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import c10d_logger, distributed_c10d

if TYPE_CHECKING:
    from ringcomm.engine import Site

T = TypeVar("T", bound=type)
_C: Any = torch._C
_WRAPPERS = {distributed_c10d.__file__, c10d_logger.__file__}
"""The files whose functions lie between the user's line and the group's method."""
add_wrapper_file = _WRAPPERS.add

_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_modes, _has_transforms = _C._len_torch_dispatch_stack, _C._are_functorch_transforms_active
_is_tracing, _includes = _C._is_tracing, _C._dispatch_tls_is_dispatch_key_included
is_profiling = _C._autograd._profiler_enabled
_GLOO: Any = getattr(c10d, "ProcessGroupGloo", None)
_FUNCTIONS = distributed_c10d.__file__
_BLOCKING, _SETS_TIMEOUT, _DROPS_WORK = ("send", "recv"), "_set_pg_timeout", "notify_join_context"
CALLERS = {
    "torch.distributed.distributed_c10d": [*_BLOCKING, _SETS_TIMEOUT],
    "torch.distributed.algorithms.join:Join": [_DROPS_WORK],
}
"""The functions that are known by their frames, since their calls do not differ from others."""


def is_observed() -> bool:
    """Whether a dispatch mode, a `torch.func` transform or a tracer must see each operator."""
    return bool(_modes() or _has_transforms() or _is_tracing() or _includes(_PRE_DISPATCH))


def profiled(name: str, tensors: list[torch.Tensor]) -> AbstractContextManager[None]:
    """A range in the profiler, with the shapes of `tensors`."""
    span: AbstractContextManager[None] = _C._profiler._RecordFunctionFast(
        f"ringcomm:{name}", tensors
    )
    return span


@contextmanager
def profiled_as_async(title: str, tensors: list[torch.Tensor]) -> Iterator[None]:
    """A range like Gloo's. The profiler calls one asynchronous if it ends on another thread."""
    record = _C._autograd._record_function_with_args_enter(title, *tensors)
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    try:
        yield
    finally:
        (thread := threading.Thread(target=ended.set_result, args=[None])).start()
        thread.join()


def uncompiled(cls: T) -> T:
    """Keep `torch.compile` out of a class's methods and all that they call, at no cost per call."""
    frames = _C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(cls).values()):
        for function in method, inspect.unwrap(method):
            frames.set_code_exec_strategy(function.__code__, never)
    return cls


def caller(depth: int) -> "tuple[Site | None, bool, bool]":
    """What is known of a call to a group, from the frame `depth` above the caller's and beyond.

    That is the line that called `torch.distributed`; whether a function such as `dist.all_reduce`
    made the call; and whether `dist.send` or `dist.recv` did, which pose as `isend` and `irecv`.
    """
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # one of torch's own threads
        return None, False, False
    code, blocks = frame.f_code, False
    is_function = code.co_filename == _FUNCTIONS
    while code.co_filename in _WRAPPERS and (outer := frame.f_back):
        if code.co_name in _BLOCKING:
            blocks = is_function
        frame, code = outer, outer.f_code
    return (code, frame.f_lasti), is_function, blocks


class _PosingAsGloo:
    def __init__(self, group: Any) -> None:
        self._set_default_timeout = group.set_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _GLOO


def as_backend(group: Any) -> Any:
    """`group` itself, except for `_set_pg_timeout`, which skips all but Gloo and NCCL.

    `dist.breakpoint` needs that to keep the other ranks waiting. It makes one `isinstance` test and
    one Python call, so the pose never reaches C++.
    """
    asker = sys._getframe(1).f_back
    return _PosingAsGloo(group) if asker and asker.f_code.co_name == _SETS_TIMEOUT else group


def outlives_its_handle(site: "Site | None") -> bool:
    """Whether the work made at `site` must be kept alive for its caller.

    DDP's `join` hands its work to C++ and drops the Python half, without which `wait` hangs.
    """
    return site is not None and site[0].co_name == _DROPS_WORK


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective, once it has arrived; any other tensor as it is."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module and isinstance(tensor, module.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor


def has_no_data(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def premul_factor(op: Any) -> Any:
    """Before 2.13, the factor of `PREMUL_SUM` can only be read from the pickled state."""
    return op.factor if hasattr(op, "factor") else op.__getstate__()[1]


def backends_of(backend: str) -> set[str]:
    """The backends that torch would create for a name such as "cpu:gloo,cuda:nccl"."""
    config = distributed_c10d.BackendConfig(distributed_c10d.Backend(backend))
    return set(config.get_device_backend_map().values())


def redirect_groups(wanted: Callable[[str], bool], backend_options: object) -> None:
    """Make a group on "ringcomm" if its backend is `wanted`, and record it under that backend."""
    module: Any = distributed_c10d
    make = module._new_process_group_helper
    signature = inspect.signature(make)

    @functools.wraps(make)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        if not wanted(backend := given.arguments["backend"]):
            return make(*args, **kwargs)
        given.arguments.update(backend="ringcomm", backend_options=backend_options)
        group, store = make(*given.args, **given.kwargs)
        if store is not None:  # this rank is a member
            module._world.pg_map[group] = backend, store
            module._world.pg_backend_config[group] = str(module.BackendConfig(backend))
        return group, store

    module._new_process_group_helper = redirected


def watch_real_gloo(report: Callable[[str], None]) -> None:
    """Report the line that constructs a `ProcessGroupGloo`, unless torch is making a group."""
    init = _GLOO.__init__

    def reporting(self: Any, /, *args: Any, **kwargs: Any) -> None:
        caller = sys._getframe(1)
        if caller.f_code.co_filename not in (_FUNCTIONS, __file__):
            report(f"{caller.f_code.co_filename}:{caller.f_lineno}")
        init(self, *args, **kwargs)

    _GLOO.__init__ = reporting


def split_order(ranks: Sequence[int]) -> list[int]:
    """The ranks of a split group, in their new order. Before 2.14, torch sorts them."""
    return list(ranks) if torch.__version__ >= "2.14.0.dev0" else sorted(ranks)


def backend_options(name: str) -> Any:
    """An object of the type that `options` has on a backend of this name."""
    return (
        _GLOO._Options() if name == "gloo" and _GLOO else _C._distributed_c10d.Backend.Options(name)
    )


def add_idle_gloo(group: Any) -> None:
    """Give `group` a Gloo of one rank. It is for a device that it will never be asked to serve."""
    options = _GLOO._Options()
    options._devices = [_GLOO.create_device(hostname="127.0.0.1")]
    gloo = _GLOO(c10d.HashStore(), 0, 1, options)
    group._register_backend(torch.device("meta"), c10d.ProcessGroup.BackendType.GLOO, gloo)


def intercept(kernels: dict[str, Callable[[dict[str, Any], int], Any]]) -> torch.library.Library:
    """Run `kernels` for the `c10d` operators, after every mode and before the device's kernel.

    Each gets the arguments by name and the number of results, and may return `NotImplemented`.
    """
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def run(name: str, keys: Any, *args: Any) -> Any:
        operator = getattr(torch.ops.c10d, name).default
        schema = operator._schema
        values = [*args, *(each.default_value for each in schema.arguments[len(args) :])]
        named = {each.name: value for each, value in zip(schema.arguments, values, strict=True)}
        result = kernels[name](named, len(schema.returns))
        return operator.redispatch(keys & below, *args) if result is NotImplemented else result

    for name in filter(functools.partial(hasattr, torch.ops.c10d), kernels):
        library.impl(name, functools.partial(run, name), "BackendSelect", with_keyset=True)
    return library  # type: ignore[no-any-return]


_TYPED_FUTURE = """
def wait(ended: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    torch.wait(ended)
    return tensors

def chain(ended: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return torch.jit.fork(wait, ended, tensors)
"""


@functools.cache
def _scripts() -> Any:
    return torch.jit.CompilationUnit(_TYPED_FUTURE)


def typed_future(ended: Any, tensors: list[torch.Tensor]) -> Any:
    """A future that C++ sees as one of `tensors`. It completes, or fails, with `ended`.

    To C++, the value of a future made in Python is an opaque object. Only TorchScript makes others.
    """
    return _scripts().chain(ended, tensors)


def innermost(store: Any) -> Any:
    """The store behind any number of `PrefixStore`s."""
    return getattr(store, "_underlying_non_prefix_store", store)


def store_host(store: Any) -> str | None:
    """Where this process reaches the store, if that is over TCP."""
    inner = innermost(store)
    return inner.host if isinstance(inner, _C._distributed_c10d.TCPStore) else None


def has_own_tcp_store() -> bool:
    """Whether `init_process_group` has made a TCP store that rank 0 hosts."""
    is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    method = distributed_c10d._default_pg_init_method or ""
    return method.startswith(("env:", "tcp:")) and not is_agents


def empty_default_store(store: Any) -> None:
    """Delete the keys of all groups. Others, such as those of torch's RPC, may share the server."""
    for key in (inner := innermost(store)).list_keys():
        if key.startswith("default_pg/"):
            inner.delete_key(key)


def forget_stores() -> None:
    """Drop torch's references to the groups' stores, as `destroy_process_group` is about to."""
    groups: Any = distributed_c10d._world.pg_map
    groups.update({group: (backend, None) for group, (backend, _) in groups.items()})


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
