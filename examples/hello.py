"""Run a few collectives, and check each against numpy.

ringcomm run -n 4 examples/hello.py
"""

import asyncio

import numpy as np

import ringcomm


def data_of(rank: int, size: int) -> np.ndarray:
    return np.arange(size, dtype=np.float64) + 10 * rank


async def main() -> None:
    async with ringcomm.connect() as group:
        rank, ranks = group.rank, group.world_size

        def show(name: str, got: np.ndarray, expected: np.ndarray) -> None:
            np.testing.assert_array_equal(got, expected)
            if rank == 0:
                print(f"{name:<22}", np.array2string(np.ravel(got).astype(int), threshold=8))

        for label, size in (("all_reduce", 4), ("all_reduce of 8 MiB", 1 << 20)):
            total = sum(data_of(other, size) for other in range(ranks))
            show(label, await group.all_reduce(data_of(rank, size)), total)

        everyone = np.stack([data_of(other, ranks) for other in range(ranks)])
        mine = everyone[rank]
        show("all_gather", await group.all_gather(mine[:2]), everyone[:, :2])
        show("broadcast", await group.broadcast(mine.copy(), root=ranks - 1), everyone[-1])
        show("reduce_scatter", await group.reduce_scatter(mine), everyone.sum(axis=0)[[rank]])
        show("all_to_all", np.array(await group.all_to_all(mine)), everyone[:, rank])

        await group.barrier()
        right = (rank + 1) % ranks
        print(f"all correct; rank {right} is reached by {group.transport_to(right)}")


asyncio.run(main())
