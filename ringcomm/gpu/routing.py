"""Sending each call down its route: the CPU's own, the library's, or through host memory."""

import inspect
from collections.abc import Coroutine
from functools import cache
from typing import Any

from ringcomm.engine.call import Call, Spec, digest
from ringcomm.gpu import collectives, messages, scatter, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.request import DATA, Operation, Request

_signature = cache(inspect.signature)


def start(
    operation: Operation, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Coroutine[Any, Any, Any]:
    """As `operation(call, *args, **kwargs)`, whose arguments may hold GPU tensors."""
    try:
        found = [x for x in tensors.leaves([*args, *kwargs.values()]) if tensors.on_gpu(x)]
    except ValueError:  # the operation refuses it, and says why
        found = []
    if not found:
        return operation(call, *args, **kwargs)
    bound = _signature(operation).bind(call, *args, **kwargs)
    bound.apply_defaults()
    _, *arguments = bound.arguments.items()
    given = dict(arguments)
    if not any(map(tensors.on_gpu, tensors.leaves([given.get(name) for name in DATA]))):
        return operation(call, *args, **kwargs)
    return _run(Request(operation, call, given, found))


async def _run(request: Request) -> Any:
    spec, bridge = request.rehearse(), Bridge.of(request.context)
    request.mark_streams()
    if request.name.startswith("send"):
        return await messages.send(request, spec, bridge)
    if request.name.startswith("recv"):
        return await messages.receive(request, bridge)
    if request.name == "scatter":
        return await scatter.run(request, spec, bridge)
    suits = not bridge.closed and collectives.suits(request)
    if suits:  # its phases are not those of the same call on host arrays
        spec = Spec(f"{spec.text} on GPUs", digest(f"{spec.fingerprint} on GPUs"))
    with request.call.collective(spec, request["key"], request["timeout"]):
        ticket = await bridge.ticket(request) if suits else None
        if ticket is None:
            result = await staging.collective(request, bridge.worker)
        else:
            result = await collectives.run(request, bridge, ticket)
    return list(result) if request.name == "all_to_all" and type(result) is not list else result
