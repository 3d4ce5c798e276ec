"""torch's ways to train in parallel, each against the weights that one process arrives at."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.torch.nursery import on_ranks, scratch

PRELOAD = [
    *("torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"),
    *("torch.distributed.optim", "torch.distributed.pipelining"),
    "torch.distributed.tensor.parallel",
]
STEPS, BATCH = 3, 12


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 4))


def batch(step, rank=0, size=1):
    """`rank`'s share of a step's inputs."""
    return torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, rank=0, size=1, optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in range(STEPS):
        model(batch(step, rank, size)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def check(model, tolerance=1e-5, build=network):
    assert_close(weights(model), weights(train(build())), rtol=0, atol=tolerance)


def mesh(*shape, names=None):
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


def sharded(model, on):
    for part in (model[0], model[2], model):
        dist.fsdp.fully_shard(part, mesh=on)
    return model


def tensor_parallel(model, on):
    parallel = dist.tensor.parallel
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, on, plan)


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 0.0001}, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=str,
)
@on_ranks(3)
def test_ddp(rank, size, options):
    model = network()
    model[0].bias.data += rank  # DDP must replace this with rank 0's
    check(train(DistributedDataParallel(model, **options), rank, size))


@on_ranks(2)
def test_ddp_hooks(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    # At full rank the approximation is exact, and with no least rate it is used all the same.
    state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2, min_compression_rate=0)
    for hook, given, tolerance in [
        (default_hooks.allreduce_hook, None, 1e-5),
        (default_hooks.fp16_compress_hook, None, 1e-3),
        (powerSGD_hook.powerSGD_hook, state, 1e-4),
    ]:
        model = DistributedDataParallel(network())
        model.register_comm_hook(given, hook)
        check(train(model, rank, size), tolerance)
    assert state.p_memory_dict


@on_ranks(2)
def test_ddp_no_sync(rank, size):
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    for step in range(STEPS):
        first, second = batch(step, rank, size).chunk(2)
        with model.no_sync():
            (model(first).square().mean() / 2).backward()
        (model(second).square().mean() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    check(model)


@on_ranks(2)
def test_ddp_join(rank, size):
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    with model.join(divide_by_initial_world_size=False):
        for step in range(STEPS if rank else 1):
            model(batch(step) if step else batch(0, rank, size)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    check(model)


class Lookup(nn.Module):
    """Has a sparse gradient, and a layer that is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.unused = nn.Embedding(40, 4, sparse=True), nn.Linear(2, 2)

    def forward(self, x):
        return self.table((x.abs() * 9).long())


@on_ranks(2, quiet=False)
def test_ddp_unused_parameters_and_sparse_gradients(rank, size):
    model = DistributedDataParallel(Lookup(), find_unused_parameters=True)
    check(train(model, rank, size), build=Lookup)


@on_ranks(3)
def test_zero(rank, size):
    model = DistributedDataParallel(network())
    optimizer = dist.optim.ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
    )
    check(train(model, rank, size, optimizer))
    optimizer.consolidate_state_dict(0)
    assert rank or len(optimizer.state_dict()["state"]) == 4


@on_ranks(3)
def test_fsdp2(rank, size):
    check(train(sharded(network(), mesh(size)), rank, size))


@on_ranks(4, quiet=False)
def test_meshes_of_two_dimensions(rank, size):
    check(train(sharded(network(), mesh(2, 2, names=("replicate", "shard"))), rank, size))
    grid = mesh(2, 2, names=("dp", "tp"))
    check(train(sharded(tensor_parallel(network(), grid["tp"]), grid["dp"]), rank // 2, 2))


@on_ranks(2)
def test_tensor_parallel(rank, size):
    check(train(tensor_parallel(network(), mesh(size))))


@on_ranks(3, quiet=False)
def test_dtensor(rank, size):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    line, whole = mesh(size), batch(0)[:7]
    rows = distribute_tensor(whole + rank, line, [Shard(0)])
    for placement in (Shard(1), Replicate()):
        assert_close(rows.redistribute(line, [placement]).full_tensor(), whole)
    partial = DTensor.from_local(whole, line, [Partial()])
    assert_close(partial.redistribute(line, [Shard(0)]).full_tensor(), size * whole)
    assert_close((rows.T @ rows).full_tensor(), whole.T @ whole)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@on_ranks(2, quiet=False)
def test_pipelining(rank, size, schedule):
    part = slice(2, None) if rank else slice(2)
    model = network()[part]
    stage = dist.pipelining.PipelineStage(model, rank, size, torch.device("cpu"))
    pipeline = getattr(dist.pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = sgd(model)
    for step in range(STEPS):
        if rank:
            pipeline.step(target=torch.zeros(BATCH, 4))
        else:
            pipeline.step(batch(step))
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights(model), weights(train(network())[part]))


@on_ranks(2)
def test_distributed_checkpoint(rank, size):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    model = train(sharded(network(), mesh(size)), rank, size)
    checkpoint.save(model.state_dict(), checkpoint_id=scratch() / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=scratch() / "later").result()
    for name in ("now", "later"):
        loaded = tensor_parallel(network(), mesh(size))
        checkpoint.load(loaded.state_dict(), checkpoint_id=scratch() / name)
        check(loaded)
    loaded = sharded(network(), mesh(size))
    whole = {} if rank else copy.deepcopy(train(network()).state_dict())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(loaded, whole, options=options)
    check(loaded)


@on_ranks(2, quiet=False)
def test_compile(rank, size):
    model = DistributedDataParallel(network())
    check(train(torch.compile(model, backend="aot_eager"), rank, size))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(x):
        dist.all_reduce(x := x + 1)
        return x * 2

    assert total(torch.tensor(float(rank))) == 6
