"""Any tag, a receive's status, cancelling, waiting for one of many, and synchronous sends."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ringcomm
from ringcomm import AbortedError, CollectiveTimeoutError, MismatchError, PeerLostError, Status
from ringcomm.support import objects
from ringcomm.testing import Simulation, local_groups
from tests.operations.cases import both_transports
from tests.processes import MODES, Job, assert_blames, done, every_mode, failure, hear
from tests.ranks import config, each

LENGTHS = 0, 3, 5000, 100_000


def groups(size, backend="auto", **settings):
    return local_groups(size, config=config(backend=backend, **settings))


@both_transports
@pytest.mark.parametrize("posted_first", [False, True])
async def test_any_tag_takes_the_oldest_and_its_status_tells_which(backend, posted_first):
    async with groups(2, backend) as (a, b):

        def post():
            out = np.zeros(LENGTHS[2])
            arrays = b.start.recv(0, None), b.start.recv_any(None), b.start.recv(0, None, out=out)
            long = b.start.recv(0, None)
            return *arrays, long, b.start.recv_object(0, None), b.start.recv_any_object(None)

        requests = post() if posted_first else ()
        assert not any(each.status for each in requests)
        for tag, length in zip((9, 2, 9, 1 << 62), LENGTHS, strict=True):
            await a.send(np.ones(length), 1, tag)
        for tag in 5, 4:
            await a.send_object([tag], 1, tag)
        await each([a, b], lambda group: group.barrier(key="behind the messages"))
        empty, (src, short), *longer, five, four = await asyncio.gather(
            *(requests := requests or post())
        )
        assert [x.sum() for x in (empty, short, *longer)] == list(LENGTHS)
        assert (src, five, four) == (0, [5], (0, [4]))
        assert [each.status for each in requests] == [
            *map(Status, [0] * 4, (9, 2, 9, 1 << 62), [False] * 4, [8 * n for n in LENGTHS]),
            *(Status(0, tag, True, len(objects.dumps([tag]))) for tag in (5, 4)),
        ]


@pytest.mark.parametrize("seed", range(6))
def test_receives_of_every_pattern_match_as_in_one_list(seed):
    """The answer is MPI's rule, followed on plain lists."""
    rng = np.random.default_rng(seed)

    async def body(group):
        unexpected, posted, expected = [], [], {}
        for number in range(300):
            tag, action = int(rng.integers(3)), rng.random()
            if action < 0.45:
                await group.send_object(number, 0, tag)
                if match := next((each for each in posted if each[0] in (tag, None)), None):
                    posted.remove(match)
                    expected[match[1]] = number
                else:
                    unexpected.append((tag, number))
            elif action < 0.9:
                tag, named = tag or None, rng.random() < 0.5
                start = group.start
                request = start.recv_object(0, tag) if named else start.recv_any_object(tag)
                if match := next((each for each in unexpected if tag in (each[0], None)), None):
                    unexpected.remove(match)
                    expected[request] = match[1]
                else:
                    posted.append((tag, request))
            elif posted:
                assert posted.pop(rng.integers(len(posted)))[1].cancel()
        assert all(request.cancel() for _, request in posted)
        assert len(expected) > 50
        for request, number in expected.items():
            assert await request in (number, (0, number))

    Simulation(1).run(body)


@both_transports
async def test_only_a_receive_that_has_not_matched_can_be_cancelled(backend, caplog):
    async with groups(2, backend, early_limit=1 << 16) as (a, b):
        first, second = b.start.recv(0, out=(out := np.zeros(1 << 20))), b.start.recv(0)
        waiter = asyncio.ensure_future(first)
        await asyncio.sleep(0)
        assert [first.cancel(), first.cancel(), first.cancelled()] == [True, False, True]
        for way in waiter, first:
            with pytest.raises(AbortedError, match="was cancelled"):
                await way
        assert b.start.recv_any().cancel()
        others = a.start.send(np.ones(1 << 20), 1), a.start.barrier(), a.start.sendrecv(out, 1, 1)
        assert not any(each.cancel() for each in others)
        await b.probe(0)  # the sendrecv's, behind the message that `second` has matched
        assert not second.cancel()
        assert (await second).all()
        await asyncio.gather(b.barrier(), b.sendrecv(np.ones(1), 0, 0), *others)
        assert (first.status, out.any()) == (None, False)
    assert not caplog.records


