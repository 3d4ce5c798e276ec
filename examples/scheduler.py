"""Collectives inside a scheduler of your own.

Each rank takes its jobs from a queue in an order of its own. The jobs still meet their twins
on the other ranks, because their collectives match by `key` and not by order.

ringcomm run -n 3 examples/scheduler.py
"""

import asyncio
import random

import numpy as np

import ringcomm

JOBS = {"pi": lambda x, y: 4 * (x**2 + y**2 < 1), "mean": lambda x, y: x, "area": np.multiply}
SAMPLES = 200_000


async def estimate(group: ringcomm.ProcessGroup, name: str) -> None:
    """One Monte Carlo estimate, averaged over the ranks."""
    x, y = np.random.default_rng(group.rank).random((2, SAMPLES))
    local = await asyncio.to_thread(lambda: np.array(JOBS[name](x, y).mean()))
    await group.all_reduce(local, "avg", key=name)
    if group.rank == 0:
        print(f"{name} = {local:.2f}")


async def main() -> None:
    async with ringcomm.connect() as group, asyncio.TaskGroup() as running:
        queue: asyncio.PriorityQueue[tuple[float, str]] = asyncio.PriorityQueue()
        for name in JOBS:
            queue.put_nowait((random.random(), name))
        # A job that waits for other ranks must not hold up the next, so each gets a task.
        while not queue.empty():
            _, name = await queue.get()
            running.create_task(estimate(group, name))


asyncio.run(main())
