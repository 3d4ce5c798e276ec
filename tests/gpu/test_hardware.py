"""The same checks on real GPUs: `pytest -m gpu`. One card is enough for all but the last."""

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


# In processes, since CUDA keeps descriptors open for good.


@pytest.mark.parametrize("body", [everything, after_a_slow_kernel])
@pytest.mark.parametrize("backend", [Backend(LIBRARY), Backend.AUTO, Backend.TCP])
def test_a_world_of_one(backend, body):
    route = "staged: rank 0 asked for Backend.TCP" if backend is Backend.TCP else LIBRARY
    assert ringcomm.spawn(body, 1, config=config(backend=backend)) == [route]


def test_two_ranks_on_one_gpu():
    routes = ringcomm.spawn(everything, 2, torch.device("cuda", 0), config=config())
    assert routes == ["staged: ranks 0 and 1 share a GPU"] * 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch sees fewer than two GPUs")
@pytest.mark.parametrize("body", [everything, after_a_slow_kernel])
def test_two_gpus(body):
    assert ringcomm.spawn(body, 2, config=config()) == [LIBRARY] * 2
