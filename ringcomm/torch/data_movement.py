"""torch's calls that move data, each prepared as one of ringcomm's operations.

With `raw`, a call sees only the bytes of its tensors.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringcomm.base import GroupBase, route
from ringcomm.engine import Prepared, Receive, Request
from ringcomm.operations import barriers, data_movement, messages, shapes, vcollectives
from ringcomm.operations.checks import check_rank
from ringcomm.torch import flat
from ringcomm.torch.flat import Flat, Outputs, collective


def barrier(group: GroupBase) -> Prepared[Any]:
    return barriers.barrier(group._open, False)


def broadcast(
    group: GroupBase, tensors: list[Tensor], root: int, index: int, raw: bool
) -> Prepared[Any]:
    """Fill all of `tensors` with the root's `tensors[index]`."""
    if not 0 <= index < len(tensors):
        raise ValueError(f"rootTensor is {index}, but the list has {len(tensors)} tensors")
    tensor, outputs = tensors[index], Outputs(raw)
    if len(tensors) > 1:
        flat.check_alike(tensors)
        others = [each for each in tensors if each is not tensor]
        first = broadcast(group, [tensor], root, 0, raw)
        return flat.ending_with(first, lambda _: flat.fill(others, tensor))
    x = flat.read(tensor, raw) if group.rank == root else outputs.add(tensor)
    return outputs.filled_by(collective(group, data_movement.broadcast, x, root))


def gather_single(
    group: GroupBase, output: Tensor, input: Tensor, root: int | None, raw: bool
) -> Prepared[Any]:
    """Into one tensor on `root`, or on all ranks if that is `None`."""
    size, outputs, source = group.world_size, Outputs(raw), flat.read(input, raw)
    if root not in (None, group.rank):
        return collective(group, data_movement.gather, source, root)
    if output.numel() != size * input.numel():
        raise ValueError(
            f"the output must have {size} times the input's {input.numel()} elements,"
            f" but has {output.numel()}"
        )
    if output.dtype != input.dtype:
        raise ValueError(f"the output is {output.dtype}, but the input is {input.dtype}")
    out = outputs.add(output).reshape(size, len(source))
    if root is None:
        return outputs.filled_by(collective(group, data_movement.all_gather, source, out))
    return outputs.filled_by(collective(group, data_movement.gather, source, root, out))


def gather_several(
    group: GroupBase, lists: list[list[Tensor]], inputs: list[Tensor], raw: bool
) -> Prepared[Any]:
    """Fill each of `lists` with the `inputs` of rank 0, then those of rank 1, and so on."""
    count = group.world_size * len(inputs)
    if len(lists) != len(inputs) or any(len(each) != count for each in lists):
        raise ValueError(f"the outputs must be {len(inputs)} lists of {count} tensors")
    flat.check_alike([*inputs, *itertools.chain(*lists)])
    for each in lists:
        Outputs().add_each(each)
    mine = torch.stack([each.detach().to(inputs[0].device) for each in inputs])
    whole = mine.new_empty((count, *mine.shape[1:]))

    def copy_out(_: object) -> None:
        for piece, *targets in zip(whole, *lists, strict=True):
            flat.fill(targets, piece)

    return flat.ending_with(gather_single(group, whole, mine, None, raw), copy_out)


def gather(
    group: GroupBase, tensors: list[Tensor], input: Tensor, root: int | None, raw: bool
) -> Prepared[Any]:
    """To `root`, or to all ranks if that is `None`. The ranks' sizes may differ."""
    comm, outputs, source = group._open, Outputs(raw), flat.read(input, raw)
    if root is None or check_rank(comm, "dst", root) == comm.rank:
        _check_own(group, tensors, input)
    elif tensors:
        raise ValueError(f"only the root, rank {root}, gives a list to gather into")
    targets = outputs.add_each(tensors)
    if type(source) is not np.ndarray:
        operation = vcollectives.all_gather_v if root is None else vcollectives.gather_v
        gathering = collective(group, operation, source, *([] if root is None else [root]))
        return outputs.filled_by(flat.ending_with(gathering, partial(_copy_pieces, targets)))
    name = "all_gather" if root is None else "gather"
    how: shapes.Labelled = comm.plans[shapes.Labelled, name, name, root, None, False, source.dtype]
    return outputs.filled_by(how.prepare({comm.rank: source}, dict(enumerate(targets)), None, None))


