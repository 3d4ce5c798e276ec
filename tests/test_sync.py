"""The blocking twin."""

import asyncio
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringcomm
from ringcomm import CollectiveTimeoutError, RendezvousServer, sync
from tests.ranks import config


def on_threads(count, body):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(body, range(count)))


def test_it_has_the_same_methods_and_arguments():
    assert (
        inspect.signature(sync.connect).parameters == inspect.signature(ringcomm.connect).parameters
    )
    for name, method in inspect.getmembers(ringcomm.ProcessGroup, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            twin = getattr(sync.ProcessGroup, name)
            assert not inspect.iscoroutinefunction(twin)
            assert list(inspect.signature(twin).parameters) == list(
                inspect.signature(method).parameters
            )


@pytest.mark.both_loops
@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_it_works_inside_a_running_loop_and_with_an_async_peer(backend):
    options, x = {"world_size": 2, "config": config(backend=backend)}, np.arange(700_000)

    async def peer():
        async with ringcomm.connect(server.address, rank=1, **options) as group:
            await group.all_reduce([x + 1, x[:3] + 1])
            await group.send(await group.recv(0), 0)
            await group.store.set("k", await (await group.split(0)).all_gather_object(1))

    with RendezvousServer() as server, ThreadPoolExecutor(1) as pool:
        other = pool.submit(asyncio.run, peer())
        with sync.connect(server.address, rank=0, **options) as group:
            assert np.array_equal(group.all_reduce([x.copy(), x[:3].copy()])[0], 2 * x + 1)
            with pytest.raises(CollectiveTimeoutError):
                group.recv(1, timeout=0.02)
            group.send(x, 1)
            assert np.array_equal(group.recv(1), x)
            assert group.split(0).all_gather_object(0) == group.store.get("k") == [0, 1]
        other.result()


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
def test_several_threads_share_a_group(backend):
    def run(rank):
        def work(thread):
            for n in range(25):
                x = np.arange(n * n * 200) + thread
                total = group.all_reduce(x + rank, key=str(thread))
                assert np.array_equal(total, 3 * x + 3)
                group.send(x, (rank + 1) % 3, thread)
                assert np.array_equal(group.recv((rank - 1) % 3, thread), x)

        settings = config(backend=backend)
        with sync.connect(server.address, rank=rank, world_size=3, config=settings) as group:
            on_threads(4, work)

    with RendezvousServer() as server:
        on_threads(3, run)


def test_a_plain_with_on_the_async_group_points_at_both_forms():
    with pytest.raises(TypeError, match=r"async with.*sync\.connect"), ringcomm.connect():
        pass


def test_the_engine_thread_dozes_while_a_caller_blocks_and_takes_over_afterwards():
    def until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def dozes(engine):
        with engine.progress.lock:  # it may have gone to sleep on the links before the caller came
            engine.progress.poller.wake()
        time.sleep(0.1)
        return engine.progress._thread_waits

    def rank(number):
        with sync.connect(server.address, rank=number, world_size=2, config=config()) as group:
            groups[number] = group
            if number == 0:
                until(lambda: 1 in groups and dozes(groups[1]._generation.engine))
            group.barrier()
            if number == 0:
                group.send(np.ones(4 << 20), 1)  # far more than fits between the two
                sent.set()
            else:
                assert sent.wait(20)
                assert group.recv(0).sum() == 4 << 20

    groups, sent = {}, threading.Event()
    with RendezvousServer() as server:
        on_threads(2, rank)
