"""Calls match in the order in which they were made. Collectives come from one task at a time."""

import asyncio
import itertools
import random
import sys
import time

import numpy as np
import pytest

from ringcomm import AbortedError, CommunicationError
from ringcomm.testing import Simulation, local_groups
from tests.processes import assert_blames, failure
from tests.ranks import config, on_ranks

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


async def as_completed(calls):
    for each in asyncio.as_completed(calls):
        await each


async def in_a_task_group(calls):
    async with asyncio.TaskGroup() as tasks:
        for call in calls:
            tasks.create_task(call)


async def one_by_one(calls):
    for call in calls:
        await call


WAYS = {
    "gather": lambda calls: asyncio.gather(*calls),
    "as_completed": as_completed,
    "wait": lambda calls: asyncio.wait(map(asyncio.create_task, calls)),
    "a task group": in_a_task_group,
    "one by one": one_by_one,
}


@backends
@pytest.mark.both_loops
async def test_however_each_rank_shuffles_and_runs_them(backend):
    async def body(group):
        rng, other = random.Random(group.rank), 1 - group.rank
        for way in WAYS.values():
            buckets, got = np.arange(8.0).reshape(8, 1), np.zeros((8, 1), int)
            calls = [group.all_reduce(bucket) for bucket in buckets]
            calls += [group.send(np.array([n]), other) for n in range(8)]
            calls += [group.recv(other, out=row) for row in got]
            rng.shuffle(calls)
            await way(calls)
            assert buckets.ravel().tolist() == list(range(0, 16, 2))
            assert got.ravel().tolist() == list(range(8))

    await on_ranks(2, body, backend=backend)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("fate", ["closed", "dropped", "cancelled"])
async def test_a_coroutine_that_ends_before_it_starts_takes_no_place(fate):
    async def body(group):
        x = np.array(100)
        doomed = [group.all_reduce(x), group.send(x, 1), group.recv(1)] if not group.rank else []
        while doomed:
            if fate == "cancelled":
                asyncio.create_task(doomed[-1]).cancel()
            elif fate == "closed":
                doomed[-1].close()
            del doomed[-1]
        other = 1 - group.rank
        return await group.all_reduce(1), await group.sendrecv(np.array(5), other, other), x

    assert await on_ranks(2, body) == [(2, 5, 100)] * 2


async def test_a_send_that_is_cancelled_as_it_lets_older_calls_start_is_delivered():
    async with local_groups(2) as (a, b):
        older, send = a.send_object(1, 1), asyncio.create_task(a.send_object(2, 1))
        await asyncio.sleep(0)
        send.cancel()
        assert [await b.recv_object(0), await b.recv_object(0), await older] == [1, 2, None]
        assert send.cancelled()


async def test_a_coroutine_reads_its_array_when_it_starts():
    async def body(group):
        call = group.all_reduce(x := np.array(1))
        x[...] = 10
        await group.barrier()  # which starts it
        return await call

    assert await on_ranks(2, body) == [20, 20]


async def test_one_that_was_made_to_start_keeps_its_error_for_whoever_awaits_it():
    async def body(group):
        bad, good = group.all_reduce(1, "summ"), group.all_reduce(1)
        assert await good == 2
        with pytest.raises(ValueError, match="unknown op"):
            await bad

    await on_ranks(2, body)


async def test_one_that_was_made_to_start_and_is_closed_is_as_one_that_is_cancelled():
    async def body(group):
        if group.rank:
            await group.send_object("kept", 0)
            await group.barrier()
            return await failure(group.recv, 0)
        receive = group.recv_object(1)
        await group.barrier()
        receive.close()
        assert await group.recv_object(1) == "kept"
        collective = group.barrier()
        await group.probe(wait=False)
        collective.close()
        return await failure(group.barrier)

    assert_blames(await on_ranks(2, body, errors=True), AbortedError, [0], "cancelled barrier")


def test_one_that_was_made_to_start_applies_its_op_before_it_is_awaited():
    async def body(group):
        first = group.all_reduce(np.array(1), lambda a, b: a + b, algorithm="linear")
        if group.rank:
            return await first, await group.barrier()
        passed = await group.barrier()
        return await first, passed

    assert Simulation(3).run(body) == [(3, None)] * 3


@pytest.mark.parametrize("started", [False, True])
def test_two_tasks_whose_collectives_overlap_are_refused(started):
    async def body(group):
        async def one():
            await (group.start if started else group).all_reduce(1)

        async def another():
            await group.all_reduce(100)

        if group.rank:
            return await failure(group.recv, 0)
        theirs, mine = await asyncio.gather(one(), another(), return_exceptions=True)
        assert type(mine) is RuntimeError
        lines = [f"test_order.py:{each.__code__.co_firstlineno + 1}" for each in (one, another)]
        assert all(words in str(mine) for words in (*lines, "key="))
        return theirs

    assert_blames(Simulation(2).run(body), AbortedError, [0], "key=")


