"""Train through the death of a rank and the arrival of its replacement.

ringcomm run -n 3 --min-ranks 2 --max-restarts 1 examples/elastic.py
"""

import asyncio
import os
import zlib

import numpy as np

import ringcomm

STEPS, FULL_SIZE = 100, 3
TRUTH = np.array([2.0, -3.0, 0.5])


def gradient(weights, step, rank):
    x = np.random.default_rng([step, rank]).normal(size=(32, len(TRUTH)))
    return 2 * x.T @ (x @ weights - x @ TRUTH) / len(x)


async def train(group, state):
    """Returns when training is over, or when it is time to regroup."""
    # Survivors come first, so rank 0 has the state that a newcomer lacks.
    state.update(await group.broadcast_object(state))
    while state["step"] < STEPS:
        if (group.generation, group.rank, state["step"]) == (0, 0, 30):
            os._exit(1)  # a crash: nothing is closed, and no other rank is told
        mean = await group.all_reduce(gradient(state["weights"], state["step"], group.rank), "avg")
        waiting = await group.all_reduce(np.array(group.waiting), "max")
        await group.commit()  # every survivor gets past this line, or none does
        state.update(step=state["step"] + 1, weights=state["weights"] - 0.1 * mean)
        if waiting:
            return
        if group.world_size < FULL_SIZE:
            await asyncio.sleep(0.5)  # real steps take long enough for a replacement to start


async def main():
    state = {"step": 0, "weights": np.zeros(len(TRUTH))}
    async with ringcomm.connect() as group:
        while True:
            try:
                await train(group, state)
            except ringcomm.PeerLostError as error:
                print(f"at step {state['step']}: {error}")
            if state["step"] == STEPS:
                break
            group = await group.regroup(min_size=2)
            print(f"generation {group.generation}: the ranks were {group.previous_ranks}")
        weights = state["weights"]
        print(f"weights {weights.round(3)}, checksum {zlib.crc32(weights):08x}")


asyncio.run(main())
