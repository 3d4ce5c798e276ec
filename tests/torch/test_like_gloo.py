"""Unusual calls that Gloo accepts. Each runs on the real Gloo and on ringcomm, to the same end."""

import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import ringcomm.torch
from tests.torch.nursery import on_ranks
from tests.torch.test_dispatcher import Recording

PRELOAD = ["torch._dynamo"]
CPU, MINUTE, MAX = torch.device("cpu"), timedelta(minutes=1), dist.ReduceOp.MAX


def numbers(rank):
    """A maker of tensors that differ from each other, and from those of other ranks."""
    starts = itertools.count(1 + 1000 * rank, 10)
    return lambda length=2: torch.arange(length, dtype=torch.int32) + next(starts)


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.to_dense().contiguous().view(torch.uint8).tolist()
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def other_dtypes(group, rank, size):
    new = numbers(rank)

    def mine(length=2):
        return new(length).view([torch.int32, torch.uint8, torch.float16][rank])

    def each():
        return [mine() for _ in range(size)]

    dist.broadcast(x := mine(), 1, group)
    yield x
    dist.all_gather(xs := each(), mine(), group)
    yield xs
    dist.all_gather_into_tensor(x := mine(2 * size), mine(), group)
    yield x
    dist.all_gather_coalesced(lists := [[x] for x in each()], [mine()], group)
    yield lists
    group.allgather_into_tensor_coalesced(xs := [mine(2 * size)], [mine()]).wait()
    yield xs
    dist.gather(mine(), xs := each() if rank == 2 else None, 2, group)
    yield xs
    dist.scatter(x := mine(), each() if rank == 2 else None, 2, group)
    yield x
    dist.all_to_all_single(x := mine(2 * size).view(size, -1), mine(2 * size), group=group)
    yield x
    for sent, src in (mine(), (rank - 1) % size), (torch.ones(3, dtype=torch.int8), None):
        sending = dist.isend(sent, (rank + 1) % size, group)
        yield dist.recv(x := mine(), src, group), x
        sending.wait()


def several_tensors(group, rank, size):
    new = numbers(rank)
    for name in "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
        work = group.allreduce(xs := [new() for _ in range(rank + 1)], getattr(dist.ReduceOp, name))
        yield xs, work.get_future().wait()
    group.allreduce(xs := [3.0 * new(), 3.0 * new()], dist.ReduceOp.AVG).wait()
    yield xs[0].round()  # Gloo leaves the sum in the others
    group.allreduce(xs := [new().to_sparse(), new().to_sparse()]).wait()
    yield xs
    options = c10d.BroadcastOptions()
    options.rootRank, options.rootTensor = 2, 1
    group.broadcast(xs := [new(), new(), new()], options).wait()
    yield xs
    lists = [[new() for _ in range(2 * size)] for _ in range(2)]
    group.allgather(lists, [new(), new()]).wait()
    yield lists


def short_forms_and_keywords(group, rank, size):
    new = numbers(rank)

    def each(here=True):
        return [new() for _ in range(size * here)]

    def by_position_and_by_name(method, make, result=lambda given: list(given.values())[:1]):
        method(*(given := make()).values()).wait()
        first = result(given)
        method(**(given := make())).wait()
        return first, result(given)

    root, limit = {"root": 1}, {"timeout": MINUTE}
    splits = {"output_split_sizes": [1] * size, "input_split_sizes": []}
    for method, make in [
        (group.allreduce, lambda: {"tensor": new(), "op": MAX} | limit),
        (group.allreduce, lambda: {"tensors": [new()], "opts": c10d.AllreduceOptions()}),
        (group.allreduce_coalesced, lambda: {"tensors": each()}),
        (group.broadcast, lambda: {"tensor": new()} | root | limit),
        (group.allgather, lambda: {"output_tensors": each(), "input_tensor": new()} | limit),
        (group.allgather, lambda: {"output_tensors": [each()], "input_tensors": [new()]}),
        (
            group.allgather_coalesced,
            lambda: {"output_lists": [[x] for x in each()], "input_list": [new()]},
        ),
        (group._allgather_base, lambda: {"output": new(2 * size), "input": new()}),
        (group.gather, lambda: {"output_tensors": each(rank == 1), "input_tensor": new()} | root),
        (group.scatter, lambda: {"output_tensor": new(), "input_tensors": each(rank == 1)} | root),
        (group._reduce_scatter_base, lambda: {"outputTensor": new(), "inputTensor": new(2 * size)}),
        (group.alltoall_base, lambda: {"output": new(size), "input": new(size)} | splits | limit),
        (group.barrier, lambda: limit),
    ]:
        yield by_position_and_by_name(method, make)
    yield by_position_and_by_name(
        group.reduce,
        lambda: {"tensor": new()} | root | {"op": MAX} | limit,
        lambda given: rank == 1 and given["tensor"],  # Gloo overwrites it elsewhere
    )
    sending = group.send(tensors=[new()], dstRank=(rank + 1) % size, tag=3)
    group.recv(xs := [new()], srcRank=(rank - 1) % size, tag=3).wait()
    sending.wait()
    yield xs


