"""Choosing each call's route: that of host arrays, the library's, or through host memory."""

import inspect
import operator
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

from ringcomm.engine import (
    Call,
    Communicator,
    ComposedPlan,
    Operation,
    Plan,
    Request,
    Send,
    Signature,
    Skipped,
)
from ringcomm.gpu import collectives, hardware, messages, scatter, staging, tensors
from ringcomm.gpu.bridge import Bridge, excluded
from ringcomm.gpu.invocation import DATA, Invocation
from ringcomm.rendezvous.generation import Generation

_signature = cache(inspect.signature)


def choose(generation: Generation, operation: Operation, args: tuple[Any, ...]) -> Operation:
    """What prepares this call. Call it on the user's thread, whose current streams it captures."""
    try:
        found = [x for x in tensors.leaves(args) if tensors.on_gpu(x)]
    except ValueError:  # the operation refuses it, and says why
        found = []
    if not (found and inspect.isfunction(operation)):  # windows take no GPU tensors
        return operation
    current = hardware.current.streams.current_stream
    streams = {device: current(device) for device in {each.device for each in found}}

    def prepare(comm: Communicator, /, *args: Any) -> Any:
        bound = _signature(operation).bind(comm, *args)
        bound.apply_defaults()
        given = dict(list(bound.arguments.items())[1:])
        if not any(map(tensors.on_gpu, tensors.leaves([given.get(name) for name in DATA]))):
            return operation(comm, *args)
        return _prepare(generation, Invocation(operation, comm, given, found[0], streams))

    return prepare


def _prepare(generation: Generation, invocation: Invocation) -> Any:
    """The same call on host arrays is prepared first. That checks it, and describes it."""
    comm, name = invocation.comm, invocation.name
    on_host = invocation.prepare(invocation.described())
    invocation.claim_outputs()
    route: Callable[..., Awaitable[Any]]

    async def work(call: Call) -> Any:
        bridge, invocation.call = Bridge.of(generation, comm), call
        bridge.messages.used |= call.partner is not None
        result = invocation.returned(await route(invocation, bridge))
        return list(result) if name == "all_to_all" and type(result) is not list else result

    if name == "sendrecv":
        messages.check_exchange(invocation)
    invocation.start()
    if isinstance(on_host, Request):
        if isinstance(on_host, Skipped):
            return on_host
        half: Any = messages.send if isinstance(on_host, Send) else messages.receive
        route = partial(half, on_host)
        return Call(comm, on_host.signature, on_host.counters, work, on_host.partner)
    plan = on_host[0].composed
    if comm.plans[excluded, generation] or not collectives.suits(invocation):
        route = staging.collective
    elif name == "scatter":
        route = scatter.run
    else:
        route, plan = collectives.run, comm.plans[_plan_on_gpus, plan.signature]
    return plan, work, None, operator.call if name.endswith("_object") else None


def _plan_on_gpus(comm: Communicator, host: Signature) -> Plan:
    """Its phases are not those of the same call on host arrays, so the two must not match."""
    return ComposedPlan(comm, host.adding("on GPUs"))