@pytest.mark.parametrize("mode", MODES[1::2], ids=str)
def test_wait_any_gives_the_lowest_that_is_done(mode):
    async def body(group, line):
        if group.rank:
            for _ in range(3):
                group.send_object("late", 0, group.recv_object(0))
            return group.all_reduce(np.array(2), lambda a, b: a + b)
        requests = [group.start.recv_object(1, tag) for tag in range(3)]
        with pytest.raises(CollectiveTimeoutError, match="any of 3 requests") as caught:
            ringcomm.wait_any(requests, 0.01)
        assert caught.value.ranks == [1]
        for tag in 2, 1:
            group.send_object(tag, 1)
            assert ringcomm.wait_any(requests[: tag + 1]) == tag
        assert ringcomm.wait_any(iter(requests), 0) == 1
        assert ringcomm.wait_any([requests[0], overdue := group.start.recv(1, 9, timeout=0.01)])
        assert type(overdue.exception()) is CollectiveTimeoutError
        for bad, error in ([], ValueError), ([None], TypeError):
            with pytest.raises(error, match="wait_any"):
                ringcomm.wait_any(bad)
        group.send_object(0, 1)
        total = group.start.all_reduce(np.array(1), lambda a, b: a + b)
        assert ringcomm.wait_any([never := group.start.recv(0), total]) == 1
        assert never.cancel()
        return total.result()

    with Job(mode) as job:
        assert hear(job.ranks(2, body)) == [3, 3]


def test_wait_any_takes_requests_of_several_jobs():
    with ringcomm.sync.connect() as one, ringcomm.sync.connect() as another:
        requests = one.start.recv_object(0), another.start.recv_object(0)
        (sender := threading.Timer(0.05, another.send_object, ["hello", 0])).start()
        assert ringcomm.wait_any(requests, 30) == 1
        sender.join()
        assert requests[0].cancel()


@both_transports
@pytest.mark.both_loops
async def test_asyncio_waits_for_requests_as_for_futures(backend):
    async with groups(2, backend) as (a, b):
        first, second, third = requests = [b.start.recv_object(0, tag) for tag in range(3)]
        assert await asyncio.wait(requests, timeout=0.01) == (set(), set(requests))
        await a.send_object("second", 1, 1)
        ended, _ = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        assert (ended, second.result()) == ({second}, "second")
        await a.send(np.ones(1), 1, 2)
        _, pending = await asyncio.wait(requests, return_when=asyncio.FIRST_EXCEPTION)
        assert (pending, type(third.exception())) == ({first}, MismatchError)
        asyncio.get_running_loop().call_soon(first.cancel)
        await asyncio.wait([*requests, overdue := b.start.recv(0, timeout=0.01)])
        assert type(overdue.exception()) is CollectiveTimeoutError


@every_mode
def test_a_receive_from_any_rank_outlasts_the_link_of_one_that_leaves(mode):
    async def body(group, line):
        await done(group.all_to_all(np.ones((3, 1)), key="links"))
        if group.rank == 1:
            return await done(group.recv_object(0))
        if group.rank == 2:
            return await done(group.send_object(await done(group.recv_object(0)), 0))
        request = group.start.recv_any_object()
        await done(group.send_object("go", 1))
        assert_blames([await failure(group.recv, 1, 5)], PeerLostError, [1], "has left")
        (later := threading.Timer(0.05, group.start.send_object, ["still here", 2])).start()
        got = request.wait()
        later.join()
        return got

    with Job(mode) as job:
        assert job.ranks(3, body)[0].hear() == (2, "still here")