def sequence_numbers(group, rank, size):
    start, x = group._get_sequence_number_for_group(), torch.ones(1)
    for call in [
        lambda: dist.all_reduce(x, group=group),
        lambda: dist.all_reduce(x, MAX, group, async_op=True).wait(),
        lambda: dist.all_gather([x.clone() for _ in range(size)], x, group),
        lambda: dist.barrier(group),
        lambda: rank < 2 and (dist.recv if rank else dist.send)(x, 1 - rank, group),
    ]:
        call()
        yield [each._get_sequence_number_for_group() - start for each in (group, backend_of(group))]


def backend_of(group):
    return group._get_backend(CPU)


def backend_properties(group, rank, size):
    backend = backend_of(group)
    options = backend.options
    yield options._timeout, options.global_ranks_in_group, options.group_name == group.group_name
    backend._set_default_timeout(2 * MINUTE)
    yield backend.options._timeout, backend.options.backend == group.name()
    yield backend.supports_coalescing, backend.supports_shrinking, backend.supports_time_estimate
    yield backend.supports_tensor_alloc(CPU), backend.eager_connect_single_device(CPU)


def check_splitting(groups, gloo, rank):
    """Before torch 2.14, Gloo sorts the ranks. Its split also hangs at times, so it is not run."""
    sorts = torch.__version__ < "2.14"
    for group in groups if sorts else [gloo, *groups]:
        part = group.split_group([2, 0], group_name=(name := f"{group.group_name}/part"))
        part.allreduce(x := torch.tensor([rank + 1])).wait()
        assert (part.rank(), part.size()) == ((rank if sorts else 2 - rank) // 2, 2)
        assert (part.group_name, x.item()) == (name, 4)


@on_ranks(3, backend="gloo", quiet=False)
def test_the_results_are_gloos(rank, size):
    def results(case, group):
        return [plain(each) for each in case(group, rank, size)]

    gloo, named = (dist.new_group(timeout=MINUTE, backend=name) for name in ("gloo", "ringcomm"))
    ringcomm.torch.replace_gloo()
    stand_in = dist.new_group(timeout=MINUTE, backend="gloo")
    assert (type(gloo), type(stand_in).__name__) == (dist.ProcessGroup, "GlooStandIn")

    if rank != 1:
        check_splitting([stand_in, named], gloo, rank)
    for case in several_tensors, short_forms_and_keywords, sequence_numbers, backend_properties:
        expected = results(case, gloo)
        assert results(case, stand_in) == expected, case.__name__
        assert results(case, named) == expected, case.__name__
    for case in other_dtypes, several_tensors:
        expected = results(case, gloo)
        assert results(case, stand_in) == expected, case.__name__
        with Recording():
            assert results(case, stand_in) == expected, case.__name__

    if rank:
        with pytest.raises(ValueError, match="only the root"):
            stand_in.gather([torch.ones(1)] * size, torch.ones(1), 0)
    with pytest.raises(ringcomm.MismatchError, match=r"uint8\[8\](.|\n)*uint8\[4\]"):
        dist.all_gather_into_tensor(
            *torch.ones(size + 1).to(torch.float if rank else torch.double).split(size), stand_in
        )
    x = torch.ones(1, dtype=torch.float if rank else torch.int)
    with pytest.raises(ringcomm.MismatchError, match=r"int32(.|\n)*float32"):
        dist.all_gather([x.clone() for _ in range(size)], x, named)


@on_ranks(1)
def test_forms_that_torch_does_not_have_are_refused(rank, size):
    group, x = dist.group.WORLD, torch.ones(2)
    for error, text, call in [
        (TypeError, "takes no root", lambda: group.allreduce(x, root=0)),
        (TypeError, "takes no colour", lambda: group.barrier(colour=1)),
        (TypeError, "missing its input", lambda: group.allgather([x])),
        (TypeError, "twice", lambda: group.allreduce(x, MAX, op=MAX)),
        (ValueError, "one or more", lambda: group.allreduce([])),
        (ValueError, "one dtype", lambda: group.broadcast([x, x.int()])),
        (ValueError, "2 lists of 2", lambda: group.allgather([[x, x]], [x, x])),
        (ValueError, "list of one", lambda: group.reduce([x, x])),
        (ValueError, "group of 1", lambda: group.split_group([0, -1])),
        (NotImplementedError, "merge", lambda: group.merge_remote_group(dist.HashStore(), 2)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert group.split_group([1]) is None
    assert group._get_sequence_number_for_group() == 0
