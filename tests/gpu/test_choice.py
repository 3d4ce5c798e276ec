"""Which route is chosen, what is missing, and how settings reach the library."""

import asyncio
import contextlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ringcomm
from ringcomm import Backend, BackendConfig, ConfigurationError, NcclConfig, RcclConfig
from ringcomm.config import resolve
from ringcomm.gpu import hardware
from ringcomm.gpu.hardware import Hardware
from tests.gpu.stand_in import CARD, LIBRARY, gpu, on_own_card
from tests.ranks import config, each, on_ranks


async def test_ranks_that_share_a_gpu_stage_and_a_subgroup_that_does_not_need_not(cards):
    async def body(group):
        CARD.set(min(group.rank, 1))
        assert (await group.all_reduce(gpu([1]))).item() == 3
        half = await group.split(group.rank == 2)
        await half.all_reduce(gpu([1]))
        return group.gpu_route, half.gpu_route

    assert await on_ranks(3, body) == [("staged: ranks 1 and 2 share a GPU", LIBRARY)] * 3


@pytest.mark.parametrize(
    ("gpus", "route"),
    [
        ([("a", "MIG-1", 0, 7), ("a", "MIG-2", 0, 7)], "staged: ranks 0 and 1 share a GPU"),
        ([("a", "GPU-XX", 0, 7), ("a", "GPU-XX", 0, 8)], LIBRARY),
        ([("a", "GPU-XX", 0, 7), ("a", "GPU-XX", 1, 7)], LIBRARY),
        ([("a", "GPU-XX", 0, 7), ("b", "GPU-XX", 0, 7)], LIBRARY),
    ],
    ids=["slices of one card", "two buses", "two domains", "two hosts"],
)
async def test_gpus_are_told_apart_by_host_and_bus_id(cards, monkeypatch, gpus, route):
    def properties(device):
        _, uuid, domain, bus = gpus[CARD.get()]
        return SimpleNamespace(uuid=uuid, pci_domain_id=domain, pci_bus_id=bus, pci_device_id=0)

    async def body(group):
        return (await group.all_reduce(gpu([1]))).item(), group.gpu_route

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(hardware.socket, "gethostname", lambda: gpus[CARD.get(0)][0])
    monkeypatch.setattr(hardware, "_host", hardware._host.__wrapped__)
    monkeypatch.setattr(cards, "identity", Hardware().identity)
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    assert await on_ranks(2, on_own_card(body)) == [(2, route)] * 2


async def test_a_rank_that_changes_gpu_is_staged(cards):
    async def body(group):
        routes = []
        for card in (group.rank, 5 * group.rank, group.rank):
            CARD.set(card)
            assert (await group.all_reduce(gpu([1]))).item() == 2
            routes.append(group.gpu_route)
        return routes

    moved = "staged: rank 1 is not using the GPU that it began with"
    assert await on_ranks(2, body) == [[LIBRARY, moved, LIBRARY]] * 2


@pytest.mark.parametrize(
    ("libraries", "why"),
    [
        (["nccl", None], "the torch of rank 1 has neither NCCL nor RCCL"),
        (["nccl", "rccl"], "ranks 0 and 1 have different libraries"),
    ],
)
async def test_ranks_with_different_builds_decide_alike(cards, monkeypatch, libraries, why):
    monkeypatch.setattr(type(cards), "library", property(lambda _: libraries[CARD.get()]))

    async def body(group):
        return (await group.all_reduce(gpu([1]))).item(), group.gpu_route

    assert await on_ranks(2, on_own_card(body)) == [(2, f"staged: {why}")] * 2


async def test_ranks_with_different_backends_decide_alike(cards):
    async def body(group):
        async with group:
            CARD.set(group.rank)
            return (await group.all_reduce(gpu([1]))).item(), group.gpu_route

    async with ringcomm.RendezvousServer() as server:
        groups = [
            ringcomm.connect(server.address, rank=rank, world_size=2, config=config(backend=name))
            for rank, name in enumerate(["nccl", "tcp"])
        ]
        results = await each(groups, body)
    assert results == [(2, "staged: rank 1 asked for Backend.TCP")] * 2


def pose_as(monkeypatch, cuda=None, hip=None, library=True, gpus=0):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: library)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)


