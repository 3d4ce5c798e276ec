"""Messages and collectives of several groups at once, on the links that they share."""

import asyncio
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.processes import MODES, Job, hear, release

LENGTHS = [0, 1, 1, 7, 100, 500, 500, 1020, 1030, 5000, 17_000, 70_000, 300_000]


def test_a_receive_that_spins_ends_the_receive_of_another_group_that_it_fills(monkeypatch):
    async def body(group, line):
        other = await group.split(0)
        if group.rank:
            line.hear()
            await other.send_object("first", 0)
            await group.send_object("second", 0)
            return line.say()
        asleep = asyncio.create_task(other.recv_object(1))
        await asyncio.sleep(0.01)
        line.say()
        line.hear()
        group._comm.progress.poll_due = math.inf
        return await group.recv_object(1), await asyncio.wait_for(asleep, 10)

    monkeypatch.setattr("ringcomm.engine.progress._STAND_BY", 600)  # so frames stay on their link
    with Job(MODES[2]) as job:
        receiver, sender = job.ranks(2, body)
        for first, then in (receiver, sender), (sender, receiver):
            first.hear()
            release([then])
        assert receiver.hear() == ("second", "first")


def exchange(group, seed):
    """Bursts that fill the rings, which some ranks have posted receives for and some have not."""
    rank, size, own = group.rank, group.world_size, random.Random(f"{seed}/{group.rank}")
    shared, received = random.Random(seed), 0
    for _ in range(60):
        lengths = LENGTHS[: shared.choice([4, 7, 9, 13])]
        count = shared.choice([3, 40, 300] if len(lengths) < 10 else [3, 20])
        messages = [(*shared.sample(range(size), 2), shared.choice(lengths)) for _ in range(count)]
        total = group.start.all_reduce(np.full(shared.choice(LENGTHS), rank + 1))
        time.sleep(own.choice([0, 0, 0.003]))
        posts, sends, receives = own.random() < 0.5, [], []
        for n, (src, dst, length) in enumerate(messages):
            if src == rank:
                sends.append(group.start.send(np.full(length, n), dst, n % 3))
            elif dst == rank:
                receives.append((posts and group.start.recv(src, n % 3), src, n, length))
        for request, src, n, length in receives:
            got = request.wait() if request else group.recv(src, n % 3)
            assert np.array_equal(got, np.full(length, n))
        for request in sends:
            request.wait()
        assert (total.wait() == size * (size + 1) // 2).all()
        received += len(receives)
    return received


@pytest.mark.parametrize("mode", MODES[1::2], ids=str)
@pytest.mark.parametrize("size", [2, 3])
def test_random_bursts_from_two_threads_all_arrive(mode, size):
    async def body(group, line):
        with ThreadPoolExecutor(2) as pool:
            received = sum(pool.map(exchange, [group.split(0), group.split(0)], [1, 2]))
        group.barrier()
        return received

    with Job(mode) as job:
        assert min(hear(job.ranks(size, body))) > 1000
