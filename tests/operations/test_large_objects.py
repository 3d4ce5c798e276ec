"""Objects whose arrays are sent from where they lie."""

import asyncio
import tracemalloc

import numpy as np
import pytest

from ringcomm.algorithms.registry import ALGORITHMS
from tests.ranks import on_ranks


def model(seed, size=150_001):
    """Read-only, so that an algorithm which wrote to its input would raise."""
    rng = np.random.default_rng(seed)
    weight, bias, square = rng.random(size), rng.random(3, np.float32), rng.random((300, 200))
    for array in weight, bias, square:
        array.flags.writeable = False
    return {"step": seed, "in": weight, "bias": bias, "turned": square.T, "out": weight}


def check(got, seed):
    np.testing.assert_equal(got, model(seed))
    assert got["in"] is got["out"]
    assert got["in"].flags.writeable


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_every_algorithm_delivers_them_whole_and_tied(backend):
    def names(collective):
        return [None, *ALGORITHMS[collective]] if backend == "tcp" else [None]

    async def body(group):
        rank, mine = group.rank, model(group.rank)
        for name in names("broadcast"):
            got = await group.broadcast_object(mine, 1, algorithm=name)
            check(got, 1) if rank != 1 else None
        for name in names("all_gather"):
            for seed, got in enumerate(await group.all_gather_object(mine, algorithm=name)):
                check(got, seed)
        for name in names("gather"):
            for seed, got in enumerate(await group.gather_object(mine, 2, algorithm=name) or ()):
                check(got, seed)
        for name in names("scatter"):
            given = [model(seed) for seed in range(4)] if rank == 2 else None
            check(await group.scatter_object(given, 2, algorithm=name), rank)
        for step in range(2):
            sending = group.start.send_object(mine, (rank + step) % 4)
            check(await group.recv_object((rank - step) % 4), (rank - step) % 4)
            await sending

    await on_ranks(4, body, backend=backend)


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
@pytest.mark.parametrize("is_message", [False, True])
async def test_only_the_receiver_sets_memory_aside_for_them(backend, is_message):
    state = [np.full((1000, 500), n, float) for n in range(12)] + [np.ones((3000, 1000)).T]
    nbytes = sum(array.nbytes for array in state)

    async def body(group):
        if not is_message:
            return await group.broadcast_object(None if group.rank else state)
        return await (group.recv_object(0) if group.rank else group.send_object(state, 1))

    tracemalloc.start()
    try:
        _, got = await on_ranks(2, body, backend=backend)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(map(np.array_equal, got, state))
    assert nbytes < peak < 1.3 * nbytes


async def test_a_cancelled_send_delivers_the_object_as_it_was():
    async def body(group):
        if group.rank == 0:
            state = [np.ones(1 << 20), np.ones(5)]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(group.send_object(state, 1), 0.05)
            state[0][:] = state[1][:] = 0
        await group.barrier()
        return [x.sum() for x in await group.recv_object(0)] if group.rank else None

    assert await on_ranks(2, body, early_limit=1 << 20) == [None, [1 << 20, 5]]
