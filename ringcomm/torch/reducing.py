"""torch's reducing collectives, each prepared as one of ringcomm's operations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm.base import GroupBase, route
from ringcomm.engine import Operation, Prepared
from ringcomm.operations import object_collectives, reducing
from ringcomm.reductions import ReduceOp
from ringcomm.support import arrays
from ringcomm.torch import flat, private
from ringcomm.torch.flat import Flat, Outputs, collective

_COMBINE: dict[ReduceOp, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_DTYPES = {each for each in vars(torch).values() if type(each) is torch.dtype}
_FLOAT8 = {dtype for dtype in _DTYPES if dtype.is_floating_point and dtype.itemsize == 1}


class ScaledOp(NamedTuple):
    op: str
    """The value of a `ReduceOp`."""
    factor: Tensor | float | None = None
    """What each rank multiplies its input by first."""

    @staticmethod
    def of(options: Any) -> "ScaledOp":
        given = options.reduceOp
        for theirs, ours in _PLAIN:
            if given == theirs:
                return ours
        if given == dist.ReduceOp.RedOpType.PREMUL_SUM:  # type: ignore[attr-defined]
            return ScaledOp("sum", private.premul_factor(given))
        raise ValueError(f"{given} is not a reduction")

    def input(self, tensor: Tensor) -> Flat:
        if self.factor is None and _working_type(tensor) is tensor.dtype:
            return flat.read(tensor)
        return flat.read(self.operand(tensor))

    def operand(self, tensor: Tensor) -> Tensor:
        """What this rank puts into the reduction."""
        values = tensor.detach().to(_working_type(tensor))
        if self.factor is None:
            return values
        if not (values.is_floating_point() or values.is_complex()):
            raise TypeError(f"PREMUL_SUM needs floating-point tensors, not {tensor.dtype}")
        return (values * self.factor).to(values.dtype)

    def in_place(self, tensor: Tensor, outputs: Outputs) -> tuple[Flat, Flat]:
        """The operation's input and output, for a result that replaces `tensor`."""
        target = outputs.add(tensor, _working_type(tensor))
        return target if self.factor is None else self.input(tensor), target


_PLAIN = [(getattr(dist.ReduceOp, op.name), ScaledOp(op.value)) for op in ReduceOp]


def _working_type(tensor: Tensor) -> torch.dtype:
    """8-bit floats have no arithmetic. They are reduced as float32, and rounded once."""
    return torch.float32 if tensor.dtype in _FLOAT8 else tensor.dtype


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def _prepare(
    group: GroupBase,
    operation: Operation,
    op: ScaledOp,
    tensors: list[Tensor],
    targets: list[Flat],
    args: tuple[Any, ...],
) -> Prepared[Any]:
    """Prepare a reduction of `tensors`, whose results on this rank are in `targets`.

    ringcomm's operations refuse to average integers. NCCL sums them and rounds toward zero.
    """
    if op.op != "avg" or not all(map(_is_integer, tensors)):
        return route(group, operation, args)(group._comm, False, *args)  # type: ignore[no-any-return]
    summing = collective(group, operation, *("sum" if each is op.op else each for each in args))
    return _dividing(summing, targets, group.world_size)


def _dividing(summing: Prepared[Any], targets: list[Flat], ranks: int) -> Prepared[Any]:
    def divide(_: object) -> None:
        for target in targets:
            if isinstance(target, Tensor):
                flat.synchronize(target.data.div_(ranks, rounding_mode="trunc"))
            else:
                size = np.array(ranks, f"{target.dtype.kind}8")
                target[...] = (target - np.fmod(target, size)) // size

    plan, work, _, _ = flat.ending_with(summing, divide)
    return plan.signed(plan.signature.adding("to average")), work, None, None  # unlike any sum


def all_reduce(group: GroupBase, tensors: list[Tensor], op: ScaledOp) -> Prepared[Any]:
    if len(tensors) != 1:
        return _all_reduce_several(group, tensors, op)
    if (tensor := tensors[0]).is_sparse:
        return _all_reduce_sparse(group, tensor, op)
    x = flat.view(tensor)
    if x is None or op.factor is not None or tensor.dtype in _FLOAT8:
        return _all_reduce_copy(group, tensor, op)
    return _prepare(group, reducing.all_reduce, op, tensors, [x], (x, op.op))


def _all_reduce_copy(group: GroupBase, tensor: Tensor, op: ScaledOp) -> Prepared[Any]:
    outputs = Outputs()
    copy = outputs.copy_of(tensor, _working_type(tensor))
    if op.factor is not None:
        copy.copy_(op.operand(copy).detach())
    return outputs.filled_by(all_reduce(group, [copy], ScaledOp(op.op)))


