"""`scatter`, in which a rank off the root may give no tensor, and so cannot know the route.

It starts as on host arrays. A root whose pieces are on its GPU sends blank labels, which asks all
ranks whether they have a GPU `out`. If so it goes on as any collective of the library's.
"""

from typing import Any

from ringcomm.gpu import collectives, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.invocation import Invocation
from ringcomm.operations import shapes
from ringcomm.operations.data_movement import all_agree


async def run(plan: shapes.LabelledPlan, invocation: Invocation, bridge: Bridge) -> Any:
    comm, call, out = invocation.comm, invocation.call, invocation["out"]
    is_root = comm.rank == plan.root
    if invocation.on_one_gpu() if is_root else tensors.on_gpu(out):
        wanted = {} if is_root else {comm.rank: tensors.layout_of(out).allocate()}
        if arrived := await shapes.exchange(call, plan, {}, wanted, on_gpu=True):
            await bridge.worker.run(invocation, staging.deliver(out, *arrived))
            return out
        if await all_agree(comm, call, True):
            return await collectives.run(invocation, bridge)
    return await staging.collective(invocation, bridge)
