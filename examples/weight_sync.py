"""A trainer broadcasts its weights to inference workers that come and go while they keep serving.

    python examples/weight_sync.py

The state dict holds numpy arrays here; torch tensors go the same way.
"""

import asyncio
import multiprocessing

import numpy as np

import ringcomm


async def publish(group, state):
    """Send `state` to every worker, first letting in those that wait. Returns the group to use."""
    stale = group.waiting > 0
    while True:
        if stale:
            group = await group.regroup()
        try:
            await group.broadcast_object(state)
            await group.barrier()  # every worker has it
            return group
        except ringcomm.CommunicationError:  # a worker has left, or died
            stale = True


class Worker:
    def __init__(self, name):
        self.name, self.state, self.served = name, None, 0

    async def serve(self):
        """Stands for a request handler. It never waits for weights, nor sees half an update."""
        while True:
            if state := self.state:
                assert (state["weight"] @ state["bias"] == 256 * state["version"] ** 2).all()
                self.served += 1
            await asyncio.sleep(0.001)

    async def follow(self, invitation, updates):
        group = await invitation.connect(late=True)
        while updates:
            try:
                state = await group.broadcast_object(None)
                await group.barrier()
            except ringcomm.CommunicationError:
                group = await group.regroup()
                if group.previous_ranks[0] != 0:
                    raise  # it is the trainer that has gone
            else:
                self.state, updates = state, updates - 1
        await group.close()

    async def run(self, invitation, updates):
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(self.serve())
            await self.follow(invitation, updates)
            serving.cancel()
        print(f"{self.name} left at version {self.state['version']}, having served {self.served}")


def work(name, invitation, updates):
    asyncio.run(Worker(name).run(invitation, updates))


async def train(invitation):
    def hire(name, updates):
        context = multiprocessing.get_context("spawn")
        workers.append(context.Process(target=work, args=(name, invitation, updates), daemon=True))
        workers[-1].start()

    workers, version = [], 0
    group = await invitation.connect()
    hire("first", updates=20)
    hire("second", updates=10)
    while any(worker.is_alive() for worker in workers):
        await asyncio.sleep(0.05)  # stands for a training step
        version += 1
        weight, bias = np.full((256, 256), float(version)), np.full(256, float(version))
        group = await publish(group, {"version": version, "weight": weight, "bias": bias})
        if group.world_size > 1 and len(workers) == 2:
            hire("third", updates=15)
    await group.close()


if __name__ == "__main__":
    with ringcomm.invite(world_size=1) as invitation:
        asyncio.run(train(invitation))
