"""Long exchanges between two processes that share memory."""

import asyncio
import threading
import time

import numpy as np
import pytest

from ringcomm import AbortedError, MismatchError, PeerLostError
from ringcomm.engine import Receive, connection
from ringcomm.transport import frames
from tests.engine.probes import (
    SEGMENT,
    assert_books_balance,
    count_segments,
    inputs,
    midway,
    show_books,
    watch,
)
from tests.processes import (
    Job,
    assert_blames,
    die,
    done,
    failure,
    hear,
    shared_modes,
)

FLOATS = SEGMENT // 4
LONG = 600 * FLOATS + 3
PAST_A_SLICE = 0.003


def all_reduce(algorithm, op, in_place):
    async def case(group, xs):
        x = xs[group.rank].copy()
        out = None if in_place else np.empty_like(x)
        result = await done(group.all_reduce(x, op, out=out, algorithm=algorithm))
        assert np.array_equal(result, {"sum": np.sum, "avg": np.mean, "max": np.max}[op](xs, 0))
        assert in_place or np.array_equal(x, xs[group.rank])

    return case


async def all_gather(group, xs):
    assert np.array_equal(await done(group.all_gather(xs[group.rank])), xs)


async def reduce_scatter(group, xs):
    cut = len(xs[0]) // 7  # so one rank goes on receiving long after the other
    for op, whole in ("sum", xs.sum(0)), ("avg", xs.mean(0)):
        call = group.reduce_scatter(xs[group.rank], op, counts=[cut, len(whole) - cut])
        assert np.array_equal(await done(call), np.split(whole, [cut])[group.rank])


