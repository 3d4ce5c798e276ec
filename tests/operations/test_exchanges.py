"""`sendrecv`, `probe` and `recv_any_object`."""

import asyncio

import numpy as np
import pytest

import ringcomm
from ringcomm import CollectiveTimeoutError, MismatchError, PeerLostError, Status
from ringcomm.support import objects
from ringcomm.testing import Simulation, local_groups
from tests.operations.cases import both_transports, same
from tests.ranks import config, on_ranks


async def rotate(group):
    """Each rank passes arrays to the next, in every way that `sendrecv` can take them."""
    size = group.world_size
    dst, src = (group.rank + 1) % size, (group.rank - 1) % size
    for count in 0, 3, 3, 3, 300_000:
        mine, theirs = np.arange(count) + group.rank, np.arange(count) + src
        same(await group.sendrecv(mine, dst, src), theirs)
        columns = np.stack([mine, 0 * mine], axis=1)
        await group.sendrecv(columns[:, 0], dst, src, 5, out=columns[:, 1])
        same(columns, np.stack([mine, theirs], axis=1))
        assert await group.sendrecv(mine, dst, src, out=mine) is mine
        same(mine, theirs)
    return group.stats()["operations"]


@both_transports
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("early_limit", [0, 1 << 26])
async def test_a_ring_of_sendrecvs_cannot_deadlock(backend, size, early_limit):
    for operations in await on_ranks(size, rotate, backend=backend, early_limit=early_limit):
        assert list(operations) == ["sendrecv"]
        counted, nbytes = operations["sendrecv"], 3 * 8 * 300_009 * (size > 1)
        assert counted["calls"] == 15
        assert counted["bytes_sent"] == counted["bytes_received"] == nbytes


def test_so_it_is_between_processes_and_in_a_simulated_subgroup():
    async def in_subgroup(group):
        return await rotate(await group.split(group.rank % 2, -group.rank))

    for each in *ringcomm.spawn(rotate, 2), *Simulation(5).run(in_subgroup):
        assert each["sendrecv"]["calls"] == 15


@both_transports
@pytest.mark.parametrize("in_place", [False, True])
async def test_a_sendrecv_that_must_copy_its_array_is_not_overtaken(backend, in_place):
    async def body(group):
        other, x = 1 - group.rank, np.ones(4 << 20) if in_place else np.ones(8 << 20)[::2]
        out = x if in_place else None
        first = asyncio.create_task(group.sendrecv(x, other, other, out=out))
        second = await group.sendrecv(np.full(3, 2.0), other, other)
        return (await first).sum(), second.sum()

    assert await on_ranks(2, body, backend=backend) == [(4 << 20, 6)] * 2


async def test_none_skips_a_half_and_each_half_meets_a_plain_call():
    async with local_groups(2, config=config()) as (a, b):
        out = np.zeros(2)
        assert await a.sendrecv(None, None, None, out=out) is None
        assert await a.sendrecv(np.ones(2), 1, None, out=out) is None
        assert not out.any()
        await b.send(await b.recv(0) + 1, 0)
        same(await a.sendrecv(None, None, 1), np.full(2, 2.0))
        for bad in (2, None, 0), (None, -1, 0), (None, None, -1):
            with pytest.raises(ValueError, match=r"not a rank|tag must"):
                await a.sendrecv(out, *bad)
        with pytest.raises(TypeError, match="dst must be an integer"):
            await a.sendrecv(out, True, None)


async def test_an_interrupted_sendrecv_sends_once_and_loses_nothing():
    async with local_groups(3, config=config(early_limit=0)) as (a, b, c):
        x, out = np.arange(50_000), np.zeros(3)
        for waited_for in 2, 1:
            with pytest.raises(CollectiveTimeoutError) as caught:
                await a.sendrecv(x, 1, 2, out=out, timeout=0.05 if waited_for == 2 else 0.5)
            assert caught.value.ranks == [1, 2][:waited_for]
            if waited_for == 2:
                sending = asyncio.create_task(c.send(np.ones(3), 0))
                await a.probe(2)
        x[:], out[:] = 0, 0
        with pytest.raises(MismatchError, match="still there"):
            await a.sendrecv(None, None, 2, out=x)
        same(await a.recv(2), np.ones(3))
        for _ in range(2):
            same(await b.recv(0), np.arange(50_000))
        assert await b.probe(wait=False) is None
        await sending


@both_transports
async def test_probe_shows_the_oldest_such_message_and_leaves_it(backend):
    async with local_groups(3, config=config(backend=backend)) as (a, b, c):
        assert await a.probe(wait=False) is None
        waiting = asyncio.create_task(a.probe(tag=4))
        await c.send(np.arange(100_000), 0, 9)
        while not await a.probe(wait=False):
            pass
        assert not waiting.done()
        await b.send_object({"a": 1}, 0, 4)
        found = Status(src=1, tag=4, is_object=True, nbytes=len(objects.dumps({"a": 1})))
        assert await waiting == found == await a.probe(1)
        assert await a.probe() == Status(2, 9, False, 800_000) == await a.probe(2, 9)
        with pytest.raises(CollectiveTimeoutError, match=r"rank 2 in probe\(src=2, tag=4\)"):
            await a.probe(2, 4, timeout=0.01)
        assert await a.recv_any_object(4) == (1, {"a": 1})
        same(await a.recv(2, 9), np.arange(100_000))
        assert await a.probe(wait=False) is None
        hopeless = asyncio.create_task(a.probe(1))
        await b.close()
        with pytest.raises(PeerLostError, match="rank 1 has left"):
            await hopeless


def test_probe_names_ranks_of_a_simulated_subgroup():
    async def body(group):
        backwards = await group.split(0, -group.rank)
        if group.rank:
            await asyncio.sleep(group.rank)
            return await backwards.send_object(group.rank, 2, group.rank)
        seen = []
        for _ in range(2):
            status = await backwards.probe()
            seen.append((status.src, await backwards.recv_any_object(status.tag)))
        return seen

    assert Simulation(3).run(body)[0] == [(1, (1, 1)), (0, (0, 2))]
