"""Choosing each call's route: that of host arrays, the library's, or through host memory."""

import inspect
from collections.abc import Awaitable, Callable
from functools import cache, partial, wraps
from typing import Any

from ringcomm.engine import Call, Communicator, Operation, Plan, Prepared, Signature, digest
from ringcomm.gpu import collectives, hardware, messages, scatter, staging, tensors
from ringcomm.gpu.bridge import Bridge, excluded
from ringcomm.gpu.invocation import DATA, Invocation
from ringcomm.operations.messages import ExchangePlan, MessagePlan
from ringcomm.operations.shapes import LabelledPlan
from ringcomm.rendezvous.generation import Generation

_signature = cache(inspect.signature)


def choose(
    generation: Generation, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Operation:
    """What prepares this call. Call it on the user's thread, whose current streams it captures."""
    try:
        found = [x for x in tensors.leaves([*args, *kwargs.values()]) if tensors.on_gpu(x)]
    except ValueError:  # the operation refuses it, and says why
        found = []
    if not found:
        return operation
    current = hardware.current.streams.current_stream
    streams = {device: current(device) for device in {each.device for each in found}}

    @wraps(operation)
    def prepare(comm: Communicator, /, *args: Any, **kwargs: Any) -> Prepared[Any]:
        bound = _signature(operation).bind(comm, *args, **kwargs)
        bound.apply_defaults()
        given = dict(list(bound.arguments.items())[1:])
        if not any(map(tensors.on_gpu, tensors.leaves([given.get(name) for name in DATA]))):
            return operation(comm, *args, **kwargs)
        return _prepare(generation, Invocation(operation, comm, given, found[0], streams))

    return prepare


def _prepare(generation: Generation, invocation: Invocation) -> Prepared[Any]:
    comm, name = invocation.comm, invocation.name
    plan, _, _, key, timeout = invocation.prepare(invocation.replaced(tensors.describe))
    route: Callable[..., Awaitable[Any]]
    if isinstance(plan, MessagePlan):
        route = partial(messages.send if name.startswith("send") else messages.receive, plan)
    elif isinstance(plan, ExchangePlan):
        messages.check_exchange(plan, invocation)
        route = partial(messages.exchange, plan)
    elif comm.plans[excluded, generation] or not collectives.suits(invocation):
        route = staging.collective
    elif name == "scatter" and isinstance(plan, LabelledPlan):
        route = partial(scatter.run, plan)
    else:
        route, plan = collectives.run, comm.plans[_plan_on_gpus, plan.signature]

    async def work(call: Call) -> Any:
        bridge = comm.execute(Bridge.of, generation, comm)
        bridge.messages.used |= plan.partner is not None
        invocation.start(call)
        result: Any = await route(invocation, bridge)
        return list(result) if name == "all_to_all" and type(result) is not list else result

    return plan, work, None, key, timeout


def _plan_on_gpus(comm: Communicator, host: Signature) -> Plan:
    """Its phases are not those of the same call on host arrays, so the two must not match."""
    return Plan(comm, Signature(f"{host.text} on GPUs", digest(f"{host.fingerprint} on GPUs")))
