"""torch's own parallelism on the backend: on two real GPUs by `pytest -m gpu`, and on the rig."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from tests.gpu.tour import gpus_in_use
from tests.torch.nursery import on_ranks

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _two_gpus():
    """Not a mark, since the ranks are forked from a process that imports this module."""
    if torch.cuda.device_count() < 2:
        pytest.skip("torch sees under two GPUs")


def set_up(rank, size):
    """The same model and data on every rank."""
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))
    return model.cuda(), torch.randn(4 * size, 5).cuda()


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    return list(model.parameters())


def finish(rank):
    assert dist.group.WORLD.gpu_route in ("nccl", "rccl")
    dist.destroy_process_group()
    assert gpus_in_use() == [rank]


@on_ranks(2)
def test_ddp_trains_as_one_process_does(rank, size):
    model, inputs = set_up(rank, size)
    expected = train(copy.deepcopy(model), inputs)
    ddp = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    assert_close(train(ddp, inputs.chunk(size)[rank]), expected)
    finish(rank)


@on_ranks(2)
def test_fsdp2_trains_as_one_process_does(rank, size):
    from torch.distributed.fsdp import fully_shard

    model, inputs = set_up(rank, size)
    expected = train(copy.deepcopy(model), inputs)
    mesh = dist.init_device_mesh("cuda", (size,))
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    assert_close([each.full_tensor() for each in train(model, inputs.chunk(size)[rank])], expected)
    finish(rank)


@on_ranks(2)
def test_a_pipeline_has_the_gradients_of_one_process(rank, size):
    from torch.distributed import pipelining

    model, inputs = set_up(rank, size)
    mine = model[2:] if rank else model[:2]
    (expected,) = torch.autograd.grad(mse_loss(model(inputs), inputs), mine[0].weight)
    stage = pipelining.PipelineStage(mine, rank, size, inputs.device)
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=mse_loss)
    schedule.step(target=inputs) if rank else schedule.step(inputs)
    assert_close(mine[0].weight.grad, expected)
    dist.all_reduce(inputs)
    finish(rank)


@pytest.mark.parametrize("call", ["all_reduce", "strided", "all_gather", "irecv"])
@on_ranks(2)
def test_a_callback_runs_on_its_tensors_gpu(rank, size, call):
    """Rank 1 never sets its device, and one of the engine's threads ends its call."""
    x, seen = torch.ones(4, 2, device=rank), []
    dist.all_reduce(x)
    time.sleep(0.3 * (rank == 0))
    if call == "irecv":
        work = dist.irecv(x, 0) if rank else dist.isend(x, 1)
    elif call == "all_gather":
        work = dist.all_gather([x.clone(), x.clone()], x, async_op=True)
    else:
        work = dist.all_reduce(x[:, 0] if call == "strided" else x, async_op=True)
    done = work.get_future().then(lambda _: seen.append(torch.cuda.current_device()))
    while not done.done():
        time.sleep(0.01)
    assert seen == [rank]
    finish(rank)


@on_ranks(2)
def test_autograd_does_not_count_a_collectives_write(rank, size):
    """As on torch's own backends. FSDP gathers into memory that `backward` has saved."""
    torch.cuda.set_device(rank)
    x = torch.ones(2, device="cuda")
    version = x._version
    dist.all_reduce(x)
    assert (x.tolist(), x._version) == ([2, 2], version)
    finish(rank)
