"""torch's calls that move data, as ringcomm's operations. Each returns the coroutine to run."""

import itertools
import math

import numpy as np
from torch import Tensor

from ringcomm.base import start
from ringcomm.engine.call import Call
from ringcomm.operations import messages, moving, ragged, uneven
from ringcomm.operations.common import check_rank
from ringcomm.torch import rows
from ringcomm.torch.rows import Outputs, Row, Running


def barrier(call: Call) -> Running:
    return start(moving.barrier, call, (), {})


def broadcast(call: Call, tensor: Tensor, root: int) -> Running:
    outputs = Outputs()
    row = rows.read(tensor) if call.context.rank == root else outputs.row(tensor)
    return outputs.after(start(moving.broadcast, call, (row, root), {}))


def all_gather_single(call: Call, output: Tensor, input: Tensor) -> Running:
    size, outputs = call.context.size, Outputs()
    if output.numel() != size * input.numel():
        raise ValueError(
            f"the output must have {size} times the input's {input.numel()} elements,"
            f" but has {output.numel()}"
        )
    out = outputs.row(output).reshape(size, input.numel())
    return outputs.after(start(moving.all_gather, call, (rows.read(input),), {"out": out}))


def gather(call: Call, tensors: list[Tensor], input: Tensor, root: int | None) -> Running:
    """To `root`, or with none to all. The ranks' sizes may differ."""
    context, outputs, source = call.context, Outputs(), rows.read(input)
    if root is None or check_rank(context, "dst", root) == context.rank:
        _check_own(call, tensors, input)
    targets = [outputs.row(tensor) for tensor in tensors]
    if type(source) is not np.ndarray:
        operation = uneven.all_gather_v if root is None else uneven.gather_v
        arguments = (source,) if root is None else (source, root)
        return outputs.after(_unpack(start(operation, call, arguments, {}), targets))
    others = targets[: context.rank] + targets[context.rank + 1 :]
    if any(np.may_share_memory(source, target) for target in others):
        source = source.copy()
    name = "all_gather" if root is None else "gather"
    route = ragged.route(context, name, name, root, None, source.dtype)
    pieces, wanted = {context.rank: source}, dict(enumerate(targets))
    return outputs.after(ragged.exchange(call, route, pieces, wanted, None, None))


def _check_own(call: Call, tensors: list[Tensor], mine: Tensor) -> None:
    size, rank = call.context.size, call.context.rank
    if len(tensors) != size:
        raise ValueError(f"the list has {len(tensors)} tensors for {size} ranks")
    if tensors[rank].numel() != mine.numel():
        raise ValueError(
            f"this rank's tensor has {mine.numel()} elements,"
            f" but its entry in the list has {tensors[rank].numel()}"
        )


async def _unpack(gathering: Running, targets: list[Tensor]) -> None:
    for rank, (target, piece) in enumerate(zip(targets, await gathering or (), strict=True)):
        if len(piece) != len(target):
            raise ValueError(f"rank {rank} gave {len(piece)} elements for room for {len(target)}")
        target.data.copy_(piece)
        rows.settle(target)


def scatter(call: Call, output: Tensor, tensors: list[Tensor], root: int) -> Running:
    outputs = Outputs()
    if call.context.rank == root:
        _check_own(call, tensors, output)
    pieces = [rows.read(tensor) for tensor in tensors]
    return outputs.after(start(uneven.scatter, call, (pieces, root), {"out": outputs.row(output)}))


def all_to_all(call: Call, tensors: list[Tensor], inputs: list[Tensor]) -> Running:
    outputs = Outputs()
    pieces, out = [rows.read(each) for each in inputs], [outputs.row(each) for each in tensors]
    return outputs.after(start(uneven.all_to_all, call, (pieces,), {"out": out}))


def all_to_all_single(
    call: Call, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int]
) -> Running:
    size, outputs = call.context.size, Outputs()
    pieces = _split(rows.read(input), input, input_splits, size)
    out = _split(outputs.row(output), output, output_splits, size)
    return outputs.after(start(uneven.all_to_all, call, (pieces,), {"out": out}))


def _split(row: Row, tensor: Tensor, splits: list[int], ranks: int) -> list[Row]:
    """Cut the `row` of `tensor` as `splits` cut its first axis; into equal parts if it is empty."""
    length, *rest = tensor.shape or (1,)
    if not splits and length % ranks:
        raise ValueError(f"{length} rows do not divide equally among {ranks} ranks")
    splits = splits or [length // ranks] * ranks
    if len(splits) != ranks or min(splits) < 0 or sum(splits) != length:
        raise ValueError(f"split sizes {splits} do not divide {length} rows among {ranks} ranks")
    edges = itertools.accumulate((math.prod(rest) * count for count in splits), initial=0)
    return [row[begin:end] for begin, end in itertools.pairwise(edges)]


def send(call: Call, tensor: Tensor, dst: int, tag: int) -> Running:
    return start(messages.send, call, (rows.read(tensor), dst, tag), {})


def recv(call: Call, tensor: Tensor, src: int | None, tag: int) -> Running:
    """The coroutine's result is the sender."""
    outputs = Outputs()
    out = {"out": outputs.row(tensor)}
    if src is None:
        return outputs.after(_sender(start(messages.recv_any, call, (tag,), out), src))
    return outputs.after(_sender(start(messages.recv, call, (src, tag), out), src))


async def _sender(receiving: Running, src: int | None) -> int:
    result = await receiving
    return int(result[0]) if src is None else src
