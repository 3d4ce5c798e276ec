"""One rank of three: every way of waiting, full sockets, a window, and the loss of a rank."""

import asyncio
import os
import sys
import time

import numpy as np

import ringcomm
import ringcomm.sync


def data(rank, size):
    return np.random.default_rng(rank).integers(-99, 99, size)


async def on_a_loop():
    async with ringcomm.connect(name="async") as group:
        rank, right, left = group.rank, (group.rank + 1) % 3, (group.rank - 1) % 3
        sizes = 0, 5, 3000, 1_000_000
        sums = await asyncio.gather(*(group.all_reduce(data(rank, size)) for size in sizes))
        for size, total in zip(sizes, sums, strict=True):
            assert (total == sum(data(r, size) for r in range(3))).all()
        if rank == 1:
            time.sleep(0.1)  # the others' sockets fill
        _, got = await asyncio.gather(group.send(data(rank, 2_000_000), right), group.recv(left))
        assert (got == data(left, 2_000_000)).all()
        try:
            await group.recv(left, timeout=0.05)
        except TimeoutError:
            window = await group.window({"w": data(rank, 100)})
        async with window.epoch():
            assert (
                await window.gather("w") == np.concatenate([data(r, 100) for r in range(3)])
            ).all()
        await group.barrier()
        return group.transport_to(right)


def blocking():
    with ringcomm.sync.connect(name="blocking") as group:
        if group.rank == 1:
            time.sleep(0.1)  # the others sleep, with no deadline to speak of
        assert group.all_reduce(np.array(1), timeout=1e18) == 3
        assert (group.broadcast(data(group.rank, 1_000_000), 2) == data(2, 1_000_000)).all()
        group.commit()
        if group.rank == 0:
            os._exit(3)
        try:
            group.barrier()
        except ringcomm.PeerLostError as error:
            lost, group = error.ranks, group.regroup()
        return lost, group.all_gather_object(group.rank)


if __name__ == "__main__":
    results = asyncio.run(on_a_loop()), *blocking()
    sys.stdout.write(" ".join(map(str, results)) + "\n")  # one write, for an unbuffered stream
