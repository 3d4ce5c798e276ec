"""On the rig: how torch's `ProcessGroupNCCL` is made, and what becomes of it when a peer fails."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import ringcomm
from ringcomm import AbortedError, NcclConfig, PeerLostError
from ringcomm.gpu import worker
from ringcomm.testing import local_groups
from tests.gpu import stand_in
from tests.gpu.stand_in import ON_RIG, gpu, on_own_card, until
from tests.ranks import config, each

pytestmark = pytest.mark.skipif(not ON_RIG, reason="needs the rig: run tests/platforms/gpu")

CALLS = {
    "all_reduce": lambda group, x: group.all_reduce(x),
    "reduce": lambda group, x: group.reduce(x, 1),
    "reduce_scatter": lambda group, x: group.reduce_scatter(x),
    "broadcast": lambda group, x: group.broadcast(x),
    "all_gather": lambda group, x: group.all_gather(x),
    "gather_v": lambda group, x: group.gather_v(x, 1),
    "all_to_all": lambda group, x: group.all_to_all(x),
    "scatter": lambda group, x: group.scatter(None if group.rank else x, out=x[0].clone()),
    "message": lambda group, x: group.recv(0, out=x) if group.rank else group.send(x, 1),
}


@pytest.mark.parametrize("name", CALLS)
async def test_the_garbage_from_a_peers_abort_is_never_returned(cards, monkeypatch, name):
    """torch aborts a communicator that has an error, before ringcomm can tell the other ranks."""

    def abort(library):
        if library.rank == 0:
            library.group.abort()

    monkeypatch.setattr(worker, "_AWAIT_CAUSE", 0.3)
    body = on_own_card(lambda group: CALLS[name](group, gpu([[1.0], [2.0]])))
    async with local_groups(2, config=config()) as groups:
        await each(groups, body)
        cards.before_call = abort
        _, error = await each(groups, body, errors=True)
    assert (type(error), error.ranks) == (AbortedError, [0])


async def test_an_error_in_one_call_fails_the_others_that_it_aborts(cards, monkeypatch):
    """torch gives the error to the work that it polls first, and reports the rest as successes."""
    failing = ctypes.c_int.in_dll(ctypes.CDLL(None), "rank_with_network_error")
    goes_on = threading.Event()

    async def body(group):
        calls = [group.all_reduce(gpu([1.0])) for _ in range(3)]
        return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr(worker, "_AWAIT_CAUSE", 0.5)
    async with local_groups(2, config=config()) as groups:
        await each(groups, on_own_card(body))
        cards.before_call = lambda library: library.rank and goes_on.wait(20)
        running = asyncio.create_task(each(groups, on_own_card(body)))
        await until(lambda: any(len(library.calls) == 6 for library in cards.libraries))
        failing.value = 0
        await asyncio.sleep(0.1)
        goes_on.set()
        outcomes = [outcome for outcomes in await running for outcome in outcomes]
        failing.value = -1
    assert [type(outcome) for outcome in outcomes] == [AbortedError] * 6
    assert all("NCCL error" in str(error) and error.ranks == [0] for error in outcomes)


async def test_a_kernel_that_waits_is_aborted_by_the_thread_that_polls_it(cards, monkeypatch):
    """torch's poll would hold the GIL for as long as another thread's abort took."""
    threads, abort = [], stand_in.Library.abort
    monkeypatch.setattr(worker, "_STUCK_AFTER", 60)
    monkeypatch.setattr(
        stand_in.Library,
        "abort",
        lambda library: (threads.append(threading.current_thread().name), abort(library)),
    )
    body, goes_on = on_own_card(lambda group: group.all_reduce(gpu([1.0]))), threading.Event()
    async with local_groups(2, config=config()) as groups:
        await each(groups, body)
        cards.before_call = lambda library: library.rank and goes_on.wait(20)
        first, second = (asyncio.create_task(body(group)) for group in groups)
        await until(lambda: all(len(library.calls) == 2 for library in cards.libraries))
        first.cancel()
        await until(first.done)
        assert threads == ["ringcomm-gpu"]
        goes_on.set()
        with pytest.raises(AbortedError, match="rank 0 cancelled"):
            await second


@pytest.mark.parametrize("during", ["start-up", "first call"])
@pytest.mark.usefixtures("patient")
def test_a_peer_that_dies_while_nccl_connects_holds_nothing_up(tmp_path, during):
    def die(*_):
        time.sleep(1)  # the other rank goes ahead, and waits inside NCCL
        os.kill(os.getpid(), signal.SIGKILL)

    def main(group):
        cards, x = stand_in.install_patiently(), gpu([1.0])
        worker._RELEASE_TIMEOUT = 600  # neither the error nor `regroup` may rest on giving up
        if group.rank:
            setattr(cards, "connect" if during == "start-up" else "before_call", die)
        with pytest.raises(PeerLostError):
            group.all_reduce(x)
        with group.regroup(1) as alone:
            total = alone.all_reduce(x).item()
        left = [each.name for each in threading.enumerate() if "gpu" in each.name]
        (tmp_path / "report").write_text(repr((total, left)))

    with pytest.raises(PeerLostError, match="rank 1"):
        ringcomm.spawn(main, 2, config=config(), timeout=100)
    left = ["ringcomm-gpu-startup"] if during == "start-up" else []
    assert (tmp_path / "report").read_text() == repr((1.0, left))


async def options_for(cards, settings):
    async with local_groups(1, config=settings) as (group,):
        assert (await group.all_reduce(gpu([1.0]))).item() == 1
        return cards.libraries[-1].group.options


@pytest.mark.parametrize(
    ("given", "bounds"),
    [({"min_ctas": 4}, (4, 1024)), ({"min_ctas": 2, "max_ctas": 4}, (2, 4))],
)
async def test_options_reach_the_library(cards, monkeypatch, given, bounds):
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
    options = await options_for(cards, NcclConfig(high_priority_stream=True, **given))
    assert (options.config.min_ctas, options.config.max_ctas) == bounds
    assert options.is_high_priority_stream
    assert options.config.blocking == 1


@pytest.mark.parametrize(
    ("own", "after"),
    [({}, b"0"), ({"TORCH_NCCL_BLOCKING_WAIT": "n"}, b"n"), ({"NCCL_BLOCKING_WAIT": "1"}, b"1")],
)
async def test_variables_are_set_and_never_removed(cards, monkeypatch, request, own, after):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    for name in ("NCCL_NET_GDR_LEVEL", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"):
        request.addfinalizer(partial(os.unsetenv, name))
        monkeypatch.delenv(name, raising=False)
    for name, text in {"NCCL_DEBUG": "WARN", **own}.items():
        monkeypatch.setenv(name, text)
    before = dict(os.environ)
    await options_for(cards, NcclConfig(enable_gdr=False, debug_level="INFO"))
    names = b"NCCL_NET_GDR_LEVEL", b"NCCL_DEBUG", b"TORCH_NCCL_BLOCKING_WAIT"
    assert [*map(getenv, names)] == [b"LOC", b"WARN", after]
    assert os.environ == before


def test_torch_starts_no_watchdog_that_would_end_the_process():
    def threads_of_torch(group):
        group.all_reduce(torch.ones(1, device=group.device))
        tasks = Path("/proc/self/task").glob("*/comm")
        return {name for task in tasks if (name := task.read_text()).startswith("pt_nccl")}

    assert ringcomm.spawn(threads_of_torch, 1, config=config()) == [set()]
