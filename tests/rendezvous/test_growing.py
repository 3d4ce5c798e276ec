"""Subgroups that outlive a regroup, `changed` and `member_ids`."""

import asyncio
import contextlib
import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringcomm
from ringcomm import AbortedError, CollectiveTimeoutError, NotInitializedError, PeerLostError
from ringcomm.engine import Fault
from ringcomm.testing import Killed, Simulation, local_groups
from tests.processes import Job, hear
from tests.ranks import config, each


async def raised(call):
    with pytest.raises(ringcomm.DistributedError) as caught:
        await call
    return caught.value


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_calls_in_flight_end_well_and_the_old_generation_ends_with_its_subgroups(backend):
    async with local_groups(3, config=config(backend=backend)) as pool:
        a, b, _ = await each(pool, lambda group: group.new_group([0, 1]))
        x = np.arange(500_000.0)
        flying = [
            a.start.all_reduce(x.copy()),
            asyncio.ensure_future(a.commit(key="c")),
            b.start.recv_object(0),
        ]
        joining = asyncio.ensure_future(ringcomm.connect(a.address, late=True, config=a.config))
        await each(pool, lambda group: group.changed())
        grown = [*await each(pool, lambda group: group.regroup(4)), await joining]
        try:
            assert await each(grown, lambda group: group.all_reduce(1)) == [4] * 4
            np.testing.assert_equal(await b.all_reduce(x.copy()), 2 * x)
            await asyncio.gather(b.commit(key="c"), a.send_object("hello", 1))
            np.testing.assert_equal(await asyncio.gather(*flying), [2 * x, None, "hello"])
            assert "has regrouped" in str(await raised(pool[0].barrier()))
            assert a.member_ids == pool[0].member_ids[:2] == grown[3].member_ids[:2]
            assert len(set(grown[3].member_ids)) == 4
            engines = [weakref.ref(group._generation.engine) for group in pool]
            await a.close()
            assert (await raised(b.barrier())).ranks == [0]
            del b, flying
            async with asyncio.timeout(20):
                while not all(engine().closed for engine in engines):
                    gc.collect()
                    await asyncio.sleep(0.2)
            assert await each(grown, lambda group: group.all_reduce(1)) == [4] * 4
        finally:
            await grown[3].close()


@pytest.mark.parametrize("seed", range(12))
def test_requests_go_on_through_losses_and_joins_that_renumber_their_ranks(seed):
    async def serve(own):
        for step in range(60):
            await asyncio.sleep(0.0002 * (step % 3) * own.rank)
            assert await own.all_reduce(step) == 3 * step
            await own.commit()
            async with await own.new_group([2, 1, 0]) as inner:
                assert await inner.all_gather_object(own.rank) == [2, 1, 0]
        return "served"

    async def body(group):
        own = None if group.generation else await group.new_group([4, 2, 3])
        serving = own and asyncio.create_task(serve(own))
        while group.world_size != 4 or group.generation < 3:
            with contextlib.suppress(PeerLostError):  # a context id that would clash
                await group.new_group([r for r in (4, 2, 3) if r < group.world_size])
            await group.changed()
            group = await group.regroup()
        served = await serving if own else None
        await group.barrier()
        return served, own and own.member_ids, group.member_ids

    simulation = Simulation(5, seed=seed, time_limit=20)
    simulation.kill(0, at="new_group", nth=2, after=(0.002, 0.004))
    simulation.join(rank=2, at="regroup", after=(0.004, 0.008))
    simulation.kill(1, at="regroup", nth=2, after=(0.003, 0.006))
    first, second, *served, (_, _, ids) = simulation.run(body)
    assert (type(first), type(second)) == (Killed, Killed)
    assert served == [("served", [ids[2], ids[0], ids[1]], ids)] * 3


def test_an_earlier_subgroup_names_losses_stragglers_and_mismatches_in_its_own_numbering():
    async def body(group):
        slow, wrong, lossy = [await group.new_group([3, 2, 1]) for _ in range(3)]
        holed = await group.new_group([0, 1])
        if group.rank == 0:
            return await group.close()
        await group.changed()
        group = await group.regroup()
        if holed:
            assert "has regrouped" in str(await raised(holed.barrier()))
        if slow.rank == 0:
            await asyncio.sleep(5)
        errors = [await raised(slow.all_reduce(np.ones(9), algorithm="ring", timeout=3))]
        await group.barrier()
        errors.append(await raised(wrong.all_reduce(np.ones(1 + (wrong.rank == 2)))))
        await group.barrier()
        if lossy.rank == 1:
            await group.send(np.ones(1), 0)  # and is killed
        await lossy.changed()
        errors.append(await raised(lossy.barrier()))
        return [(type(error).__name__, error.ranks) for error in errors]

    simulation = Simulation(4)
    simulation.kill(2, at="send")
    _, one, _, three = simulation.run(body)
    expected = [("CollectiveTimeoutError", [0]), ("MismatchError", [2]), ("PeerLostError", [1])]
    assert one == three == expected


