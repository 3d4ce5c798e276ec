import asyncio

import numpy as np
import pytest

from ringcomm import (
    CollectiveTimeoutError,
    DistributedError,
    NotInitializedError,
    RendezvousServer,
    connect,
)
from ringcomm.support import limits
from ringcomm.testing import local_groups
from tests.ranks import config, on_ranks


async def test_get_waits_for_the_key_and_values_keep_their_type():
    async with local_groups(2, config=config()) as (a, b):
        for n, value in enumerate([0, None, True, b"", "é", 2**70, (1.5, {"a": [2]})]):
            get = asyncio.create_task(b.store.get(str(n)))
            await asyncio.sleep(0.005)
            assert not get.done()
            await a.store.set(str(n), value)
            assert repr(await get) == repr(value)
        await a.store.set("array", np.arange(500_000))
        assert np.array_equal(await b.store.get("array"), np.arange(500_000))
        assert [await b.store.delete("0"), await a.store.delete("0")] == [True, False]
        with pytest.raises(CollectiveTimeoutError, match="'0'"):
            await b.store.get("0", timeout=0.02)
        assert await b.store.add("0", -4) == -4


async def test_add_and_compare_set_are_atomic():
    async def body(group):
        counts = await asyncio.gather(*(group.store.add("n", 1) for _ in range(25)))
        return counts, await group.store.compare_set("leader", None, group.rank)

    counts, leaders = zip(*await on_ranks(4, body), strict=True)
    assert sorted(np.concatenate(counts)) == list(range(1, 101))
    assert len(set(leaders)) == 1


async def test_numpy_integers_count_as_integers():
    async with local_groups(1) as (group,):
        await group.store.set("n", np.int64(2))
        assert await group.store.add("n", np.int32(3)) == 5
        assert await group.store.compare_set("n", np.int64(5), "five") == "five"
        assert await group.store.compare_set("n", "six", 6) == "five"
        assert await group.store.compare_set("absent", 1, 2) is None


async def test_refusals_leave_it_usable_until_the_group_closes():
    async with local_groups(1) as (group,):
        store = group.store
        await store.set("text", "x")
        for kind, text, call in [
            (TypeError, "string", store.set(1, 1)),
            (TypeError, "pickle", store.set("k", object())),
            (TypeError, "integer", store.add("k", 1.5)),
            (ValueError, "limit", store.get("k" * (limits.STORE_KEY + 1))),
            (ValueError, "limit", store.set("k", bytes(limits.STORE_VALUE))),
            (DistributedError, "not an integer", store.add("text", 1)),
        ]:
            with pytest.raises(kind, match=text):
                await call
        assert await store.get("text") == "x"
        pending = asyncio.create_task(store.get("never"))
    with pytest.raises(DistributedError):
        await pending
    with pytest.raises(NotInitializedError):
        await store.get("text")


async def test_a_full_store_refuses_to_grow_until_keys_are_deleted(monkeypatch):
    monkeypatch.setattr(limits, "STORE_TOTAL", 10_000)
    async with local_groups(2, config=config()) as (a, b):
        for _ in range(5):  # a value that is replaced no longer counts
            await a.store.set("large", bytes(9_000))
        waiting = asyncio.create_task(b.store.get("more"))
        for call in [
            a.store.set("more", bytes(2_000)),
            a.store.compare_set("more", None, bytes(2_000)),
            a.store.add("k" * 2_000),
        ]:
            with pytest.raises(ValueError, match="its limit is 10000; delete"):
                await call
        assert not waiting.done()
        await b.store.delete("large")
        await a.store.set("more", bytes(2_000))
        assert await waiting == bytes(2_000)


async def test_a_cancelled_get_leaves_nothing_on_the_server_and_spares_the_others():
    async with (
        RendezvousServer() as server,
        connect(server.address, world_size=1, config=config()) as group,
    ):
        keys = [f"key {n % 500}" for n in range(2000)]
        gets = [asyncio.create_task(group.store.get(key)) for key in keys]
        await asyncio.sleep(0)
        await group.store.add("all are waiting")
        store = server._running[1].state.jobs["default"][0].store
        assert sum(map(len, store._readers.values())) == 2000
        for get in gets[1:]:
            get.cancel()
        await asyncio.wait(gets[1:])
        await group.store.set(keys[0], 7)
        assert await gets[0] == 7
        async with asyncio.timeout(30):
            while store._readers or any(store._gets.values()):
                await asyncio.sleep(0.005)
