"""What is left of a subgroup once it is closed."""

import gc
import weakref

import numpy as np
import pytest

from ringcomm import AbortedError, NotInitializedError, PeerLostError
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
