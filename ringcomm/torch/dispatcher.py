"""Showing calls to torch's dispatcher, which a group written in Python would otherwise bypass.

Tracers, dispatch modes and `torch.func` see only the dispatcher's `c10d` operators, and meta and
fake tensors have their kernels there. While one of those is involved, a call goes to a plain
`ProcessGroup`, the *proxy*, whose methods call the operators. A kernel that is registered here then
brings each call on real tensors back to the group. That kernel also serves a traced graph.
"""

import functools
import operator
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from ringcomm.torch import private
from ringcomm.torch.errors import translate
from ringcomm.torch.flat import NoDataError
from ringcomm.torch.overloads import Overloads
from ringcomm.torch.private import is_observed
from ringcomm.torch.reducing import ScaledOp

T = TypeVar("T")
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "_allgather_base",
    "allgather_into_tensor_coalesced_": "allgather_into_tensor_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "alltoall_base",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}
"""For each operator, the group's method, by the oldest of its names."""
_OPTIONS = {"reduce_op", "root_rank", "root_tensor", "sparse_indices", "device_ids"}
_OPTIONS |= {"async_op", "timeout"}
private.add_wrapper_file(__file__)


def dispatched(name: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Decorate a method of the group, which then takes all of torch's forms of its call.

    `name` is that of the proxy's method.
    """

    def decorate(method: Callable[..., T]) -> Callable[..., T]:
        overloads = Overloads(method)
        count, first, last = overloads.count, overloads.first, overloads.last

        @functools.wraps(method)
        def choose(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if (
                    kwargs
                    or len(args) != count
                    or not (isinstance(args[0], first) and isinstance(args[-1], last))
                ):
                    args = overloads.full_form(args, kwargs)
                if not is_observed():
                    try:
                        return method(self, *args)
                    except NoDataError:  # preparing has no side effect
                        pass
                return getattr(self._proxy, name)(*_without_factor(self.rank(), *args))
            except (TypeError, ValueError) as error:
                raise translate(error) from error.__cause__
            except AttributeError as error:
                is_culprit = functools.partial(operator.is_, error.obj)
                if error.name and any(map(is_culprit, tree_leaves(args, is_culprit))):
                    text = f"{name} cannot take this {type(error.obj).__name__}"
                    raise translate(TypeError(text)) from error
                raise

        return choose

    return decorate


def _without_factor(rank: int, *args: Any) -> tuple[Any, ...]:
    """The same call, with `PREMUL_SUM` made a product, which is computed here, and a `SUM`.

    The kernel could not do that, since the dispatcher shows Python the op but not its factor.
    """
    *data, given = args
    if not hasattr(given, "reduceOp") or (op := ScaledOp.of(given)).factor is None:
        return args
    options = type(given)()
    for field in filter(functools.partial(hasattr, given), ("rootRank", "timeout", "asyncOp")):
        setattr(options, field, getattr(given, field))
    products = tree_map(lambda tensor: op.operand(tensor).to(tensor.dtype), data[-1])
    if len(data) > 1 or getattr(given, "rootRank", rank) != rank:  # the input must not change
        return *data[:-1], products, options
    with torch.no_grad():
        for tensor, product in zip(data[0], products, strict=True):
            tensor.copy_(product)
    return *data, options


class Proxy(dist.ProcessGroup):
    """Overrides no method that communicates, so torch's own methods call the operators."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self.group = group
        _register_kernels()

    def getBackendName(self) -> str:
        return self.group.name()

    def getGroupName(self) -> str:
        return self.group.group_name


@functools.cache
def _register_kernels() -> object:
    """This waits for the first proxy, since other backends' calls pass through the kernels too."""
    return private.intercept({name: functools.partial(_kernel, name) for name in _METHODS})


def _reduce_op(boxed: Any) -> Any:
    op = dist.ReduceOp.RedOpType(boxed.op())
    if op == dist.ReduceOp.RedOpType.PREMUL_SUM:  # type: ignore[attr-defined]
        raise ValueError(
            "torch's dispatcher hides the factor of PREMUL_SUM from Python: multiply first, and SUM"
        )
    return op


def _kernel(name: str, arguments: dict[str, Any], returns: int) -> Any:
    """The operator's result, or `NotImplemented` if torch's own kernel is to make it."""
    proxy = dist.ProcessGroup.unbox(arguments.pop("process_group"))
    given = {key: arguments.pop(key) for key in _OPTIONS & arguments.keys()}
    args = list(arguments.values())
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    if not isinstance(proxy, Proxy) or (name != "barrier" and any(x.is_meta for x in tensors)):
        return NotImplemented
    options = SimpleNamespace(
        rootRank=given.get("root_rank"),
        rootTensor=given.get("root_tensor"),
        asyncOp=given.get("async_op", True),
        timeout=timedelta(milliseconds=given.get("timeout", -1)),
    )
    if "reduce_op" in given:
        options.reduceOp = _reduce_op(given["reduce_op"])
    if name == "barrier":
        args = []  # its tensor only chooses the device
    group: Any = proxy.group
    method = getattr(group, _METHODS[name]).__wrapped__
    work = method(group, *args) if "tag" in arguments else method(group, *args, options)
    group._kept.append(work)  # torch keeps only its C++ half
    return work.boxed() if returns == 1 else (args[0], work.boxed())
