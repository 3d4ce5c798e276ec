"""Messages between the living go on after `accept_losses`, and each arrives once and in order."""

import asyncio
import time

import numpy as np
import pytest

from ringcomm import AbortedError, BackendConfig, NotInitializedError, PeerLostError
from ringcomm.testing import Simulation
from tests.processes import Job, assert_blames, die, done, every_mode, failure, hear

SIZES = 0, 3, 5_000, 200_000, 40, 70_000, 1, 9_000


def message(src, number):
    return np.arange(SIZES[number % len(SIZES)]) + 1000 * number + src


async def repeated(group, call, *args, pause=0, **kwargs):
    """Make `call` again whenever a loss interrupts it."""
    known = None
    while True:
        try:
            return await done(call(*args, **kwargs))
        except PeerLostError:
            await asyncio.sleep(pause)
            assert known != (known := group.accept_losses())


async def wait_for_loss(group, rank):
    assert_blames([await failure(group.recv, rank, 99)], PeerLostError, [rank], "was lost")


@pytest.mark.parametrize("seed", range(24))
def test_no_message_is_missing_doubled_or_reordered(seed):
    """Two deaths land anywhere among small, streamed and blocked messages."""
    config = BackendConfig(early_limit=[2_000, 100_000, 1 << 26][seed % 3], segment_size=1 << 16)
    simulation = Simulation(5, seed=seed, config=config)
    simulation.kill(3, after=(0, 0.003))
    simulation.kill(4, after=(0, 0.006))
    pauses = [simulation.random.choice([0, 0.0005, 0.01]) for _ in range(3)]

    async def program(group):
        me, got = group.rank, []
        if me > 2:
            await asyncio.sleep(1)
        dst, src = (me + 1) % 3, (me - 1) % 3

        def call(method, *args, **kwargs):
            return repeated(group, method, *args, pause=pauses[me], **kwargs)

        async def send():
            for number in range(16):
                await call(group.send, message(me, number), dst)

        async def receive():
            for number in range(16):
                await asyncio.sleep(0.0002 * (seed % 2))
                if number % 3 == 0:
                    got.append(await call(group.recv, src, out=-message(src, number)))
                else:
                    assert (await call(group.probe, tag=0)).src == src
                    got.append((await call(group.recv_any))[1])

        async def exchange():
            return [await call(group.sendrecv, message(me, n), dst, src, 1) for n in range(16)]

        *_, swapped = await asyncio.gather(send(), receive(), exchange())
        for arrays in got, swapped:
            assert all(np.array_equal(x, message(src, n)) for n, x in enumerate(arrays))
        await asyncio.sleep(0.1)
        assert group.accept_losses() == [3, 4]
        assert await group.probe(wait=False) is None
        assert not group._comm.requests

    simulation.run(program)


@every_mode
def test_what_the_living_had_sent_arrives_and_the_rest_raises(mode):
    async def body(group, line):
        me = group.rank
        pair = await done(group.new_group([2, 0, 1]))
        assert group.accept_losses() == []
        if me == 2:
            await done(group.send_object("from the dead", 0))
            line.hear()
            die()
        elif me == 1:
            await done(pair.send_object("before", 1))
            await done(group.send(message(1, 1), 0))
            line.say()
            await done(group.send(message(1, 3), 0))  # waits for credit until the loss
            await wait_for_loss(group, 2)
            assert (group.accept_losses(), pair.accept_losses()) == ([2], [0])
            await done(group.send(message(1, 5), 0))
            await done(pair.send_object("after", 1))
            return None
        await wait_for_loss(group, 2)
        errors = [await failure(group.recv, 1), await failure(group.send, np.ones(1), 1)]
        assert group.accept_losses() == [2]
        for number in 1, 3, 5:
            assert np.array_equal((await done(group.recv_any()))[1], message(1, number))
        assert await done(group.recv_object(2)) == "from the dead"
        errors += [await failure(call, 2) for call in (group.recv_object, group.probe)]
        errors += [await failure(group.send, np.ones(1), 2), await failure(group.barrier)]
        assert_blames(errors, PeerLostError, [2], "was lost")
        assert_blames([await failure(pair.recv_object, 2)], PeerLostError, [0], "rank 2 of the job")
        assert pair.accept_losses() == [0]
        return [await done(pair.recv_any_object()) for _ in range(2)]

    with Job(mode, early_limit=100_000) as job:
        master, worker, victim = job.ranks(3, body)
        worker.hear()
        time.sleep(0.1)
        victim.say()
        victim.assert_killed()
        master_got, _ = hear([master, worker])
        assert master_got == [(2, "before"), (2, "after")]


def test_a_new_loss_raises_again_and_a_regroup_brings_collectives_back():
    async def program(group):
        if group.rank == 3:
            await asyncio.sleep(1)
            raise ValueError("a bug")
        await wait_for_loss(group, 2)
        assert group.accept_losses() == [2]
        assert_blames([await failure(group.recv_any)], AbortedError, [3], "a bug")
        assert_blames([await failure(group.send_object, 1, group.rank)], AbortedError, [3])
        assert group.accept_losses() == [2, 3]
        assert_blames([await failure(group.recv, 3)], PeerLostError, [3], "a bug")
        assert_blames([await failure(group.barrier)], PeerLostError, [2])
        new = await group.regroup()
        with pytest.raises(NotInitializedError, match="regrouped"):
            group.accept_losses()
        return int(await new.all_reduce(np.array(1)))

    simulation = Simulation(4)
    simulation.kill(2, after=0.01)
    assert simulation.run(program, return_exceptions=True)[:2] == [2, 2]