async def all_to_all(group, xs):
    xs = np.tile(xs, 6)  # so that a piece is longer than a slot
    pieces = [np.split(x, [len(x) // (3 + rank)]) for rank, x in enumerate(xs)]
    expected = [each[group.rank] for each in pieces]
    for out in None, [np.empty_like(each) for each in expected]:
        results = await done(group.all_to_all(pieces[group.rank], out=out))
        assert all(map(np.array_equal, results, expected))


async def custom_op(group, xs):
    x = xs[group.rank].copy()
    await done(group.all_reduce(x, lambda a, b: b, algorithm="recursive_doubling"))
    assert np.array_equal(x, xs[1])


CASES = [
    *(
        all_reduce(algorithm, op, in_place)
        for algorithm in ("ring", "recursive_doubling")
        for op, in_place in [("sum", True), ("avg", True), ("avg", False), ("max", False)]
    ),
    *(all_gather, reduce_scatter, all_to_all, custom_op),
]


@shared_modes
@pytest.mark.parametrize("early_limit", [64 << 20, 2 * SEGMENT, 0])
def test_results_equal_numpys_whoever_is_late(mode, early_limit):
    async def body(group, line):
        segments, rng = count_segments(), np.random.default_rng(group.rank)
        midway(lambda: rng.random() < 0.05 and time.sleep(0.001))
        for seed, case in enumerate(CASES):
            segments["started"] = 0
            for size in 44 * FLOATS, 44 * FLOATS + 1, 45 * FLOATS + 2500:
                time.sleep(0.003 * rng.integers(2))
                await case(group, inputs(seed, 2, size))
            assert segments["started"], seed
        show_books(group, line)

    with Job(mode, segment_size=SEGMENT, early_limit=early_limit) as job:
        assert_books_balance(job, ranks := job.ranks(2, body))
        hear(ranks)


@shared_modes
@pytest.mark.parametrize("early_limit", [64 << 20, 400_000])
def test_long_messages_keep_their_order_whether_or_not_their_receives_come_first(mode, early_limit):
    async def body(group, line):
        rng, own, queued = np.random.default_rng(0), np.random.default_rng(group.rank + 1), []
        watch(Receive, "post", lambda each: queued.append(each.pattern in each.mailbox.unexpected))
        watch(connection.Connection, "send", dawdle)
        for step in range(600):
            # Which way a message goes is a matter of timing, so go on until both have been taken.
            if step >= 30 and await done(group.all_reduce(len(set(queued)), "max")) == 2:
                break
            xs = [rng.random(rng.integers(33_000, 140_000)) for _ in range(rng.integers(1, 3))]
            misfit = rng.random() < 0.2
            await done(group.barrier())
            time.sleep(0.002 * own.integers(2))
            for x in xs:
                if group.rank == step % 2:
                    await done(group.send(x, 1 - group.rank))
                    continue
                if misfit:
                    error = await failure(group.recv, step % 2, out=np.empty(len(x), np.int64))
                    assert isinstance(error, MismatchError)
                assert np.array_equal(await done(group.recv(step % 2, out=np.empty_like(x))), x)
        show_books(group, line)
        return set(queued)

    def dawdle(_, fields, *__):
        if fields[0] == frames.EAGER:
            time.sleep(0.002)  # so that the envelope is read before its segment is written

    with Job(mode, early_limit=early_limit) as job:
        assert_books_balance(job, ranks := job.ranks(2, body))
        assert set.union(*hear(ranks)) == {True, False}


@shared_modes
def test_a_peer_that_is_killed_midway_is_named(mode):
    async def body(group, line):
        segments = count_segments()
        await done(group.barrier())
        if group.rank:
            midway(die)
        error = await failure(group.all_reduce, np.ones(LONG, np.float32))
        assert segments["started"]
        return error

    with Job(mode, segment_size=SEGMENT) as job:
        survivor, victim = job.ranks(2, body)
        assert_blames([survivor.hear()], PeerLostError, [1])
        victim.assert_killed()


@shared_modes
def test_after_a_cancellation_midway_no_buffer_is_touched(mode):
    async def body(group, line):
        segments, x = count_segments(), inputs(0, 2, LONG)[group.rank]

        def cancel():
            if not mode.blocking:
                task.get_loop().call_soon_threadsafe(task.cancel)
            elif threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt
            time.sleep(PAST_A_SLICE)

        async def reduce():
            try:
                return await failure(group.all_reduce, x)
            except (asyncio.CancelledError, KeyboardInterrupt):
                return "cancelled"

        await done(group.barrier())
        if group.rank:
            midway(cancel)
        outcome = await (task := asyncio.create_task(reduce()))
        x[:] = 7
        line.say()
        line.hear()
        time.sleep(0.05)  # for the engine's thread to read what was still on its way
        assert segments["started"]
        assert (x == 7).all()
        return outcome

    with Job(mode, segment_size=SEGMENT) as job:
        hear(ranks := job.ranks(2, body))
        for rank in ranks:
            rank.say()
        error, outcome = hear(ranks)
        assert_blames([error], AbortedError, [1])
        assert outcome == "cancelled"


@shared_modes
@pytest.mark.parametrize("same_group", [True, False])
def test_a_call_that_starts_midway_ends_first(mode, same_group):
    async def body(group, line):
        other = group if same_group else await done(group.new_group([0, 1]))
        segments, begin, ended = count_segments(), threading.Event(), threading.Event()
        long, short = inputs(0, 2, LONG), inputs(1, 2, 4 * FLOATS + 1)
        x, y = long[group.rank].copy(), short[group.rank].copy()

        def dawdle():
            begin.set()
            if not ended.is_set():
                time.sleep(PAST_A_SLICE)

        def on_a_thread():
            begin.wait()
            other.all_reduce(y, key="short", algorithm="ring")
            ended.set()

        async def on_the_loop():
            await asyncio.to_thread(begin.wait)
            await other.all_reduce(y, key="short", algorithm="ring")
            ended.set()

        await done(group.barrier())
        midway(dawdle)
        loop = asyncio.get_running_loop()
        second = (
            loop.run_in_executor(None, on_a_thread)
            if mode.blocking
            else loop.create_task(on_the_loop())
        )
        await done(group.all_reduce(x))
        overtaken = ended.is_set()
        await second
        assert segments["started"]
        assert overtaken
        assert np.array_equal(x, long.sum(0))
        assert np.array_equal(y, short.sum(0))
        show_books(group, line)

    with Job(mode, segment_size=SEGMENT) as job:
        assert_books_balance(job, ranks := job.ranks(2, body))
        hear(ranks)


@shared_modes
@pytest.mark.usefixtures("patient")
def test_a_difference_in_the_last_segment_is_a_mismatch(mode):
    async def body(group, line):
        await done(group.barrier())
        x = np.ones(LONG + group.rank, np.float32)
        error = await failure(group.all_reduce, x)
        assert (x == 1).all()
        return error

    with Job(mode, segment_size=SEGMENT) as job:
        errors = hear(job.ranks(2, body))
        assert_blames(errors, MismatchError, [0, 1], str(LONG), str(LONG + 1))
