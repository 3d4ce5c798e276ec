"""The same checks on real GPUs: `pytest -m gpu`. One card is enough for all but the last two."""

import asyncio

import pytest
import torch

import ringcomm
from ringcomm import Backend
from tests.gpu import tour
from tests.ranks import config

LIBRARY = "rccl" if torch.version.hip else "nccl"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch sees under two GPUs")


async def everything(group, device=None):
    device = device or group.device

    def get(tensor):
        assert tensor.device == device
        return tensor.cpu()

    return await tour.everything(group, lambda tensor: tensor.to(device), get)


async def after_a_slow_kernel(group):
    with torch.cuda.stream(torch.cuda.Stream(group.device)):
        x = torch.zeros(1 << 20, device=group.device)
        torch.cuda._sleep(200_000_000)
        x += 1
        await group.all_reduce(x)
    assert x.unique().tolist() == [group.world_size]
    assert not torch.distributed.is_initialized()
    return group.gpu_route


async def cross(group):
    """Both ways at once, and too large to end up in NCCL's buffers."""
    other, x = 1 - group.rank, torch.full((1 << 24,), group.rank, device=group.device)
    out = torch.empty_like(x)
    for _ in range(4):
        await asyncio.gather(group.send(x, other), group.recv(other, out=out))
    return out.unique().tolist()


# In processes, since CUDA keeps descriptors open for good.


@pytest.mark.parametrize("body", [everything, after_a_slow_kernel])
@pytest.mark.parametrize("backend", [Backend(LIBRARY), Backend.AUTO, Backend.TCP])
def test_a_world_of_one(backend, body):
    route = "staged: rank 0 asked for Backend.TCP" if backend is Backend.TCP else LIBRARY
    assert ringcomm.spawn(body, 1, config=config(backend=backend)) == [route]


def test_two_ranks_on_one_gpu():
    routes = ringcomm.spawn(everything, 2, torch.device("cuda", 0), config=config())
    assert routes == ["staged: ranks 0 and 1 share a GPU"] * 2


@two_gpus
@pytest.mark.parametrize("body", [everything, after_a_slow_kernel])
def test_two_gpus(body):
    assert ringcomm.spawn(body, 2, config=config()) == [LIBRARY] * 2


@two_gpus
def test_messages_cross_on_gpus_with_one_work_queue(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    assert ringcomm.spawn(cross, 2, config=config()) == [[1], [0]]