def _check_own(group: GroupBase, tensors: list[Tensor], mine: Tensor) -> None:
    size, rank = group.world_size, group.rank
    if len(tensors) != size:
        raise ValueError(f"the list has {len(tensors)} tensors for {size} ranks")
    if tensors[rank].numel() != mine.numel():
        raise ValueError(
            f"this rank's tensor has {mine.numel()} elements,"
            f" but its entry in the list has {tensors[rank].numel()}"
        )


def _copy_pieces(targets: list[Tensor], pieces: list[Tensor] | None) -> None:
    for rank, (target, piece) in enumerate(zip(targets, pieces or (), strict=True)):
        if len(piece) != len(target):
            raise ValueError(f"rank {rank} gave {len(piece)} elements for room for {len(target)}")
        target.data.copy_(piece)
        flat.synchronize(target)


def scatter(
    group: GroupBase, output: Tensor, tensors: list[Tensor], root: int, raw: bool
) -> Prepared[Any]:
    outputs = Outputs(raw)
    if group.rank == root:
        _check_own(group, tensors, output)
    pieces, out = [flat.read(tensor, raw) for tensor in tensors], outputs.add(output)
    return outputs.filled_by(collective(group, vcollectives.scatter, pieces, root, out))


def all_to_all(
    group: GroupBase, tensors: list[Tensor], inputs: list[Tensor], raw: bool
) -> Prepared[Any]:
    outputs = Outputs(raw)
    pieces, out = [flat.read(each, raw) for each in inputs], outputs.add_each(tensors)
    return outputs.filled_by(collective(group, vcollectives.all_to_all, pieces, out))


def all_to_all_single(
    group: GroupBase, output: Tensor, input: Tensor, received: list[int], sent: list[int], raw: bool
) -> Prepared[Any]:
    size, outputs = group.world_size, Outputs(raw)
    pieces = _split(flat.read(input, raw), input, sent, size)
    out = _split(outputs.add(output), output, received, size)
    return outputs.filled_by(collective(group, vcollectives.all_to_all, pieces, out))


def _split(whole: Flat, tensor: Tensor, splits: list[int], ranks: int) -> list[Flat]:
    """Cut the flattened `tensor` as `splits` cut its first axis, or equally if there are none."""
    length = len(tensor) if tensor.ndim else 1
    if not splits and length % ranks:
        raise ValueError(f"{length} rows do not divide equally among {ranks} ranks")
    splits = splits or [length // ranks] * ranks
    if len(splits) != ranks or min(splits) < 0 or sum(splits) != length:
        raise ValueError(f"split sizes {splits} do not divide {length} rows among {ranks} ranks")
    edges = itertools.accumulate((len(whole) // (length or 1) * n for n in splits), initial=0)
    return [whole[begin:end] for begin, end in itertools.pairwise(edges)]


def send(
    group: GroupBase, tensor: Tensor, dst: int, tag: int, raw: bool, sync: bool
) -> Request[Any]:
    comm, x = group._comm or group._open, flat.read(tensor, raw)
    args = x.reshape(tensor.shape) if comm.strict else x, dst, tag, sync
    return route(group, messages.send, args)(comm, *args)  # type: ignore[no-any-return]


def recv(group: GroupBase, tensor: Tensor, src: int | None, tag: int, raw: bool) -> Request[Any]:
    """Unless the group is strict, a shorter message fills the start of `tensor`."""
    if (out := flat.view(tensor, raw)) is None:
        outputs = Outputs()
        return outputs.filled_by(recv(group, outputs.copy_of(tensor), src, tag, raw))
    comm = group._comm or group._open
    out = out.reshape(tensor.shape) if comm.strict else out
    args = (tag, out) if src is None else (src, tag, out)
    operation = messages.recv_any if src is None else messages.recv
    request: Request[Any] = route(group, operation, args)(comm, *args)
    if type(request) is Receive:
        request.takes_shorter = not comm.strict
    return request
