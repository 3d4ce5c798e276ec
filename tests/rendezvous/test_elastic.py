"""`regroup`, `commit` and late joiners, with real deaths."""

import asyncio
import gc
import os
import random
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import ringcomm
from ringcomm import (
    AbortedError,
    CommunicationError,
    NotInitializedError,
    PeerLostError,
    RendezvousError,
)
from ringcomm.testing import Simulation, local_groups
from tests.processes import (
    HEARTBEAT,
    MODES,
    Job,
    assert_blames,
    die,
    done,
    every_mode,
    failure,
    hear,
    opposite_modes,
    release,
)
from tests.ranks import config, each, on_ranks


async def roll_call(group, line=None):
    pids = await done(group.all_gather(np.array(os.getpid())))
    await done(group.commit())
    return group.generation, group.previous_ranks, pids.tolist()


async def regroup_and_call_the_roll(group, min_size=1):
    while True:
        group = await done(group.regroup(min_size))
        try:
            return await roll_call(group)
        except CommunicationError:
            continue


def pids(*processes):
    return [process.pid for process in processes]


@every_mode
def test_rank_0_dies_and_a_newcomer_follows_the_survivors(mode):
    async def body(group, line):
        await done(group.store.set("kept", 7))
        await done(group.commit())
        line.say()
        while not group.waiting:
            await asyncio.sleep(0.005)
        await done(group.commit())
        if group.rank == 0:
            die()
        assert (await failure(group.barrier)).ranks == [0]
        new = await done(group.regroup())
        assert (new.waiting, await done(new.store.get("kept"))) == (0, 7)
        return await roll_call(new)

    with Job(mode) as job:
        ranks = job.ranks(3, body)
        hear(ranks)
        ranks.append(job.join(roll_call, late=True))
        assert hear(ranks[1:]) == [(1, [1, 2, None], pids(*ranks[1:]))] * 3
        ranks[0].assert_killed()


@opposite_modes
def test_survivors_agree_although_more_are_lost_during_the_regroup(mode):
    async def body(group, line):
        line.say()
        assert (await failure(group.barrier if group.rank else group.recv_any)).ranks == [0]
        if group.rank == 3:
            line.hear()  # never told: it is frozen while the others wait for it
        line.say()
        return await regroup_and_call_the_roll(group)

    with Job(mode, heartbeat_timeout=HEARTBEAT) as job:
        first, a, regrouping, tardy, b = ranks = job.ranks(5, body)
        hear(ranks)
        first.kill()
        hear([a, regrouping, b])
        tardy.freeze()
        time.sleep(0.1)
        regrouping.kill()
        assert hear([a, b]) == [(1, [1, 4], pids(a, b))] * 2


@opposite_modes
def test_a_rank_dies_as_its_new_generation_begins(mode):
    async def body(group, line):
        if group.rank == 1:
            await done(group.regroup())
            die()
        return await regroup_and_call_the_roll(group)

    with Job(mode) as job:
        a, victim, b = job.ranks(3, body)
        assert hear([a, b]) == [(2, [0, 2], pids(a, b))] * 2
        victim.assert_killed()


@opposite_modes
def test_an_evicted_rank_that_wakes_cannot_get_in_except_as_a_newcomer(mode):
    async def body(group, line):
        await done(group.all_to_all([np.ones(1)] * 3))
        await done(group.commit())
        line.say()
        if group.rank == 1:
            line.hear()
            errors = [await failure(group.all_reduce, np.full(4, 1e6))]
            errors += await failure(group.commit), await failure(group.regroup)
            line.say([*errors, await failure(group.store.set, "k", 1)])
            async with ringcomm.connect(job.address, config=job.config, late=True) as again:
                return await roll_call(again)
        assert (await failure(group.barrier)).ranks == [1]
        group = await done(group.regroup())
        line.say()
        while not (totals := await done(group.all_reduce(np.array([1, group.waiting]))))[1]:
            assert totals[0] == 2
        assert await done(group.store.add("k", 0)) == 0
        return await regroup_and_call_the_roll(group)

    with Job(mode, heartbeat_timeout=HEARTBEAT) as job:
        a, sleeper, b = ranks = job.ranks(3, body)
        hear(ranks)
        sleeper.freeze()
        sleeper.say()
        hear([a, b])
        sleeper.wake()
        errors = sleeper.hear()
        assert hear(ranks) == [(2, [0, 1, None], pids(a, b, sleeper))] * 3
    assert_blames(errors[:2], PeerLostError, [1], "no heartbeat")
    assert_blames(errors[2:], RendezvousError, None, "evicted")


