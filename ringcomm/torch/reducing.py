"""torch's reducing collectives, as ringcomm's operations. Each returns the coroutine to run."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm.base import start
from ringcomm.engine.call import Call
from ringcomm.operations import reducing, uneven
from ringcomm.reductions import ReduceOp
from ringcomm.support import arrays
from ringcomm.torch import rows
from ringcomm.torch.rows import Outputs, Running

_OPS = {int(getattr(dist.ReduceOp, op.name)): op for op in ReduceOp}
_PREMULTIPLIED = int(dist.ReduceOp.RedOpType.PREMUL_SUM)  # type: ignore[attr-defined]


class Op(NamedTuple):
    op: ReduceOp
    factor: Tensor | float | None = None
    """What each rank multiplies its input by first."""

    @staticmethod
    def of(given: Any) -> "Op":
        """From torch's options, its `ReduceOp`, or one of that class's constants."""
        given = getattr(given, "reduceOp", given)
        number = getattr(given, "op", given).value
        if number == _PREMULTIPLIED:
            return Op(ReduceOp.SUM, given.factor)
        if number not in _PLAIN:
            raise ValueError(f"{given} is not a reduction")
        return _PLAIN[number]

    def input(self, tensor: Tensor) -> rows.Row:
        if self.factor is None and _working_type(tensor) is tensor.dtype:
            return rows.read(tensor)
        values = tensor.detach().to(_working_type(tensor))
        if self.factor is not None:
            if not (values.is_floating_point() or values.is_complex()):
                raise TypeError(f"PREMUL_SUM needs floating-point tensors, not {tensor.dtype}")
            values = (values * self.factor).to(values.dtype)
        return rows.read(values)

    def in_place(self, tensor: Tensor, outputs: Outputs) -> tuple[rows.Row, rows.Row]:
        """The operation's input and output, for a result that replaces `tensor`."""
        target = outputs.row(tensor, _working_type(tensor))
        return target if self.factor is None else self.input(tensor), target


_PLAIN = {number: Op(op) for number, op in _OPS.items()}
SUM = Op(ReduceOp.SUM)


def _working_type(tensor: Tensor) -> torch.dtype:
    """8-bit floats have no arithmetic. They are reduced as float32, and rounded once."""
    dtype = tensor.dtype
    return torch.float32 if dtype.itemsize == 1 and dtype.is_floating_point else dtype


def all_reduce(call: Call, tensor: Tensor, op: Op) -> Running:
    if tensor.is_sparse:
        return _all_reduce_sparse(call, tensor, op)
    if op.factor is None and tensor.itemsize > 1 and rows.is_direct(tensor):
        return start(reducing.all_reduce, call, (rows.row(tensor), op.op), {})
    outputs = Outputs()
    source, target = op.in_place(tensor, outputs)
    out = {} if source is target else {"out": target}
    return outputs.after(start(reducing.all_reduce, call, (source, op.op), out))


def all_reduce_many(call: Call, tensors: list[Tensor], op: Op) -> Running:
    outputs = Outputs()
    pairs = [op.in_place(tensor, outputs) for tensor in tensors]
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    out = {} if op.factor is None else {"out": targets}
    return outputs.after(start(reducing.all_reduce, call, (sources, op.op), out))


async def _all_reduce_sparse(call: Call, tensor: Tensor, op: Op) -> None:
    """Every rank gets every rank's entries, and adds them up in the same order."""
    if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"a sparse all-reduce sums or averages; it cannot do {op.op.name}")
    mine = tensor.detach().coalesce().cpu()
    if op.op is ReduceOp.AVG and not (mine.is_floating_point() or mine.is_complex()):
        raise ValueError(f"AVG of {mine.dtype} would be rounded: convert to a float type first")
    values = mine.values() if op.factor is None else (mine.values() * op.factor).to(mine.dtype)
    what = f"all_reduce[{op.op}] of {mine.dtype}{list(mine.shape)}, {mine.sparse_dim()} sparse"
    entries = [rows.read(mine.indices()), rows.read(values).view("u1")]
    shared = await uneven.share(call, what, entries, None, None, None)
    places = [arrays.to_tensor(each.copy()).view(mine.sparse_dim(), -1) for each, _ in shared]
    indices = torch.cat(places, 1)
    values = torch.cat([arrays.to_tensor(each.copy()) for _, each in shared]).view(mine.dtype)
    values = values.view(indices.shape[1], *mine.shape[mine.sparse_dim() :])
    total = torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=True).coalesce()
    if op.op is ReduceOp.AVG:
        total /= call.context.size
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.to(tensor.device))
    rows.settle(tensor)


def reduce(call: Call, tensor: Tensor, root: int, op: Op) -> Running:
    if call.context.rank != root:
        return start(reducing.reduce, call, (op.input(tensor), root, op.op), {})
    outputs = Outputs()
    source, target = op.in_place(tensor, outputs)
    out = {} if source is target else {"out": target}
    return outputs.after(start(reducing.reduce, call, (source, root, op.op), out))


def reduce_scatter(call: Call, output: Tensor, inputs: list[Tensor], op: Op) -> Running:
    context, counts = call.context, [each.numel() for each in inputs]
    if len(inputs) != context.size:
        raise ValueError(f"input_list has {len(inputs)} tensors for {context.size} ranks")
    whole = torch.cat([each.detach().reshape(-1) for each in inputs])
    return _reduce_scatter(call, output, whole, counts, op)


def reduce_scatter_single(call: Call, output: Tensor, input: Tensor, op: Op) -> Running:
    size = call.context.size
    if input.numel() != size * output.numel():
        raise ValueError(
            f"the input must have {size} times the output's {output.numel()} elements,"
            f" but has {input.numel()}"
        )
    return _reduce_scatter(call, output, input, None, op)


def _reduce_scatter(
    call: Call, output: Tensor, input: Tensor, counts: list[int] | None, op: Op
) -> Running:
    if output.dtype != input.dtype:
        raise TypeError(f"the output is {output.dtype}, but the input is {input.dtype}")
    outputs = Outputs()
    options = {"counts": counts, "out": outputs.row(output, _working_type(output))}
    return outputs.after(start(reducing.reduce_scatter, call, (op.input(input), op.op), options))