@pytest.mark.parametrize("accepts", [False, True])
def test_a_send_that_waits_ends_at_a_loss_though_nobody_receives(accepts):
    async def program(group):
        if group.rank == 0:
            await group.send(np.zeros(100_000), 1)
            return asyncio.get_running_loop().time()
        await wait_for_loss(group, 2)
        assert not accepts or group.accept_losses()
        return await asyncio.sleep(10)

    simulation = Simulation(3, config=BackendConfig(early_limit=1000))
    simulation.kill(2, after=0.1)
    assert 0.1 < simulation.run(program)[0] < 0.2


def test_a_rank_that_dropped_messages_before_it_heard_of_the_loss_ends_them_for_all():
    async def program(group):
        if group.rank == 0:
            await asyncio.sleep(0.005)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(group.barrier(), 0.01)
            return await asyncio.sleep(2)
        await wait_for_loss(group, 2)
        assert group.accept_losses() == [2]
        error = await failure(group.recv, 0)
        with pytest.raises(AbortedError, match="rank 0 cancelled barrier"):
            group.accept_losses()
        return error

    simulation = Simulation(3)
    simulation.partition([0], 0.1, after=0.001)
    simulation.kill(2, after=0.01)
    assert_blames([simulation.run(program)[1]], AbortedError, [0], "cancelled barrier")


def test_a_rank_that_is_itself_lost_cannot_accept_that():
    async def program(group):
        await failure(group.recv, 1 - group.rank)
        return await failure(group.accept_losses) if group.rank else await asyncio.sleep(5)

    simulation = Simulation(2, config=BackendConfig(heartbeat_timeout=1))
    simulation.partition([1], 1.5, after=0.01)
    assert_blames([simulation.run(program)[1]], PeerLostError, [1])


def test_a_large_strided_array_can_be_sent_after_a_loss():
    simulation, array = Simulation(3), np.arange(300_000)[::2]
    simulation.kill(2, after=0.001)

    async def program(group):
        if group.rank == 2:
            await asyncio.sleep(1)
        await wait_for_loss(group, 2)
        group.accept_losses()
        if group.rank:
            received.append(await group.recv(0, timeout=5))
        else:
            await group.send(array, 1, timeout=5)

    received = []
    simulation.run(program)
    assert np.array_equal(received, [array])


CHANGES = {
    "nothing": {},
    "bytes": {"x": np.array([2, 2])},
    "dtype": {"x": np.array([1, 1], np.uint64)},
    "shape": {"x": np.array([[1, 1]])},
    "src": {"src": 0},
    "a send in between": {},
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_the_very_same_sendrecv_counts_as_the_repeat_of_one_that_raised(change):
    first = {"x": np.array([1, 1]), "dst": 1, "src": 2}

    async def program(group):
        if group.rank == 1:
            await asyncio.sleep(5)
            group.accept_losses()
            return [await group.recv(0) for _ in range(len(sent))], await group.probe(0, wait=False)
        if group.rank:
            await asyncio.sleep(3)
            group.accept_losses()
            return await group.send(np.array(7), 0)
        assert_blames([await failure(group.sendrecv, **first)], PeerLostError, [3])
        group.accept_losses()
        await group.send(np.array(7), 0)
        if change == "a send in between":
            await group.send(first["x"], 1)
        return await group.sendrecv(**first | CHANGES[change]), await asyncio.sleep(5)

    copies = {"nothing": 0, "a send in between": 2}.get(change, 1)
    sent = [first["x"], *copies * [(first | CHANGES[change])["x"]]]
    simulation = Simulation(4)
    simulation.kill(3, after=1)
    (got, _), (arrived, more), *_ = simulation.run(program)
    assert (got, more, repr(arrived)) == (7, None, repr(sent))


@every_mode
def test_what_a_rank_sent_before_it_died_is_received_before_its_loss(mode):
    async def body(group, line):
        await done(group.barrier())
        if group.rank:
            line.hear()
            for number in range(3):
                await done(group.send(message(1, number), 0))
            await done(group.send_object("last", 0, 1))
            die()
        line.say()
        await wait_for_loss(group, 1)
        assert (await done(group.probe(1, wait=False))).tag == 0
        got = [await done(group.recv(1)), await done(group.sendrecv(None, None, 1))]
        assert group.accept_losses() == [1]
        assert await done(group.probe(wait=False)) is None
        assert (skips := group.start.recv_any()).cancel() or skips.exception()
        got.append(await done(group.recv(1, None, out=message(0, 2))))
        assert all(np.array_equal(x, message(1, number)) for number, x in enumerate(got))
        assert await done(group.recv_object(1, 1)) == "last"
        return await failure(group.recv, 1)

    with Job(mode) as job:
        survivor, victim = job.ranks(2, body)
        survivor.hear()
        victim.say()
        assert_blames([survivor.hear()], PeerLostError, [1])


@pytest.mark.parametrize("matched", [False, True])
def test_no_later_message_stands_in_for_one_that_its_senders_death_cut_off(matched):
    async def program(group):
        if group.rank:
            sends = [group.start.send(np.ones(n), 0, tag) for n, tag in messages]
            return await asyncio.gather(*sends, asyncio.sleep(5))
        whole = await group.recv(1)
        if matched:
            await failure(group.recv, 1)
        await wait_for_loss(group, 1)
        return len(whole), type(await failure(group.recv, 1)), len(await group.recv(1, 1))

    messages = (1, 0), (1 << 20, 0), (2, 0), (3, 1)
    simulation = Simulation(2, bandwidth=1e6, config=BackendConfig(early_limit=1 << 16))
    simulation.kill(1, after=1)
    assert simulation.run(program)[0] == (1, PeerLostError, 3)
