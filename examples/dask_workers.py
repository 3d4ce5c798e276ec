"""Dask workers all-reduce on their own event loops, without a trip through the scheduler.

python examples/dask_workers.py
"""

import numpy as np
from distributed import Client, LocalCluster

import ringcomm


async def total(invitation):
    async with invitation.connect() as group:
        return int(await group.all_reduce(np.array(10**group.rank)))


if __name__ == "__main__":
    cluster = LocalCluster(n_workers=3, threads_per_worker=1, dashboard_address=None)
    # Across machines, also give `invite` an address of this one that the workers can dial.
    with cluster, Client(cluster) as client, ringcomm.invite(3) as invitation:
        print("totals:", list(client.run(total, invitation).values()))