def _all_reduce_several(group: GroupBase, tensors: list[Tensor], op: ScaledOp) -> Prepared[Any]:
    """They are first reduced with each other, and all get the result."""
    flat.check_alike(tensors)
    parts = [each.detach().to(tensors[0].device, _working_type(each)) for each in tensors]
    total = functools.reduce(_COMBINE[ReduceOp(op.op)], parts)
    return flat.ending_with(all_reduce(group, [total], op), lambda _: flat.fill(tensors, total))


def all_reduce_many(group: GroupBase, tensors: list[Tensor], op: ScaledOp) -> Prepared[Any]:
    outputs = Outputs()
    pairs = [op.in_place(tensor, outputs) for tensor in tensors]
    xs, targets = [x for x, _ in pairs], [target for _, target in pairs]
    out = None if op.factor is None else targets
    return outputs.filled_by(
        _prepare(group, reducing.all_reduce, op, tensors, targets, (xs, op.op, out))
    )


def _all_reduce_sparse(group: GroupBase, tensor: Tensor, op: ScaledOp) -> Prepared[Any]:
    """Every rank gets every rank's entries, and adds them up in the same order."""
    if op.op not in ("sum", "avg"):
        raise ValueError(f"a sparse all-reduce sums or averages; it cannot do {op.op.upper()}")
    mine = tensor.detach().coalesce().cpu()
    if op.op == "avg" and mine.dtype is torch.bool:
        raise ValueError(f"AVG of {mine.dtype} would be rounded: convert to a float type first")

    def add_up(shared: list[Any]) -> None:
        places = [arrays.to_tensor(each.copy()).view(mine.sparse_dim(), -1) for each, _ in shared]
        indices = torch.cat(places, 1)
        values = torch.cat([arrays.to_tensor(each.copy()) for _, each in shared]).view(mine.dtype)
        values = values.view(indices.shape[1], *mine.shape[mine.sparse_dim() :])
        total = torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=True)
        total = total.coalesce()
        if op.op == "avg":
            total.values().div_(len(shared), rounding_mode="trunc" if _is_integer(mine) else None)
        flat.fill([tensor], total)

    values = mine.values() if op.factor is None else (mine.values() * op.factor).to(mine.dtype)
    what = f"all_reduce[{op.op}] of {mine.dtype}{list(mine.shape)}, {mine.sparse_dim()} sparse"
    entries = [flat.read(mine.indices()), flat.read(values).view("u1")]
    return flat.ending_with(object_collectives.share(group._open, False, what, entries), add_up)


def reduce(group: GroupBase, tensor: Tensor, root: int, op: ScaledOp) -> Prepared[Any]:
    if group.rank != root:
        return _prepare(group, reducing.reduce, op, [tensor], [], (op.input(tensor), root, op.op))
    outputs = Outputs()
    x, target = op.in_place(tensor, outputs)
    out = None if x is target else target
    return outputs.filled_by(
        _prepare(group, reducing.reduce, op, [tensor], [target], (x, root, op.op, out))
    )


def reduce_scatter(
    group: GroupBase, output: Tensor, inputs: list[Tensor], op: ScaledOp
) -> Prepared[Any]:
    if len(inputs) != group.world_size:
        raise ValueError(f"input_list has {len(inputs)} tensors for {group.world_size} ranks")
    whole = torch.cat([each.detach().reshape(-1) for each in inputs])
    return _reduce_scatter(group, output, whole, [each.numel() for each in inputs], op)


def reduce_scatter_single(
    group: GroupBase, output: Tensor, input: Tensor, op: ScaledOp
) -> Prepared[Any]:
    if input.numel() != group.world_size * output.numel():
        raise ValueError(
            f"the input must have {group.world_size} times the output's {output.numel()} elements,"
            f" but has {input.numel()}"
        )
    return _reduce_scatter(group, output, input, None, op)


def _reduce_scatter(
    group: GroupBase, output: Tensor, input: Tensor, counts: list[int] | None, op: ScaledOp
) -> Prepared[Any]:
    if output.dtype != input.dtype:
        raise TypeError(f"the output is {output.dtype}, but the input is {input.dtype}")
    outputs = Outputs()
    source, out = op.input(input), outputs.add(output, _working_type(output))
    prepared = _prepare(
        group, reducing.reduce_scatter, op, [input], [out], (source, op.op, counts, out)
    )
    return outputs.filled_by(prepared)
