"""`group.start`, and the requests that it returns."""

import asyncio
import gc
import inspect
import math
import re
import threading
import time

import numpy as np
import pytest

import ringcomm
from ringcomm import CollectiveTimeoutError, NotInitializedError, PeerLostError
from ringcomm.calls.awaited import AwaitedMethods
from ringcomm.calls.blocking import BlockingMethods
from ringcomm.calls.started import Starter
from ringcomm.testing import Simulation, local_groups
from tests.operations.cases import both_transports
from tests.ranks import config, on_ranks

GROUPS = ringcomm.ProcessGroup, ringcomm.sync.ProcessGroup


def methods(kind):
    return {name: each for name, each in vars(kind).items() if name[0] != "_"}


def arguments(method):
    return str(inspect.signature(method).replace(return_annotation=inspect.Signature.empty))


def test_the_three_forms_have_the_same_signatures():
    def parameters(kind):
        return {name: arguments(each) for name, each in methods(kind).items()}

    assert parameters(Starter) == parameters(AwaitedMethods) == parameters(BlockingMethods)
    assert {"all_reduce", "sendrecv"} < parameters(Starter).keys()
    for name in "new_group", "split", "window", "commit", "regroup", "close":
        assert len({arguments(getattr(kind, name)) for kind in GROUPS}) == 1


@pytest.mark.parametrize("kind", [Starter, AwaitedMethods, BlockingMethods, *GROUPS])
def test_each_method_says_what_it_raises(kind):
    calls = {name: each for name, each in methods(kind).items() if inspect.isroutine(each)}
    docs = {name: each.__doc__ or "" for name, each in calls.items()}
    assert len(docs) > 5
    assert [n for n, doc in docs.items() if not re.search(r"Error`|raises nothing", doc)] == []


async def in_order(group):
    """Every way to make a call, while one rank yields to its loop in between."""
    calls = []
    for n, way in enumerate(["task", "start", "start", "await", "start", "task", "await"] * 2):
        x = np.full(1, 10**n)
        if way == "await":
            calls.append(asyncio.sleep(0, await group.all_reduce(x)))
        elif way == "task":
            calls.append(asyncio.create_task(group.all_reduce(x)))
        else:
            calls.append(group.start.all_reduce(x))
        if group.rank == 1:
            await asyncio.sleep(0)
    assert [(await call)[0] for call in calls] == [group.world_size * 10**n for n in range(14)]

    dst, src = (group.rank + 1) % group.world_size, (group.rank - 1) % group.world_size
    sends = [asyncio.create_task(group.send_object(0, dst)), group.start.send_object(1, dst)]
    await group.send_object(2, dst)
    receives = [group.start.recv_object(src) for _ in range(3)]
    assert await asyncio.gather(*receives[::-1], *sends) == [2, 1, 0, None, None]
    assert await group.start.all_reduce({"n": 1}) == {"n": group.world_size}
    return group.stats()["operations"]["all_reduce"]["calls"]


@both_transports
@pytest.mark.both_loops
async def test_a_started_call_keeps_its_place(backend):
    assert await on_ranks(2, in_order, backend=backend) == [15] * 2


def test_a_simulation_needs_no_thread_for_it_and_replays_it():
    async def body(group):
        calls = await in_order(await group.split(group.rank % 2))
        request = group.start.recv(0, 9, timeout=5)
        with pytest.raises(RuntimeError, match="cannot block"):
            request.wait()
        await asyncio.sleep(4.9)
        assert not request.done()
        with pytest.raises(CollectiveTimeoutError):
            await request
        await group.barrier()
        return calls, threading.active_count()

    runs = [Simulation(5, seed=3), Simulation(5, seed=3)]
    for run in runs:
        assert run.run(body) == [(15, threading.active_count())] * 5
    assert runs[0].fingerprint == runs[1].fingerprint
    assert 5 < runs[0].elapsed < 5.1


@pytest.mark.parametrize("nth", [1, 2])
def test_a_simulated_rank_can_die_at_a_started_call(nth):
    async def body(group):
        requests = [group.start.all_gather_object(1), asyncio.create_task(group.barrier())]
        requests.append(group.start.all_gather_object(2))
        return await asyncio.gather(*requests, return_exceptions=True)

    simulation = Simulation(3)
    simulation.kill(1, at="all_gather_object", nth=nth)
    assert type(simulation.run(body)[0][2]) is PeerLostError


