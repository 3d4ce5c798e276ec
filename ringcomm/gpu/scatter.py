"""`scatter`, in which a rank off the root may give no tensor, and so cannot know the route.

It starts as on host arrays. A root whose pieces are on its GPU sends blank labels, which asks all
ranks whether they have a GPU `out`. If so it goes on as any collective of the library's.
"""

from typing import Any

from ringcomm.gpu import collectives, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.invocation import Invocation
from ringcomm.operations.shapes import Labelled


async def run(invocation: Invocation, bridge: Bridge) -> Any:
    comm, out, root = invocation.comm, invocation["out"], int(invocation["root"])
    if invocation.on_one_gpu() if comm.rank == root else tensors.on_gpu(out):
        wanted = {} if comm.rank == root else {comm.rank: tensors.layout_of(out).allocate()}
        how = comm.plans[Labelled, "scatter", "scatter", root, None, invocation["keyed"]]
        on_gpus: list[bool] = []
        await how.plan.run(invocation.call, ({}, wanted, on_gpus))
        if not on_gpus:
            await bridge.worker.run(invocation, staging.deliver(out, wanted[comm.rank]))
            return out
        if on_gpus[0]:
            return await collectives.run(invocation, bridge)
    return await staging.collective(invocation, bridge)
