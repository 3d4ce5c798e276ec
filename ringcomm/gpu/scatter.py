"""`scatter`, in which a rank off the root may give no tensor, and so cannot know the route.

It starts as on host arrays. A root whose pieces are on its GPU sends blank labels, which asks all
ranks whether they have a GPU `out`. If so it goes on as any collective of the library's.
"""

from typing import Any

from ringcomm.engine.call import Spec
from ringcomm.gpu import collectives, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.request import Request
from ringcomm.operations import moving, ragged


async def run(request: Request, spec: Spec, bridge: Bridge) -> Any:
    context, root, out = request.context, int(request["root"]), request["out"]
    able = request.fit_for_library() if context.rank == root else tensors.on_gpu(out)
    with request.call.collective(spec, request["key"], request["timeout"]) as call:
        if able and not bridge.closed and collectives.suits(request):
            route = ragged.route(context, "scatter", "scatter", root, None)
            wanted = {} if context.rank == root else {context.rank: tensors.blank(out)}
            if arrived := await ragged.exchange(call, route, {}, wanted, None, None, on_gpu=True):
                await bridge.worker.run(request, staging.deliver(out, *arrived))
                return out
            ticket = await bridge.ticket(request) if await moving.poll(call, True) else None
            if ticket is not None:
                return await collectives.run(request, bridge, ticket)
        return await staging.collective(request, bridge.worker)