@opposite_modes
def test_min_size_waits_for_a_newcomer_and_skips_one_that_died_waiting(mode):
    async def body(group, line):
        error = await failure(group.regroup, 3, timeout=0.2)
        assert "Timed out" in str(error)
        await done(group.store.add("timed out"))
        while await done(group.store.add("timed out", 0)) < 2:
            await asyncio.sleep(0.005)
        for count in (0, 1, 0):
            while group.waiting != count:
                await asyncio.sleep(0.005)
            line.say()
        return await regroup_and_call_the_roll(group, 3)

    with Job(mode, hosted=True) as job:
        ranks = job.ranks(2, body)
        hear(ranks)
        impatient = job.join(roll_call, late=True)
        hear(ranks)
        impatient.kill()
        hear(ranks)
        ranks.append(job.join(roll_call, late=True))
        assert hear(ranks) == [(1, [0, 1, None], pids(*ranks))] * 3


@pytest.mark.parametrize("seed", range(12))
def test_a_step_is_committed_by_all_survivors_or_none(seed):
    """Rank `seed % 4` dies, or is interrupted, at a random moment of a run of commits."""
    victim, mode, dies = seed % 4, MODES[seed % 4], seed < 8
    delay = random.Random(seed).uniform(0.001, 0.03)

    async def body(group, line):
        await done(group.commit())
        if group.rank == victim:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        steps = 0
        while True:
            try:
                await done(group.commit())
            except PeerLostError as error:
                return steps, error.ranks
            steps += 1

    async def aborts(group, line):
        await done(group.commit())
        side, steps = await done(group.new_group(range(4))), 0
        if group.rank == victim:  # the group fails beside the commit, and nobody dies
            threading.Timer(delay, abandon, [side]).start()
        try:
            while True:
                await done(side.commit())
                steps += 1
        except AbortedError as error:
            await done(group.commit())
            return steps, error.ranks

    def abandon(side):
        asyncio.run(done((side.__exit__ if mode.blocking else side.__aexit__)(0, KeyError(), 0)))

    with Job(mode) as job:
        ranks = job.ranks(4, body if dies else aborts)
        if dies:
            ranks.pop(victim).assert_killed()
        outcomes = hear(ranks)
    assert outcomes == [(outcomes[0][0], [victim])] * len(ranks)


@pytest.mark.parametrize("too_late", [False, True])
async def test_a_cancelled_commit_stops_the_step_or_else_takes_the_rank_out(too_late):
    async with local_groups(2, config=config()) as (a, b):
        cancelled = asyncio.create_task(b.commit())
        await asyncio.sleep(0)
        await b.store.add("so the vote is in")
        await b.store.add("so the vote is in")
        if too_late:  # this loop stands still, so the task cannot learn the outcome first
            other = threading.Thread(target=lambda: outcome.append(asyncio.run(a.commit())))
            outcome = []
            other.start()
            other.join()
            assert outcome == [None]
        cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        with pytest.raises(AbortedError, match="rank 1 cancelled commit"):
            await a.commit()
        survivors = [a] if too_late else [a, b]
        regrouped = await each(survivors, lambda group: group.regroup())
        assert regrouped[0].world_size == len(survivors)