def compute_meanwhile(group):
    """The calls have several phases, and no ringcomm code is called until their results are in."""
    assert "ringcomm-worker" not in [thread.name for thread in threading.enumerate()]
    parts = [np.ones(300_000, np.float32) for _ in range(8)]
    time.sleep(0.05 * group.rank)
    requests = [group.start.all_reduce(parts, compress="bf16"), group.start.all_reduce(1.5)]
    deadline = time.monotonic() + 30
    while parts[-1][-1] != 2:
        assert time.monotonic() < deadline
    assert requests[0].wait() is parts

    async def on_a_loop():
        return await requests[1]

    return asyncio.run(on_a_loop()), requests[1].done(), requests[1].wait(0)


@both_transports
def test_it_advances_while_a_blocking_caller_computes(backend):
    assert (
        ringcomm.spawn(compute_meanwhile, 2, config=config(backend=backend)) == [(3, True, 3)] * 2
    )


async def test_only_the_wait_is_given_up():
    async with local_groups(2, config=config()) as (a, b):
        request = a.start.all_reduce(1)
        with pytest.raises(
            CollectiveTimeoutError, match=r"0\.01 s waiting for rank 1 in all_reduce"
        ):
            request.wait(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)
        assert not request.done()
        assert await b.all_reduce(2) == await request == 3
        pending = a.start.recv(1)
    with pytest.raises((NotInitializedError, PeerLostError)):
        await pending
    with pytest.raises(NotInitializedError):
        await a.start.barrier()


async def test_bad_arguments_raise_at_the_call_and_other_errors_from_the_request(caplog):
    async with local_groups(1) as (group,):
        bare = group.barrier()
        assert group.start.all_reduce(1).wait() == 1
        await bare
        ahead = asyncio.create_task(group.barrier())
        for bad in {"op": "mean"}, {"timeout": -1}, {"key": 3}:
            with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
                group.start.all_reduce(1.0, **bad)
        request = group.start.all_reduce(2**63)
        with pytest.raises(OverflowError):
            request.wait()
        with pytest.raises(OverflowError):
            await request
        await ahead
        await group.send_object(1, 0)
        group.start.recv(0)
        gc.collect()
    assert caplog.text.count("never waited for: rank 0 called send_object") == 1


def test_a_call_that_means_to_wait_for_ever_logs_no_stall(caplog):
    async def body(group):
        if group.rank:
            await asyncio.sleep(100)
            return [await group.send_object(tag, 0, tag) for tag in (1, 2)]
        listener = asyncio.create_task(group.recv_any_object(1, timeout=math.inf))
        await asyncio.sleep(1)
        return await group.recv_object(1, 2), await listener

    assert Simulation(2).run(body)[0] == (2, (1, 1))
    (warning,) = caplog.messages
    assert "in recv_object(src=1, tag=2)" in warning


@pytest.mark.parametrize("way", ["done", "wait_any", "asyncio.wait"])
async def test_a_request_that_is_seen_to_be_done_has_no_work_left(way, caplog):
    async def until_done(request):
        if way == "asyncio.wait":
            await asyncio.wait([request])
        elif way == "wait_any":
            ringcomm.wait_any([request])
        while way == "done" and not request.done():
            pass
        return request

    async with local_groups(2, config=config()) as (a, b):
        other = a.start.all_gather(1.5), a.start.broadcast([np.ones(2), np.ones(2)])
        out, tied = np.zeros(2), np.zeros(2)
        await until_done(b.start.all_gather(2.5, out=out))
        request = await until_done(b.start.broadcast([tied, tied]))
        assert (out.tolist(), tied.tolist()) == ([1.5, 2.5], [1, 1])
        tied[:] = 7
        await asyncio.gather(request, *other)
        read = a.start.all_reduce(2**63)
        await until_done(b.start.all_reduce(1))
        assert type((await until_done(read)).exception()) is OverflowError
        del read
        gc.collect()
    assert caplog.text.count("never waited for: the int that rank 0 gave") == 1
