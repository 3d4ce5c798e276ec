"""What a rank keeps is bounded, and no wait outlasts its partner."""

import asyncio
import gc
import math
import tracemalloc

import numpy as np
import pytest

from ringcomm import AbortedError, CollectiveTimeoutError, MismatchError, PeerLostError
from ringcomm.engine import keys
from ringcomm.testing import Simulation
from tests.processes import Job, done, failure, hear, opposite_modes
from tests.ranks import config, on_ranks

LIMIT = 1 << 20


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_a_send_waits_only_while_the_limit_is_unreceived(backend):
    async def body(group):
        for size in LIMIT // 10, LIMIT * 95 // 100:
            if not group.rank:
                await group.send(np.ones(size, np.uint8), 1, timeout=10)
            await group.commit()
            if group.rank:
                assert (await group.recv(0)).sum() == size

    await on_ranks(2, body, backend=backend, early_limit=LIMIT)


@opposite_modes
@pytest.mark.parametrize("size", [0, 1000, 33_000])
def test_the_limit_bounds_the_receivers_memory(mode, size):
    async def body(group, line):
        await done(group.barrier(key="links"))
        if group.rank:
            tracemalloc.start()
            await done(group.store.set("ready", 1))
            count = await done(group.store.get("sent"))
            await done(group.probe(0, count + 1000))
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        await done(group.store.get("ready"))
        for count in range(LIMIT):
            try:
                await done(group.send(np.ones(size, np.uint8), 1, count + 1000, timeout=0.3))
            except CollectiveTimeoutError:
                return await done(group.store.set("sent", count))
        return None

    with Job(mode, early_limit=LIMIT) as job:
        assert LIMIT / 2 < hear(job.ranks(2, body))[1] < LIMIT * 1.25


@pytest.mark.parametrize("leaves", ["closes", "regroups"])
def test_every_kind_of_wait_ends_soon_after_its_partner_has_gone(leaves):
    async def main(group):
        sub, clock = await group.new_group([0, 1]), asyncio.get_running_loop().time
        large = np.ones(1 << 23, np.uint8)
        if group.rank:
            waits = [failure(sub.recv_any), failure(sub.probe, 0, 7), failure(sub.send, large, 0)]
            waits += [failure(sub.recv, 0, tag) for tag in range(100, 500)]
            *errors, last = await asyncio.gather(*waits, sub.recv(0, 1))
            kind = PeerLostError if leaves == "closes" else AbortedError
            assert {(type(error), *error.ranks) for error in errors} == {(kind, 0)}
            assert last == 5
            assert clock() - (await group.store.get("gone")) < 1.3
        else:
            await asyncio.sleep(3)
            await sub.send(np.array(5), 1, 1)
            await group.store.set("gone", clock())
            if leaves == "closes":
                await sub.close()
        await (group.barrier() if leaves == "closes" else (await group.regroup()).close())

    Simulation(2, config=config(early_limit=LIMIT)).run(main)


async def test_so_does_a_receive_of_a_message_that_its_sender_gave_up():
    async def body(group):
        sub = await group.new_group([0, 1])
        if not group.rank:
            await failure(sub.send, np.ones(LIMIT), 1, timeout=0.05)
            await sub.close()
        await group.barrier()
        error = group.rank and await failure(sub.recv, 0, timeout=20)
        await group.barrier()
        return type(error)

    assert (await on_ranks(2, body, early_limit=LIMIT))[1] is PeerLostError


async def test_cancelled_receives_put_their_messages_back_in_order():
    async def body(group):
        tasks = [asyncio.create_task(group.recv(0)) for _ in range(300)]
        await asyncio.sleep(0.05)
        group._comm.progress.pause_due = math.inf  # so that no receive runs between the sends
        for n in range(200):
            await group.send(np.array(n), 0)
        for task in tasks[::2] + tasks[::-2]:
            task.cancel()
        await asyncio.wait(tasks)
        return [int(await group.recv(0)) for _ in range(200)]

    assert await on_ranks(1, body) == [list(range(200))]


@pytest.fixture
def few_keys(monkeypatch):
    monkeypatch.setattr(keys, "REMEMBERED", 8)


@pytest.mark.usefixtures("few_keys")
async def test_old_keys_are_forgotten_and_can_be_used_again():
    async def body(group):
        made = []
        for n in range(90):
            assert await group.all_reduce(np.array(n), key=str(n % 30)) == 2 * n
            if not n % 30:
                made.append(await group.new_group([0, 1], key="subgroup"))
        return len(group._comm.keys._uses), len({each._comm.id for each in made})

    assert await on_ranks(2, body) == [(8, 3)] * 2


@pytest.mark.usefixtures("few_keys")
async def test_a_key_that_only_some_ranks_have_forgotten_matches_nothing():
    async def body(group):
        await asyncio.gather(*(group.barrier(key=key) for key in ("ba" if group.rank else "ab")))
        for n in range(7):
            await group.barrier(key=str(n))
        return type(await failure(group.all_reduce, np.array(1), key="a", timeout=0.1))

    assert set(await on_ranks(2, body)) <= {CollectiveTimeoutError, MismatchError}
