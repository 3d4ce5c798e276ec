"""Calls match in the order in which they were made. Collectives come from one task at a time."""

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
        unawaited.close()
        if group.rank:
            await asyncio.sleep(0)
        third = await group.all_reduce(np.array(100))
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


async def awaited(call):
    return await call


@pytest.mark.parametrize("wrap", [awaited, lambda call: asyncio.wait_for(call, 30)])
@pytest.mark.parametrize("after_a_bare_one", [False, True])
async def test_so_do_calls_that_a_task_was_handed_inside_a_wrapper(wrap, after_a_bare_one):
    async def body(group):
        if group.rank:
            return [await group.recv_object(0) for _ in range(10)]
        await asyncio.gather(*[wrap(group.send_object(n, 1)) for n in range(3)])
        tasks = [asyncio.create_task(wrap(group.send_object(3, 1)))]
        if after_a_bare_one:
            group.barrier().close()
        tasks += [asyncio.create_task(wrap(group.send_object(n, 1))) for n in (4, 5)]
        await group.send_object(6, 1)
        tasks += [asyncio.create_task(wrap(group.send_object(7, 1)))]
        request = group.start.send_object(8, 1)
        await group.send_object(9, 1)
        await asyncio.gather(request, *tasks)
        return None

    assert await on_ranks(2, body) == [None, list(range(10))]


async def test_bare_coroutines_match_as_they_were_made_and_not_as_they_are_awaited():
    async def body(group):
        made = [group.all_reduce(np.array(n)) for n in (1, 10)]
        return [await call for call in (made if group.rank else made[::-1])]

    assert await on_ranks(2, body) == [[20, 2], [2, 20]]


async def test_a_loop_of_small_sends_can_be_timed_out():
    async def body(group):
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with asyncio.timeout(0.01):
                for _ in range(100_000):
                    await group.send(np.empty(0), 1 - group.rank)

    await on_ranks(2, body)


async def enter_an_epoch(group):
    async with group.made.epoch():
        pass


CALLS = {
    "commit": lambda group: group.commit(),
    "new_group": lambda group: group.new_group([1, 0]),
    "split": lambda group: group.split(0),
    "window": lambda group: group.window({"w": np.ones(2)}),
    "epoch": enter_an_epoch,
}


@pytest.mark.parametrize(
    ("name", "in_task"),
    [(name, in_task) for name in CALLS for in_task in (False, True)[: 1 + (name != "epoch")]],
)
async def test_so_do_the_calls_that_move_no_array(name, in_task):
    async def body(group):
        group.made = await group.window({"w": np.ones(2)})
        first, second = (lambda group: group.all_reduce(np.array(1)), CALLS[name])[
            :: -1 if in_task else 1
        ]
        task = asyncio.create_task(first(group))
        if group.rank:
            await asyncio.sleep(0)
        return (await second(group), await task)[not in_task]

    assert await on_ranks(2, body) == [2, 2]


async def test_an_epoch_ends_after_a_contribution_that_was_handed_to_a_task():
    async def body(group):
        window = await group.window({"w": np.ones(1)})
        async with window.epoch():
            task = asyncio.create_task(window.scatter_accumulate("w", np.ones(2)))
        await task
        return window.accumulated["w"].tolist()

    assert await on_ranks(2, body) == [[2.0]] * 2


@backends
async def test_a_call_that_was_kept_for_a_while_has_the_place_at_which_it_was_made(backend):
    async def body(group):
        if group.rank:
            return [await group.recv_object(0) for _ in range(302)]
        kept = group.send_object(0, 1)
        for number in range(1, 301):
            await group.send_object(number, 1)
        task = asyncio.create_task(kept)
        await group.send_object(301, 1)
        return await task

    assert await on_ranks(2, body, backend=backend) == [None, list(range(302))]
