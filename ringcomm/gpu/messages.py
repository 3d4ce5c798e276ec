"""Point-to-point calls. NCCL has no tags, no any-source and no cancelling, so the engine's
envelopes do the matching, and the library only carries the bytes of a message that has its receive.

A message takes its place in the order at once, before the GPU has handed over its data.
"""

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ringcomm.engine import ANY, EngineRequest, Envelope, PostedReceive
from ringcomm.gpu import hardware, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.ends import ReceiveRequest, SendRequest
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.worker import GpuSteps, Worker, WorkItem, drain
from ringcomm.operations import gpu_handshake, messages
from ringcomm.operations.messages import ExchangePlan, MessagePlan
from ringcomm.support import arrays, objects
from ringcomm.support.arrays import Array, Layout


async def send(plan: MessagePlan, invocation: Invocation, bridge: Bridge) -> None:
    for request in await _post(plan, invocation, bridge):
        await invocation.call.wait(request)


async def _post(
    plan: MessagePlan, invocation: Invocation, bridge: Bridge
) -> Iterable[EngineRequest]:
    """The part of a send that needs no receiver. Returns what is still to be waited for."""
    comm, call, x = plan.comm, invocation.call, invocation["x"]
    suits = not plan.is_object and x.numel() and plan.peer != comm.rank
    if not (suits and hardware.current.library) or bridge.excluded:
        return await _post_staged(plan, invocation, bridge.worker)
    item, here = WorkItem(call, invocation.events), invocation.location()
    request = comm.execute(SendRequest, bridge.messages, invocation, plan.peer, plan.tag, here)
    call.undo.append(request.abandon)
    await bridge.worker.complete(item, request.copy(x, item))
    return _rest_of(request)


def _rest_of(request: SendRequest) -> Iterator[EngineRequest]:
    yield request.buffered
    yield from request.streams  # which are only known then


async def _post_staged(
    plan: MessagePlan, invocation: Invocation, worker: Worker
) -> list[EngineRequest]:
    comm, call = plan.comm, invocation.call
    described, item = invocation.replaced(tensors.describe), WorkItem(call, invocation.events)
    layout = Layout.of(_payload(described))
    if plan.peer == comm.rank:
        room = arrays.raw(layout.allocate())
        envelope = Envelope(comm.members[comm.rank], plan.tag, layout, plan.is_object, room)
        envelope.body = filled = EngineRequest()
        call.add(filled)
        comm.messages.take_in(envelope)
        await worker.complete(item, _fill(invocation, room, filled))
        return []
    stream, abandoned = comm.execute(comm.unique_id), False

    def start(row: Array) -> None:
        item.result = comm.stream(stream, plan.peer, row, call.counters, send=True)
        if not abandoned:
            comm.messages.track(item.result)
        comm.messages.untrack(item.released)
        comm.finish(item.finished)  # at once, since the group may now be closed

    def steps() -> GpuSteps:
        comm.execute(start, (yield from _fetch(invocation)))
        return item.result

    def abandon() -> None:
        """The message is still delivered, but `close` does not wait for it."""
        nonlocal abandoned
        abandoned = True
        comm.messages.untrack(item.released, item.result)

    call.undo.append(abandon)
    comm.messages.track(item.released)
    comm.messages.send_envelope(plan.peer, plan.tag, layout, plan.is_object, stream)
    return [await worker.complete(item, steps())]


def _payload(arguments: dict[str, Any]) -> Array:
    return arrays.view(arguments["x"]) if "x" in arguments else objects.encode(arguments["obj"])


def _fetch(invocation: Invocation) -> GpuSteps:
    copies = yield from staging.download(invocation)
    yield from drain(invocation.streams)
    return arrays.raw(_payload(copies))


def _fill(invocation: Invocation, room: Array, filled: EngineRequest) -> GpuSteps:
    room[:] = yield from _fetch(invocation)
    invocation.comm.finish(filled)


def check_exchange(plan: ExchangePlan, invocation: Invocation) -> None:
    for half, name in (plan.sending, "x"), (plan.receiving, "out"):
        if half and not tensors.on_gpu(invocation[name]):
            raise TypeError(f"a sendrecv with a GPU tensor needs one as {name} too")


async def exchange(plan: ExchangePlan, invocation: Invocation, bridge: Bridge) -> Any:
    sending, call = plan.sending, invocation.call
    posted = messages.post(plan.receiving, call) if plan.receiving else None
    rest = await _post(sending, invocation, bridge) if sending else ()

    async def finish_sending() -> None:
        call.partner = sending.peer if sending else call.partner
        for request in rest:
            await call.wait(request)

    if plan.receiving:
        return await receive(plan.receiving, invocation, bridge, posted, finish_sending)
    await finish_sending()
    return None


async def receive(
    plan: MessagePlan,
    invocation: Invocation,
    bridge: Bridge,
    posted: PostedReceive | None = None,
    before_delivery: Callable[[], Awaitable[None]] | None = None,
) -> Any:
    comm, call, out = plan.comm, invocation.call, invocation["out"]
    envelope = await messages.match(plan, tensors.layout_of(out), call, posted)
    if envelope.route == gpu_handshake.ON_GPU:
        comm.execute(ReceiveRequest, bridge.messages, invocation, envelope, invocation.location())
    if request := envelope.route:
        await call.wait(request)
    if request and request.row is not None:
        steps = _copy(out, request.row)
    else:
        steps = staging.deliver(out, await messages.read(plan, envelope, None, call))
    if before_delivery:  # while the message can still go back to its place
        await before_delivery()
    call.timeout = math.inf  # the message is here, and only this rank's GPU is waited for
    await bridge.worker.run(invocation, steps)
    return (comm.messages.sender_of(envelope), out) if plan.peer == ANY else out


def _copy(out: Tensor, row: Tensor) -> GpuSteps:
    tensors.fill(out, row)
    yield from drain([out.device])  # with `row` still alive
