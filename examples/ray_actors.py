"""Async Ray actors form a group, lose one of their number, and go on without it.

python examples/ray_actors.py
"""

import numpy as np
import ray

import ringcomm


@ray.remote
class Worker:
    async def join(self, invitation, rank):
        self.group = await invitation.connect(rank)

    async def total(self, value):
        while True:
            try:
                x = await self.group.all_reduce(np.array(value))
                await self.group.commit()  # all survivors return, or all try again
                return int(x)
            except ringcomm.PeerLostError:
                self.group = await self.group.regroup()

    async def leave(self):
        await self.group.close()


ray.init()
with ringcomm.invite(3, ray.util.get_node_ip_address()) as invitation:
    workers = {value: Worker.remote() for value in (1, 10, 100)}
    ray.get([w.join.remote(invitation, rank) for rank, w in enumerate(workers.values())])
    print("three actors:", ray.get([w.total.remote(value) for value, w in workers.items()]))

    ray.kill(workers.pop(1))
    print("two actors:", ray.get([w.total.remote(value) for value, w in workers.items()]))
    ray.get([w.leave.remote() for w in workers.values()])