@backends
async def test_gathered_functions_that_each_reduce_twice_never_give_a_wrong_mean(backend):
    async def body(group):
        async def mean(x):
            return await group.all_reduce(x) / await group.all_reduce(1.0)

        await group.barrier()
        return await asyncio.gather(mean(3.0), mean(50.0), return_exceptions=True)

    for outcomes in await on_ranks(2, body, backend=backend, errors=True):
        for outcome, right in zip(outcomes, [3, 50], strict=True):
            assert outcome == right or isinstance(outcome, RuntimeError | AbortedError)


def test_tasks_may_take_turns_follow_their_creator_use_keys_and_send_messages():
    async def body(group):
        async def reduce(n, **key):
            return await group.all_reduce(n, **key)

        async def swap(tag):
            return int(await group.sendrecv(np.array(tag), 1 - group.rank, 1 - group.rank, tag))

        in_turn = [await asyncio.create_task(reduce(n)) for n in (1, 2)]
        earlier = group.start.all_reduce(3)
        in_turn += await asyncio.gather(earlier, reduce(4))
        keyed = reduce(5), reduce(6, key="a"), reduce(7, key="b")
        return in_turn + await asyncio.gather(*keyed, swap(16), swap(18))

    assert Simulation(2).run(body) == [list(range(2, 20, 2))] * 2


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "reduce", "scan", "broadcast_object"])
def test_a_half_forgotten_key_never_matches_its_next_use(name, monkeypatch):
    async def body(group):
        await asyncio.gather(*(group.barrier(key=key) for key in ("ba" if group.rank else "ab")))
        for n in range(3):
            await group.barrier(key=str(n))
        calls = [getattr(group, name)(np.array(n), key="a", timeout=1) for n in (1, 100)]
        return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr("ringcomm.engine.keys.REMEMBERED", 4)
    for outcomes in Simulation(2).run(body):
        assert all(isinstance(each, CommunicationError) for each in outcomes)


async def test_a_container_that_is_changed_after_start_does_not_change_the_call():
    async def body(group):
        rank, start = group.rank, group.start
        if rank:
            await group.recv_object(0)  # so none of rank 0's calls ends as it starts
        x, y = np.array([rank + 1]), np.array([rank + 5])
        given = [x], {"n": 1, "more": [2.0]}, [y], [x + 0, x + 10], ["a", "b"], [rank]
        requests = [
            start.all_reduce(given[0]),
            start.all_reduce(given[1]),
            start.broadcast(given[2], 1),
            start.all_to_all(given[3]),
            start.scatter_object(given[4]),
            start.all_gather_object(given[5]),
        ]
        given[1]["more"].clear()
        for each in given:
            each.clear()
        if not rank:
            await group.send_object(None, 1)
        _, numbers, _, *others = await asyncio.gather(*requests)
        assert (x, numbers, y) == (3, {"n": 2, "more": [4.0]}, 6)
        assert others == [[1 + 10 * rank, 2 + 10 * rank], "ab"[rank], [[0], [1]]]

    await on_ranks(2, body)


@pytest.mark.both_loops
@pytest.mark.parametrize(("backend", "length"), [("cpu", 1), ("tcp", 1), ("tcp", 40_000)])
async def test_a_receive_made_right_after_others_are_cancelled_gets_the_oldest(backend, length):
    async with local_groups(2, config=config(backend=backend)) as (a, b):
        await asyncio.gather(a.barrier(), b.barrier())
        for count, turns, is_early, form in itertools.product(
            (1, 2), (1, 2, 3), (0, 1), (b, b.start)
        ):

            def send():
                return [a.start.send(np.full(length, n), 1) for n in range(3)]

            sends = send() if is_early else None
            tasks = [asyncio.create_task(b.recv(0)) for _ in range(count)]
            for _ in range(turns):
                await asyncio.sleep(0)
            sends = sends or send()
            taken = [task.result()[0] for task in tasks if not task.cancel()]
            left = [n for n in range(3) if n not in taken]
            assert [(await form.recv(0))[0] for _ in left] == left
            await asyncio.wait([*tasks, *sends])


async def test_other_threads_may_make_calls_and_hand_them_to_the_loop():
    """Each thread lets the others run wherever Python could, as it makes a call."""

    def give_way(frame, event, _):
        if event in ("call", "c_return") and "calls" in frame.f_code.co_filename:
            time.sleep(0)

    def work(tag):
        sys.setprofile(give_way)
        calls = [
            asyncio.run_coroutine_threadsafe(call, loop)
            for n in range(60)
            for call in (group.send_object(n, 0, tag), group.recv_object(0, tag, timeout=5))
        ]
        total = asyncio.run_coroutine_threadsafe(
            group.all_reduce(1, key="k" if tag else None), loop
        )
        sys.setprofile(None)
        return [each.result(10) for each in calls[1::2]], total.result(10)

    async with local_groups(1) as (group,):
        loop = asyncio.get_running_loop()
        got = await asyncio.gather(*[asyncio.to_thread(work, tag) for tag in range(3)])
        await loop.shutdown_default_executor()
        assert got == [(list(range(60)), 1)] * 3
        assert group._order.started == group._order.made