@pytest.mark.parametrize("call", ["barrier", "recv_any"])
def test_a_member_that_drops_the_subgroup_is_named_there_and_is_not_lost_to_the_job(call):
    async def body(group):
        own = await group.new_group([1, 6])  # which have no link yet
        if group.rank == 6:
            own = None
        group = await group.regroup()
        await asyncio.sleep(1)
        error = own and await raised(getattr(own, call)())
        assert await group.all_reduce(1) == 8
        return error

    error = Simulation(8, time_limit=20).run(body)[1]
    assert (type(error), error.ranks) == (PeerLostError, [1])


@pytest.mark.parametrize("finder", [0, 1])
def test_a_broken_link_that_is_found_during_a_regroup_fails_only_the_old_subgroups(finder):
    async def body(group):
        own, engine = await group.new_group([0, 1, 2]), group._generation.engine
        if group.rank == finder:
            loss = Fault("lost", (1,), "was lost: its link broke")
            asyncio.get_running_loop().call_later(0.5, engine.lose, loss)
        elif group.rank == 2:
            await asyncio.sleep(1)
        group = await group.regroup()
        await asyncio.sleep(5)
        return await group.all_reduce(1), await raised(own.barrier())

    for total, error in Simulation(3, time_limit=20).run(body):
        assert (total, type(error), error.ranks) == (3, PeerLostError, [1])


def test_a_message_that_was_sent_before_its_subgroup_closed_survives_the_regroup():
    async def body(group):
        async with await group.new_group([0, 1]) as own:
            if group.rank == 0:
                for _ in range(30):
                    await own.send(np.ones(25_000), 1)
            else:
                group = await group.regroup()
                return sum([(await own.recv(0)).sum() for _ in range(30)])
        await group.regroup()
        return await asyncio.sleep(10)

    assert Simulation(2, bandwidth=1e7).run(body)[1] == 750_000


@pytest.mark.parametrize("regroups_too", [False, True])
def test_a_subgroup_s_call_gives_way_to_a_regroup_only_if_it_holds_that_up(regroups_too):
    async def body(group):
        own = await group.new_group([0, 1])
        if group.rank == 1:
            group = await group.regroup()
            return await own.all_reduce(1) if regroups_too else None
        if group.rank == 2:
            await asyncio.sleep(10)
        elif regroups_too:
            return (await asyncio.gather(own.all_reduce(1), group.regroup()))[0]
        else:
            assert type(await raised(own.all_reduce(1))) is AbortedError
        await group.regroup()
        return None

    results = Simulation(3, config=config(), time_limit=20).run(body)
    assert results == ([2, 2, None] if regroups_too else [None] * 3)


@pytest.mark.parametrize("change", ["join", "kill"])
def test_a_slow_request_is_not_harmed_though_one_end_regroups_only_after_it(change):
    async def answer(own):
        await asyncio.sleep(45)
        await own.send_object("slow", 1)
        await asyncio.sleep(45)
        return await own.all_reduce(1)

    async def body(group):
        if group.generation:
            return None
        own, result = await group.new_group([0, 1]), None
        if group.rank == 0:
            result = asyncio.create_task(answer(own))
        if group.rank == 1:
            assert (await own.recv_object(0), await own.all_reduce(1)) == ("slow", 2)
        else:
            await group.changed()
        await group.regroup()
        return result and await result

    simulation = Simulation(3)
    simulation.join(after=1) if change == "join" else simulation.kill(2, after=1)
    assert simulation.run(body)[0] == 2


def test_a_rank_that_does_nothing_but_regroup_releases_its_subgroup_at_once():
    async def body(group, line):
        own = await group.new_group([0, 1])
        error = await raised(own.barrier(timeout=1000)) if group.rank else None
        await group.regroup()
        return type(error)

    with Job() as job:
        assert hear(job.ranks(2, body)) == [type(None), AbortedError]


def test_changed_waits_for_a_change_of_its_own_members_and_may_be_cancelled():
    async def body(group):
        own, loop = await group.new_group([0, 1]), asyncio.get_running_loop()
        if group.rank == 2:
            return await asyncio.sleep(700)  # longer than the group's timeout
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(group.changed(), 1)
        with pytest.raises(CollectiveTimeoutError):
            await group.changed(timeout=0)
        watching = asyncio.create_task(own.changed())
        await group.changed()
        assert math.isclose(loop.time(), 700, abs_tol=1)
        await group.changed(timeout=0)
        await own.barrier()
        assert not watching.done()
        await own.close()
        assert type(await raised(watching)) is NotInitializedError
        return await asyncio.sleep(1)

    Simulation(3).run(body)


def test_the_blocking_group_has_them_too():
    with ringcomm.sync.connect() as group:
        own, ids = group.new_group([0]), group.member_ids
        with pytest.raises(CollectiveTimeoutError):
            group.changed(timeout=0.01)
        with ThreadPoolExecutor() as threads:
            joining = threads.submit(ringcomm.sync.connect, group.address, late=True)
            group.changed()
            grown = group.regroup(2)
            assert joining.result().member_ids == grown.member_ids
            assert (grown.member_ids[:1], own.all_reduce(5)) == (ids, 5)
            joining.result().close()
