"""With nothing patched, in processes: on real GPUs by `pytest -m gpu`, and on the rig."""

import asyncio
import os
import signal

import pytest
import torch

import ringcomm
from ringcomm import Backend, PeerLostError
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

    route = await tour.everything(group, lambda tensor: tensor.to(device), get)
    await group.close()
    assert tour.gpus_in_use() == [device.index]
    return route


async def after_a_slow_kernel(group):
    with torch.cuda.stream(torch.cuda.Stream(group.device)):
        x, ones = (
            torch.zeros(1 << 20, device=group.device),
            torch.ones(1 << 20, device=group.device),
        )
        await group.all_reduce(x)  # which takes the time to connect
        torch.cuda._sleep(200_000_000)
        x.copy_(ones)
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


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="torch sees under three GPUs")
@pytest.mark.usefixtures("patient")
def test_the_survivors_of_a_kill_regroup_on_their_own_gpus(tmp_path):
    def main(group):
        x = torch.ones(1 << 18, device=group.device)
        with pytest.raises(PeerLostError) as lost:  # noqa: PT012 (it is not known which call)
            for step in range(1000):
                request = group.start.all_reduce(x.fill_(1))
                if (group.rank, step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                assert request.wait().unique().tolist() == [3]
        group = group.regroup(2)
        total, other = group.all_reduce(x.fill_(1)).unique().tolist(), 1 - group.rank
        theirs = group.sendrecv(x.fill_(group.rank), other, other, out=x).unique().tolist()
        report = lost.value.ranks, total, theirs, group.gpu_route, tour.gpus_in_use()
        (tmp_path / str(group.rank)).write_text(repr(report))

    with pytest.raises(PeerLostError, match="rank 1"):
        ringcomm.spawn(main, 3, config=config())
    for rank, gpu in enumerate([0, 2]):
        assert (tmp_path / str(rank)).read_text() == repr(
            ([1], [2.0], [1.0 - rank], LIBRARY, [gpu])
        )
