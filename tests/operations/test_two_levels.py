"""Groups that span hosts, whose collectives use the slots within each host."""

import asyncio
from functools import partial

import numpy as np
import pytest

from ringcomm import MismatchError
from ringcomm.support import memory
from tests.operations.cases import fake_hosts
from tests.ranks import on_ranks


@pytest.fixture
def hosts():
    return "aabb"


@pytest.fixture(autouse=True)
def _on_hosts(monkeypatch, hosts):
    fake_hosts(monkeypatch, hosts)


async def check_all(group, counts=(0, 1, 7, 20_000)):
    size, me = group.world_size, group.rank
    assert group.algorithm_for("all_reduce", 1024) == "slots"
    for count in counts:
        everyone = np.random.default_rng(count).integers(99, size=(size, count)).astype("f4")
        everyone.flags.writeable = False
        total, mine = everyone.sum(0), everyone[me]
        assert np.array_equal(await group.all_reduce(mine.copy()), total)
        assert np.allclose(await group.all_reduce(mine, "avg", out=0 * mine), total / size)
        assert np.array_equal(await group.all_gather(mine), everyone)
        assert np.array_equal(await group.reduce_scatter(mine), np.array_split(total, size)[me])
        rows = [0] * (size - 2) + [count - count // 3, count // 3]
        got = await group.reduce_scatter(mine, "avg", counts=rows)
        assert np.allclose(got, np.split(total / size, np.cumsum(rows))[me])
        both = await group.all_reduce({"a": mine.copy(), "b": mine[:5].copy(), "n": me})
        assert np.array_equal(both["a"], total)
        assert both["n"] == sum(range(size))
        for root in range(size):
            got = await group.broadcast(mine if me == root else mine.copy(), root)
            assert np.array_equal(got, everyone[root])
            got = await group.reduce(mine.copy() if me == root else mine, root, "avg")
            assert me != root or np.allclose(got, total / size)
        await group.barrier()
    sums = await asyncio.gather(*(group.all_reduce(np.array([n + me])) for n in range(30)))
    assert [int(each[0]) for each in sums] == [n * size + sum(range(size)) for n in range(30)]
    return group._comm.uses_slots


@pytest.mark.parametrize("hosts", ["aabb", "abaca", "abbbb"])
async def test_results(hosts):
    used = await on_ranks(len(hosts), check_all)
    assert used == [hosts.count(host) > 1 for host in hosts]


@pytest.mark.parametrize("hosts", ["aabb", "ababab", "abaca"])
async def test_long_arrays_go_in_segments_and_cross_each_link_once(hosts):
    async def body(group):
        await check_all(group, [100_003])
        crossed = {}
        for name in "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce":
            group.stats(reset=True)
            await getattr(group, name)(np.ones(60_000 if name == "all_gather" else 360_000, "u1"))
            peers = group.stats()["peers"].items()
            far = (each for rank, each in peers if hosts[rank] != hosts[group.rank])
            crossed[name] = sum(each["bytes_received"] for each in far)
        return crossed

    results, links = await on_ranks(len(hosts), body, segment_size=16384), len(set(hosts)) - 1
    crossed = {name: sum(each[name] for each in results) for name in results[0]}
    least = dict.fromkeys(crossed, links * 360_000)
    least |= {"all_reduce": 2 * links * 360_000, "all_gather": links * len(hosts) * 60_000}
    assert crossed == pytest.approx(least, rel=0.05)  # a short last segment may take fewer steps


async def test_a_host_without_slots_sends_messages_for_its_phases_alone(monkeypatch):
    create, refused = memory.create_shared_memory, []

    def refuse_the_first_slots(size):
        if size < 2 << 20 and not refused:
            refused.append(size)
            raise OSError("no memory")
        return create(size)

    monkeypatch.setattr(memory, "create_shared_memory", refuse_the_first_slots)
    assert sorted(await on_ranks(4, partial(check_all, counts=[0, 7, 100_003]))) == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("odd", range(4))
async def test_a_mismatch_reaches_every_rank(odd):
    async def body(group):
        await group.barrier()
        with pytest.raises(MismatchError) as caught:
            await group.all_reduce(np.ones(3 + (group.rank == odd)))
        return list(caught.value.ranks)

    assert await on_ranks(4, body) == [[odd]] * 4


async def test_a_barrier_waits_for_a_rank_that_leads_no_host():
    arrived = []

    async def body(group):
        await group.barrier()
        await asyncio.sleep(0.1 * (group.rank == 3))
        arrived.append(group.rank)
        await group.barrier()
        return len(arrived)

    assert await on_ranks(4, body) == [4] * 4
