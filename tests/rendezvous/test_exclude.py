"""`regroup(exclude=...)`: the job goes on without ranks that are still alive."""

import asyncio
import os
import random

import numpy as np
import pytest

import ringcomm
from ringcomm import CollectiveTimeoutError, PeerLostError, ProcessGroup, RendezvousError, WorldInfo
from ringcomm.testing import Simulation, local_groups
from tests.processes import Job, assert_blames, done, every_mode, failure, hear
from tests.ranks import config, each


async def roll_call(group):
    pids = await done(group.all_gather(np.array(os.getpid())))
    await done(group.commit())
    return group.previous_ranks, pids.tolist()


@every_mode
def test_a_straggler_is_dropped_and_comes_back(mode):
    async def body(group, line):
        if group.rank == 1:
            line.hear()
            errors = await failure(group.store.add, "n"), await failure(group.barrier)
            line.say([*errors, await failure(group.regroup)])
            async with ringcomm.connect(job.address, config=job.config, late=True) as again:
                return await roll_call(again)
        with pytest.raises(CollectiveTimeoutError):
            await done(group.all_reduce(np.ones(1), timeout=0.3))
        group = await done(group.regroup(exclude=[1]))
        line.say(await roll_call(group))
        return await roll_call(await done(group.regroup(3)))

    with Job(mode) as job:
        a, straggler, b = ranks = job.ranks(3, body)
        assert hear([a, b]) == [([0, 2], [a.pid, b.pid])] * 2
        straggler.say()
        assert_blames(hear([straggler])[0], PeerLostError, [1], "was excluded")
        assert hear(ranks) == [([0, 1, None], [a.pid, b.pid, straggler.pid])] * 3


async def regroup_after(group, delays, lists):
    await asyncio.sleep(delays[group.rank])
    try:
        new = await group.regroup(exclude=lists[group.rank])
    except PeerLostError as error:
        return error
    assert (await new.all_gather_object(group.rank)) == new.previous_ranks
    return new.previous_ranks


@pytest.mark.parametrize(
    ("lists", "kept"),
    [
        ([[3], [], [], []], [0, 1, 2]),
        ([[3], [2], [], []], [0, 1]),
        ([[1], [0], [], []], [0, 2, 3]),
        ([[3], [0], [], []], [1, 2]),
        ([[2]] * 4, [0, 1, 3]),
        ([[], [], [2], []], [0, 1, 3]),
        ([[0, 1, 2, 3]] * 4, []),
    ],
)
def test_the_lists_add_up_in_their_order_of_arrival(lists, kept):
    for rank, result in enumerate(Simulation(4).run(regroup_after, range(4), lists)):
        if rank in kept:
            assert result == kept
        else:
            assert_blames([result], PeerLostError, [rank], "was excluded")


def test_ranks_with_any_lists_and_timing_agree():
    for seed in range(25):
        rng = random.Random(seed)
        lists = [rng.sample(range(6), rng.choice([0, 0, 1, 2])) for _ in range(6)]
        delays = [rng.choice([0, 1e-4, 2]) for _ in lists]
        results = Simulation(6, seed=seed).run(regroup_after, delays, lists)
        kept = [rank for rank, result in enumerate(results) if isinstance(result, list)]
        for rank, result in enumerate(results):
            if rank in kept:
                assert result == kept
                assert not set(lists[rank]) & set(kept)
            else:
                assert_blames([result], PeerLostError, [rank], "was excluded")
                assert any(rank in each for each in lists)


def test_the_others_finish_their_calls_before_anyone_is_dropped():
    async def body(group):
        if group.rank == 2:
            return await failure(group.recv_any)
        if group.rank == 0:
            await group.send_object([2], 1)
            return (await group.regroup(exclude=[2])).previous_ranks
        await asyncio.sleep(5)
        return (await group.regroup(exclude=await group.recv_object(0))).previous_ranks

    *kept, dropped = Simulation(3).run(body)
    assert kept == [[0, 1]] * 2
    assert_blames([dropped], PeerLostError, [2], "was excluded")


def test_a_regroup_that_times_out_waiting_for_a_rank_excludes_nobody():
    async def body(group):
        if group.rank == 0:
            with pytest.raises(RendezvousError, match="for rank 1 to call regroup"):
                await group.regroup(exclude=[2], timeout=1)
        await asyncio.sleep(2)
        return (await group.regroup()).previous_ranks

    assert Simulation(3).run(body) == [[0, 1, 2]] * 3


async def test_a_bad_list_is_refused_and_the_group_goes_on():
    async with local_groups(2, config=config()) as groups:
        for kind, bad in [(ValueError, [2]), (ValueError, [-1]), (TypeError, 1), (TypeError, "1")]:
            with pytest.raises(kind, match="exclude"):
                await groups[0].regroup(exclude=bad)
        assert await each(groups, lambda group: group.all_reduce(np.array(1))) == [2, 2]


async def test_where_rank_0_hosts_the_server_any_other_rank_may_go_and_return():
    def connect(rank, late=False):
        world = WorldInfo(rank, 2, rank, 2, launch_id=f"test/{os.getpid()}", late=late)
        return ProcessGroup(config(), world)

    a, b = await asyncio.gather(connect(0), connect(1))
    async with a, b:
        with pytest.raises(ValueError, match="rank 0 cannot be excluded, since it hosts"):
            await b.regroup(exclude=[0])
        alone = await a.regroup(exclude=np.array([1]))
        await b.close()
        both, again = await asyncio.gather(alone.regroup(2), connect(1, late=True))
        async with again:
            assert both.previous_ranks == again.previous_ranks == [0, None]
