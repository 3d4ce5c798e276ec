"""What sees calls through torch's dispatcher, and what rests on torch's private names."""

import inspect
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.torch.nursery import on_ranks

PRELOAD = ["torch._dynamo", "torch.distributed.tensor.debug"]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.seen.append(operator.name().removeprefix("c10d::"))
        return operator(*args, **kwargs or {})


def summed(x, group=None, op=dist.ReduceOp.SUM):
    dist.all_reduce(y := x * 2, op, group)
    return y


def every_call(rank):
    """Makes each call on tensors that hold the rank, and returns what it got, by operator."""
    peer, got = 1 - rank, {}

    def mine(n=1):
        return torch.full([n], float(rank + 1))

    def pair():
        return [mine(), mine()]

    dist.all_reduce(x := mine(), dist.ReduceOp.MAX)
    got["allreduce_"] = [x], [2]
    dist.all_reduce_coalesced(xs := pair())
    got["allreduce_coalesced_"] = xs, [3, 3]
    dist.reduce(x := mine(), 1, async_op=True).wait()
    got["reduce_"] = [x], [3 if rank else 1]
    dist.reduce_scatter(x := mine(), pair())
    got["reduce_scatter_"] = [x], [3]
    dist.reduce_scatter_tensor(x := mine(), mine(2))
    got["_reduce_scatter_base_"] = [x], [3]
    dist.group.WORLD.reduce_scatter_tensor_coalesced(xs := [mine()], [mine(2)]).wait()
    got["reduce_scatter_tensor_coalesced_"] = xs, [3]
    dist.broadcast(x := mine(), 1)
    got["broadcast_"] = [x], [2]
    dist.all_gather(xs := pair(), mine())
    got["allgather_"] = xs, [1, 2]
    dist.all_gather_coalesced(lists := [[mine()], [mine()]], [mine()])
    got["allgather_coalesced_"] = lists[0] + lists[1], [1, 2]
    dist.all_gather_into_tensor(x := mine(2), mine())
    got["_allgather_base_"] = [x], [1, 2]
    dist.group.WORLD.allgather_into_tensor_coalesced(xs := [mine(2)], [mine()]).wait()
    got["allgather_into_tensor_coalesced_"] = xs, [1, 2]
    xs = pair()
    dist.gather(mine(), xs if rank else None, 1)
    got["gather_"] = xs, [1, 2] if rank else [1, 1]
    dist.scatter(x := mine(), pair() if rank else None, 1)
    got["scatter_"] = [x], [2]
    dist.all_to_all(xs := pair(), pair())
    got["alltoall_"] = xs, [1, 2]
    dist.all_to_all_single(x := mine(2), mine(2))
    got["alltoall_base_"] = [x], [1, 2]
    receive = dist.irecv(x := mine(), peer, tag=5)
    dist.send(mine(), peer, tag=5)
    receive.wait()
    got["recv_"] = got["send"] = [x], [peer + 1]
    dist.barrier()
    got["barrier"] = [], []
    return got


@on_ranks(2)
def test_a_mode_sees_every_call_and_the_results_are_right(rank, size):
    with Recording() as mode:
        got = every_call(rank)
        dist.send(torch.ones(1), 1 - rank)
        assert dist.recv(torch.zeros(1)) == 1 - rank
    assert mode.seen == [*got, "send", "recv_any_source_"]
    for name, (tensors, expected) in got.items():
        assert [value for x in tensors for value in x.tolist()] == expected, name

    half, mine = dist._make_nccl_premul_sum(0.5), torch.full([2], rank + 1.0)
    with Recording() as mode:
        dist.all_reduce(everywhere := mine.clone(), half)
        dist.reduce(on_root := mine.clone(), 1, half, async_op=True).wait()
        dist.reduce_scatter_tensor(piece := torch.zeros(1), mine, half)
    assert mode.seen == ["allreduce_", "reduce_", "_reduce_scatter_base_"]
    assert (everywhere.tolist(), piece.tolist()) == ([1.5, 1.5], [1.5])
    assert (on_root.tolist(), mine.tolist()) == ([1.5 if rank else 1] * 2, [rank + 1] * 2)