@pytest.mark.parametrize(
    ("backend", "machine", "missing"),
    [
        ("nccl", {}, "a CUDA build of torch, but .* is a CPU build"),
        ("nccl", {"hip": "7.0", "gpus": 1}, "a CUDA build of torch, but .* is a ROCm build"),
        ("rccl", {"cuda": "13.0", "gpus": 1}, "a ROCm build of torch, but .* is a CUDA build"),
        ("nccl", {"cuda": "13.0", "library": False}, "a build of torch with NCCL"),
        ("rccl", {"hip": "7.0"}, "a GPU, but torch sees none"),
    ],
)
async def test_asking_for_a_library_says_what_is_missing(monkeypatch, backend, machine, missing):
    pose_as(monkeypatch, **machine)
    with pytest.raises(ConfigurationError, match=f"Backend.{backend.upper()} needs {missing}"):
        await ringcomm.connect(config=getattr(BackendConfig, backend)())


def test_asking_for_a_library_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigurationError, match="NCCL needs torch"):
        ringcomm.sync.connect(config=NcclConfig())


async def test_the_device_follows_the_local_rank_and_stays(monkeypatch):
    async def body(group):
        alone = await group.split(group.rank)
        return str(alone.device), str(group.device)

    pose_as(monkeypatch, cuda="13.0", gpus=2)
    assert await on_ranks(3, body) == [(f"cuda:{n}",) * 2 for n in (0, 1, 0)]
    pose_as(monkeypatch)
    assert await on_ranks(1, body) == [("cpu", "cpu")]


async def test_newcomers_take_the_gpus_that_were_left_free(monkeypatch):
    """Nobody reads `device` before the end, so it cannot rest on having been asked for."""
    pose_as(monkeypatch, cuda="13.0", gpus=8)
    async with ringcomm.RendezvousServer() as server, contextlib.AsyncExitStack() as stack:

        async def join(**place):
            group = ringcomm.connect(server.address, config=config(), **place)
            return await stack.enter_async_context(group)

        async def replace(groups, leavers, newcomers):
            await each([groups[rank] for rank in leavers], lambda group: group.close())
            staying = [group for rank, group in enumerate(groups) if rank not in leavers]
            regrouping = [group.regroup(len(staying) + newcomers) for group in staying]
            groups = await asyncio.gather(*regrouping, *(join(late=True) for _ in range(newcomers)))
            return sorted(groups, key=lambda group: group.rank)

        groups = await asyncio.gather(*(join(rank=rank, world_size=4) for rank in range(4)))
        groups = await replace(groups, [1, 2], 1)  # on the GPUs 0, 3 and 1
        groups = await replace(groups, [0], 3)
        assert [group.device.index for group in groups] == [3, 1, 0, 2, 4]


def test_presets_and_settings():
    assert BackendConfig.nccl(timeout=5).backend is Backend.NCCL
    assert BackendConfig.nccl().parameters["nccl_enable_gdr"] == "true"
    assert RcclConfig.from_backend_config(BackendConfig.rccl()) == RcclConfig(debug_level="INFO")
    assert RcclConfig.from_backend_config(BackendConfig()).variables() == {}
    settings = NcclConfig(enable_gdr=False, debug_level="WARN", interface="^lo", max_ctas=4)
    assert NcclConfig.from_backend_config(resolve(settings)) == settings
    assert NcclConfig(min_ctas=4).cta_bounds() == {"min_ctas": 4, "max_ctas": 1024}
    for name, value, text in [
        ("nccl_enable_gbr", "1", "did you mean 'nccl_enable_gdr'"),
        ("nccl_enable_gdr", "maybe", "true or false"),
        ("rccl_debug_level", "loud", "unknown debug_level"),
        ("nccl_max_ctas", "0", "max_ctas"),
        ("nccl_interface", "a\0b", "interface"),
    ]:
        with pytest.raises(ConfigurationError, match=text):
            BackendConfig(parameters={name: value}).validate()


def test_a_program_without_gpus_loads_neither_torch_nor_the_bridge():
    script = (
        "import sys, numpy, ringcomm\n"
        "with ringcomm.sync.connect() as group: group.all_reduce(numpy.ones(1)); group.gpu_route\n"
        "sys.exit('torch' in sys.modules or 'ringcomm.gpu' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "gpu.py"
    command = [sys.executable, "-m", "ringcomm", "run", "-n", "2", example]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "weights: [1.0, -2.0, 3.0]" in output