async def test_nothing_of_an_old_generation_reaches_the_next():
    async def body(group):
        sub = await group.new_group([0, 1])
        await group.send(np.array([-1]), 1 - group.rank)
        await group.barrier()
        new = await group.regroup()
        for call in (group.barrier, group.regroup):
            with pytest.raises(NotInitializedError, match="use the one that `regroup` returned"):
                await call()
        await sub.barrier()
        await group.close()  # which must not end the new generation
        await new.send(np.array([new.rank]), 1 - new.rank)
        return new.generation, new.previous_ranks, (await new.recv(1 - new.rank))[0]

    assert await on_ranks(2, body) == [(1, [0, 1], 1), (1, [0, 1], 0)]


@pytest.mark.parametrize("operation", ["barrier", "commit", "recv"])
async def test_a_rank_that_regroups_instead_of_making_a_call_frees_the_others(operation):
    async def body(group):
        error = None
        if group.rank != 1:
            arguments = [1] if operation == "recv" else []
            error = await failure(getattr(group, operation), *arguments)
        await (await group.regroup()).barrier()
        return error

    errors = await on_ranks(3, body, errors=True)
    assert errors[1] is None
    assert_blames(errors[::2], AbortedError, [1], "rank 1 began to regroup")


def test_a_subgroup_that_is_abandoned_for_a_regroup_hears_the_true_cause():
    async def body(group, line):
        pair = await group.new_group([0, 1])
        await group.commit()
        if group.rank == 2:
            die()
        error = await failure(group.barrier if group.rank else pair.barrier)
        await group.regroup()
        return error

    with Job() as job:
        error, _ = hear(job.ranks(3, body)[:2])
    assert_blames([error], AbortedError, [1], "began to regroup", "rank 2 was lost")


async def test_past_generations_are_not_kept_in_memory():
    async def body(group):
        engines = weakref.WeakSet()
        for _ in range(5):
            group = await group.regroup()
            engines.add(group._generation.engine)
            await failure(group.all_reduce, np.ones(10_000 + group.rank))
        group = await group.regroup()
        await group.commit()
        gc.collect()
        return len(engines)

    assert await on_ranks(2, body) == [0, 0]


async def test_a_regroup_that_times_out_names_the_ranks_it_lacks():
    async with local_groups(3, config=config()) as groups:
        with pytest.raises(RendezvousError, match="ranks 1, 2 to call regroup"):
            await groups[0].regroup(timeout=0.1)
        await each(groups, lambda group: group.barrier())


async def test_a_newcomer_is_told_when_the_job_ends_without_it():
    async with ringcomm.RendezvousServer() as server:
        async with ringcomm.connect(server.address, world_size=1) as group:
            late = asyncio.ensure_future(ringcomm.connect(server.address, late=True))
            while not group.waiting:
                await asyncio.sleep(0.005)
        with pytest.raises(RendezvousError, match="ended without a regroup"):
            await late


def test_ranks_that_fail_for_a_mismatch_can_regroup_and_go_on():
    async def body(group, line):
        await failure(group.all_reduce, np.ones(1 + group.rank))
        line.say()
        line.hear()
        return await regroup_and_call_the_roll(group)

    with Job() as job:
        ranks = job.ranks(2, body)
        hear(ranks)
        release(ranks)
        assert hear(ranks) == [(1, [0, 1], pids(*ranks))] * 2


@pytest.mark.parametrize("ending", ["regroup", "close"])
def test_a_send_that_waits_ends_when_its_receiver_never_will(ending):
    async def program(group):
        pair = await group.new_group([0, 1])
        if group.rank and ending == "close":
            await pair.close()
        error = None if group.rank else await failure(pair.send, np.zeros(1000), 1)
        await (group.regroup() if ending == "regroup" else group.barrier())
        return error

    error, _ = Simulation(2, config=config(early_limit=1000)).run(program)
    assert_blames([error], AbortedError if ending == "regroup" else PeerLostError, [1], ending)