@both_transports
@pytest.mark.parametrize("strict", [False, True])
async def test_a_synchronous_send_ends_once_a_receive_has_matched_it(backend, strict):
    async with groups(2, backend, strict=strict) as (a, b):
        for sender in a, b:
            for length in LENGTHS:
                x, src = np.arange(length), sender.rank
                array = sender.start.send(x, 1, sync=not strict)
                obj = sender.start.send_object(length, 1, 1, sync=not strict)
                await b.probe(src, 1)
                await failure(b.recv_object, src)
                await each([a, b], lambda group: group.barrier(key="behind any answer"))
                assert [array.done(), obj.done()] == [False, False]
                assert await asyncio.gather(b.recv_object(src, 1), obj) == [length, None]
                assert not array.done()
                got, _ = await asyncio.gather(b.recv(src), array)
                assert np.array_equal(got, x)


def test_strict_shows_the_deadlock_of_a_program_that_relies_on_buffering():
    async def body(group):
        other = 1 - group.rank
        assert await group.sendrecv(np.array(group.rank), other, other) == other
        await group.send_object("first", other, timeout=1)
        return await group.recv_object(other)

    assert Simulation(2).run(body) == ["first"] * 2
    errors = Simulation(2, config=config(strict=True)).run(body, return_exceptions=True)
    assert_blames(errors[:1], CollectiveTimeoutError, [1], "send_object(dst=1")


def test_strict_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("RINGCOMM_STRICT", "1")
    with ringcomm.sync.connect() as group, pytest.raises(CollectiveTimeoutError):
        group.send_object(1, 0, timeout=0.01)


@pytest.mark.parametrize("fate", ["killed", "leaves", "closes the subgroup"])
def test_a_synchronous_send_ends_when_its_receiver_does(fate):
    async def body(group):
        pair = await group.split(0)
        if not group.rank:
            return await failure(pair.send_object, 1, 1, sync=True, timeout=20)
        await asyncio.sleep(1)
        if fate != "leaves":
            await pair.close()
            await asyncio.sleep(30)
        return None

    simulation = Simulation(2)
    if fate == "killed":
        simulation.kill(1, after=0.5)
    assert_blames(simulation.run(body)[:1], PeerLostError, [1])


@pytest.mark.parametrize("call", ["recv", "sendrecv", "send", "started", "in a pair"])
def test_a_messages_timeout_blames_the_straggler_and_not_who_waits_for_it(call):
    async def body(group):
        pair, x = await group.new_group([0, 1]), np.ones(1)
        if group.rank:
            return await (asyncio.sleep(10) if group.rank == 3 else group.recv(group.rank + 1))
        return await {
            "recv": lambda: group.recv(1, timeout=5),
            "sendrecv": lambda: group.sendrecv(x, 2, 1, timeout=5),
            "send": lambda: group.send(x, 1, sync=True, timeout=5),
            "started": lambda: group.start.recv(1, timeout=5),
            "in a pair": lambda: pair.recv(1, timeout=5),
        }[call]()

    error = Simulation(4).run(body, return_exceptions=True)[0]
    assert_blames([error], CollectiveTimeoutError, [] if call == "in a pair" else [3], "rank 1")


async def test_any_true_value_makes_a_send_synchronous():
    async with groups(2) as (a, b):
        for sync in 2, "yes", np.True_:
            request = a.start.send_object(1, 1, sync=sync, timeout=5)
            await b.probe()
            assert not request.done()
            assert await asyncio.gather(request, b.recv_object(0)) == [None, 1]


@pytest.mark.usefixtures("patient")
async def test_a_wait_that_times_out_blames_only_the_straggler_and_its_call_goes_on():
    def blamed(wait, *args):
        with pytest.raises(CollectiveTimeoutError) as caught:
            wait(*args)
        return caught.value.ranks

    async with groups(3, "tcp") as (a, b, c):
        passing_on = b.start.recv_object(2)
        requests = [a.start.recv_object(1), a.start.barrier()]
        assert blamed(requests[1].wait, 0.01) == []
        waits = [partial(each.wait, 0.2) for each in requests]
        waits.append(partial(ringcomm.wait_any, requests, 0.2))
        with ThreadPoolExecutor(3) as pool:
            assert [*pool.map(blamed, waits)] == [[2]] * 3
        await c.send_object("late", 1)
        await b.send_object(await passing_on, 0)
        assert await asyncio.gather(*requests, b.barrier(), c.barrier()) == ["late", *[None] * 3]
