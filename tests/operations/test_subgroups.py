"""Making subgroups, and what is left of one once it is closed or dropped."""

import asyncio
import gc
import weakref
from functools import partial

import numpy as np
import pytest

from ringcomm import AbortedError, MismatchError, NotInitializedError, PeerLostError
from ringcomm.testing import Simulation
from tests.processes import assert_blames, failure
from tests.ranks import on_ranks


async def close_many(group):
    for _ in range(40):
        async with await group.new_group([0, 1]) as pair:
            await pair.barrier()


async def test_closed_subgroups_are_freed():
    async def body(group):
        async with await group.new_group([0, 1]) as first:
            context = weakref.ref(first._comm)
        del first
        await close_many(group)
        gc.collect()
        return context()

    assert await on_ranks(2, body) == [None, None]


@pytest.mark.parametrize("backend", ["tcp", "auto"])
@pytest.mark.usefixtures("patient")
async def test_what_comes_for_a_freed_subgroup_is_dropped_and_costs_no_credit(backend):
    async def body(group):
        first = await group.new_group([0, 1])
        if group.rank:
            await first.close()
        await close_many(group)
        for _ in range(100):  # several times the credit
            if not group.rank:
                await first.send(np.ones(256), 1, timeout=2)
            await group.barrier()
        if not group.rank:
            with pytest.raises(PeerLostError, match="rank 1 closed the group"):
                await first.all_reduce(np.ones(256), timeout=0.1)
        await group.barrier()
        if group.rank:
            assert first._comm.id not in group._generation.engine.communicators
            with pytest.raises(NotInitializedError):
                await first.barrier()

    await on_ranks(2, body, backend=backend, early_limit=1 << 16)


async def test_a_rank_that_has_just_closed_a_subgroup_is_named():
    async def body(group):
        await close_many(group)
        pair = await group.new_group([0, 1])
        if group.rank:
            await pair.close()
        else:
            with pytest.raises(PeerLostError, match="rank 1 closed the group instead of joining"):
                await pair.barrier()
        await group.barrier()

    await on_ranks(2, body)


async def test_failed_subgroups_are_freed_by_members_and_others():
    async def body(group):
        for _ in range(40):
            if pair := await group.new_group([0, 1]):
                with pytest.raises((KeyError, AbortedError)):  # noqa: PT012
                    async with pair:
                        if group.rank:
                            raise KeyError
                        await pair.barrier()
        await group.store.add("round trip")
        engine = group._generation.engine
        return max(len(engine.communicators), len(engine._notices))

    assert max(await on_ranks(3, body)) < 20


async def test_dropped_subgroups_are_freed_once_their_calls_have_ended(monkeypatch):
    async def body(group):
        pending = (await group.split(0)).start.all_reduce(1) if group.rank else await group.split(0)
        for _ in range(40):
            pair = await group.split(0)
            await pair.start.all_reduce(np.ones(1 << 16))
            assert pair._comm.uses_slots
        total = await (pending if group.rank else pending.all_reduce(1))
        return total, len(group._generation.engine.communicators) < 24

    monkeypatch.setattr("ringcomm.engine.slots.memory._budget", [None] * 80)  # five groups' worth
    gc.disable()
    try:
        assert await on_ranks(2, body) == [(2, True)] * 2
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [2, 3])
async def test_a_subgroup_makes_its_slots_once_it_has_lasted_and_gives_the_same_bits(size):
    xs = np.random.default_rng(size).standard_normal((size, 100), np.float32)

    async def body(group):
        part, used = await group.split(0), []
        for _ in range(10):
            assert np.array_equal(await part.all_reduce(xs[group.rank].copy()), xs.cumsum(0)[-1])
            used.append(part._comm.uses_slots)
        return used

    assert await on_ranks(size, body) == [[False] * 8 + [True] * 2] * size


@pytest.mark.parametrize("outsider", ["busy", "lost before", "lost meanwhile"])
def test_with_members_only_no_outsider_holds_them_up(outsider):
    async def body(group):
        if group.rank == 1:
            return await asyncio.sleep(100)
        await asyncio.sleep(2 + group.rank)
        totals = []
        for members in [3, 0, 2], [3, 0, 2], [group.rank]:
            part = await group.new_group(members, members_only=True, timeout=10)
            assert part.ranks == members
            totals.append(await part.all_reduce(group.rank, timeout=10))
        return totals

    simulation = Simulation(4)
    if outsider != "busy":
        simulation.kill(1, after=1 if outsider == "lost before" else 4.5)
    first, _, *others = simulation.run(body)
    assert [first, *others] == [[5, 5, 0], [5, 5, 2], [5, 5, 3]]


@pytest.mark.parametrize("victim", range(3))
def test_every_member_hears_of_one_that_is_lost(victim):
    async def body(group):
        await asyncio.sleep(5 * (group.rank == victim))
        error = await failure(group.new_group, range(3), members_only=True, timeout=3)
        await asyncio.sleep(5)
        return error

    simulation = Simulation(3)
    simulation.kill(victim, after=1)
    errors = simulation.run(body)
    assert_blames(errors[:victim] + errors[victim + 1 :], PeerLostError, [victim])


def test_members_that_list_each_other_in_different_orders_all_hear_of_it():
    async def body(group):
        members = [2, 1, 0] if group.rank == 2 else [1, 2, 0]
        error = await failure(group.new_group, members, members_only=True, timeout=3)
        part = await group.new_group([1, 2, 0], members_only=True)
        assert await part.all_reduce(1) == await group.all_reduce(1) == 3
        return error

    assert_blames(Simulation(3).run(body), MismatchError, [0, 2], "rank 2 gave")


@pytest.mark.parametrize("early", [{0}, {1}, {0, 1}, {1, 2}])
def test_members_only_is_as_good_as_new_after_a_timeout(early):
    async def body(group):
        new_group = partial(group.new_group, members_only=True, timeout=3)
        for _ in range(2 * (group.rank in early)):
            assert isinstance(await failure(new_group, [0, 1, 2]), TimeoutError)
        await group.barrier()
        for members in [0, 1, 2], [2, 1, 0]:
            assert await (await new_group(members)).all_gather_object(group.rank) == members
        return await failure(new_group, [1, 0, 2] if group.rank == 1 else [0, 1, 2])

    assert_blames(Simulation(3).run(body), MismatchError, [0, 1])


def test_the_users_receives_see_nothing_of_members_only():
    async def body(group):
        listener = group.start.recv_any(None)
        pair = await group.new_group([0, 1], members_only=True)
        return pair and await pair.all_reduce(1), listener.cancel(), await group.barrier()

    assert Simulation(3).run(body) == [(2, True, None), (2, True, None), (None, True, None)]


def test_members_only_ends_with_the_first_cause_when_its_parent_fails():
    async def body(group):
        with pytest.raises(ValueError, match="algorithm='tree' does not apply"):
            await group.new_group([0, 1], members_only=True, algorithm="tree")
        if group.rank:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(group.barrier(), 1)
            await asyncio.sleep(10)
        return await failure(group.new_group, [0, 1], members_only=True, timeout=5)

    assert_blames(Simulation(2).run(body), AbortedError, [1], "cancelled barrier")