@on_ranks(2)
def test_meta_and_fake_tensors_need_no_other_rank(rank, size):
    def calls(device):
        x, whole = torch.ones(2, device=device), torch.ones(4, device=device)
        dist.broadcast(whole[::2], 0)
        dist.all_gather([x, x.clone()], x, async_op=True).wait()
        dist.all_gather_into_tensor(whole, x)
        dist.reduce_scatter_tensor(x, whole)
        dist.all_to_all_single(whole, whole.clone())
        dist.send(x, 0)
        dist.recv(x, 0)
        return summed(x)

    if rank:
        assert calls("meta").is_meta
        with torch._subclasses.FakeTensorMode():
            fake = calls("cpu")
        assert summed(fake).shape == (2,)
    assert summed(torch.ones(1)) == 4


@on_ranks(2)
def test_a_traced_graph_communicates_when_it_is_run(rank, size):
    from torch.fx.experimental.proxy_tensor import make_fx

    half = dist._make_nccl_premul_sum(0.5)
    for options in {"tracing_mode": "real"}, {"tracing_mode": "fake"}, {"pre_dispatch": True}:
        graph = make_fx(lambda x: summed(x), **options)(torch.ones(2))
        assert graph(torch.full([2], 1.0 + rank)).tolist() == [6, 6]
        graph = make_fx(lambda x: summed(x, op=half), **options)(torch.ones(2))
        assert graph(torch.full([2], 1.0 + rank)).tolist() == [3, 3]


@on_ranks(2, quiet=False)
def test_torchscripts_tracer_refuses_a_collective_as_on_gloo(rank, size):
    warnings.simplefilter("ignore")  # that it is deprecated
    for group in None, dist.new_group(backend="gloo"):
        with pytest.raises(RuntimeError, match="ProcessGroup"):
            torch.jit.trace(lambda x, group=group: summed(x, group), torch.ones(2))


@on_ranks(2)
def test_debugging_and_transforms_see_what_they_see_on_gloo(rank, size):
    from torch.distributed.tensor.debug import CommDebugMode

    def observe(group):
        with CommDebugMode() as mode:
            total = summed(torch.ones(1), group)
        gradient, value = torch.func.grad_and_value(lambda x: summed(x, group).sum())(total)
        return mode.get_total_counts(), total.item(), gradient.item(), value.item()

    assert observe(None) == observe(dist.new_group(backend="gloo")) == (1, 4, 2, 16)
    with pytest.raises(RuntimeError, match="allreduce_"):
        torch.func.vmap(summed)(torch.ones(2, 2))


@on_ranks(2, quiet=False)
def test_the_built_in_fp16_hook(rank, size):
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    for step in 1, 2:
        model(torch.tensor([1.0 + rank, 1 + 2**-15])).sum().backward()
        assert model.module.weight.grad.tolist() == [[1.5 * step, step]]
    loss = model(torch.ones(2)).sum()
    with pytest.raises(RuntimeError, match="calls disagree"):
        loss.backward() if rank else dist.all_reduce(torch.ones(7))


def test_the_functions_that_the_backend_knows_by_name():
    """`ringcomm.torch.private` looks for these on the stack."""
    c10d = dist.distributed_c10d
    for function, name, calls in [
        (dist.send, "send", "isend("),
        (dist.recv, "recv", "irecv("),
        (dist.all_reduce, "all_reduce", "group.allreduce([tensor], opts)"),
        (dist.algorithms.Join.notify_join_context, "notify_join_context", "async_op=True"),
    ]:
        assert inspect.unwrap(function).__code__.co_name == name
        assert calls in inspect.getsource(function)
    assert inspect.unwrap(dist.send).__code__.co_filename == c10d.__file__
    assert dist.send.__code__.co_filename == dist.c10d_logger.__file__
    assert hasattr(dist, "set_timeout") or c10d._set_pg_timeout.__name__ == "_set_pg_timeout"
