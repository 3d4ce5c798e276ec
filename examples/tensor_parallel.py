"""Tensor and data parallelism together: a two-layer network on a grid of ranks.

    ringcomm run -n 4 examples/tensor_parallel.py

The ranks of a `tp` group split the hidden units, and those of a `dp` group split the samples.
"""

import asyncio

import numpy as np

import ringcomm
from ringcomm.parallel import ParallelLayout, ProcessGroupCollection


def share(array, group, axis=0):
    return np.array_split(array, group.world_size, axis)[group.rank].copy()


async def main():
    rng = np.random.default_rng(0)
    x, w1, w2 = rng.normal(size=(64, 8)), rng.normal(size=(8, 32)) / 3, np.zeros((32, 1))
    y, samples = np.sin(x[:, :1]), len(x)

    async with ringcomm.connect() as world:
        layout = ParallelLayout(world.world_size, tp=1 if world.world_size % 2 else 2)
        groups = await ProcessGroupCollection.create(world, layout)
        x, y = share(x, groups.dp), share(y, groups.dp)
        w1, w2 = share(w1, groups.tp, axis=1), share(w2, groups.tp)

        for step in range(101):
            hidden = np.tanh(x @ w1)
            error = await groups.tp.all_reduce(hidden @ w2) - y
            sums = (
                x.T @ (error @ w2.T * (1 - hidden**2)),
                hidden.T @ error,
                np.array((error**2).sum()),
            )
            g1, g2, loss = await asyncio.gather(*(groups.dp.all_reduce(each) for each in sums))
            w1 -= 0.1 * g1 / samples
            w2 -= 0.1 * g2 / samples
            if world.rank == 0 and step % 25 == 0:
                print(f"step {step}: loss {loss / samples:.8f}")


asyncio.run(main())
