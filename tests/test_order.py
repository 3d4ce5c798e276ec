"""A call that was handed to a task keeps its place ahead of those that its creator makes next."""

import asyncio

import numpy as np
import pytest

from tests.ranks import on_ranks

backends = pytest.mark.parametrize("backend", ["tcp", "cpu"])


@backends
@pytest.mark.both_loops
async def test_collectives_keep_their_order_whichever_ranks_yield_in_between(backend):
    async def body(group):
        first = asyncio.create_task(group.all_reduce(np.array(1)))
        unawaited = group.barrier()
        second = asyncio.create_task(group.all_reduce(np.array(10)))
        if group.rank:
            await asyncio.sleep(0)
        third = await group.all_reduce(np.array(100))
        unawaited.close()
        return await first, await second, third

    assert await on_ranks(2, body, backend=backend) == [(2, 20, 200)] * 2


@backends
async def test_so_do_sends_with_one_tag(backend):
    async def body(group):
        if group.rank:
            return [int(await group.recv(0)) for _ in range(2)]
        first = asyncio.create_task(group.send(np.array(1), 1))
        await group.send(np.array(2), 1)
        return await first

    assert await on_ranks(2, body, backend=backend) == [None, [1, 2]]


async def test_a_bare_coroutine_starts_when_it_is_first_awaited():
    async def body(group):
        made = [group.all_reduce(np.array(n)) for n in ((1, 10) if group.rank else (10, 1))]
        return [await call for call in (made if group.rank else made[::-1])]

    assert await on_ranks(2, body) == [[2, 20]] * 2


async def test_a_loop_of_small_sends_can_be_timed_out():
    async def body(group):
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with asyncio.timeout(0.01):
                for _ in range(100_000):
                    await group.send(np.empty(0), 1 - group.rank)

    await on_ranks(2, body)
