"""Point-to-point calls. NCCL has no tags, no any-source and no cancelling, so the engine's
envelopes do the matching, and the library only carries the bytes of a message that has its receive.

A message takes its place in the order at once, before the GPU has handed over its data.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ringcomm.engine import (
    SYNCHRONOUS,
    Claim,
    Completion,
    Envelope,
    Exchange,
    Receive,
    Send,
    handshake,
    send_envelope,
    stream,
)
from ringcomm.gpu import hardware, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.ends import ReceiveRequest, SendRequest
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.worker import GpuSteps, Worker, WorkItem, drain
from ringcomm.support import arrays, objects
from ringcomm.support.arrays import EMPTY, Array, Layout


async def send(on_host: Send, invocation: Invocation, bridge: Bridge) -> None:
    """`on_host` is the request that the same call would have with host arrays."""
    for rest in await _post(on_host, invocation, bridge):
        await invocation.call.until(rest)


async def _post(
    on_host: Send | Exchange, invocation: Invocation, bridge: Bridge
) -> Iterable[Completion]:
    """The part of a send that needs no receiver. Returns what is still to be waited for."""
    call, x = invocation.call, invocation["x"]
    if isinstance(on_host, Send):
        dst, tag, sync = on_host.partner, on_host.tag, on_host.sync
    else:
        dst, tag, sync = on_host.dst, on_host.pattern[1], invocation.comm.strict
    suits = x is not None and x.numel() and dst != invocation.comm.rank
    if not (suits and hardware.current.library) or bridge.excluded:
        data = on_host.content[0]  # an encoded object, or the array that describes `x`
        layout = Layout(EMPTY.dtype, (len(data),)) if x is None else Layout.of(data)
        return await _post_staged(invocation, bridge.worker, layout, dst, tag, sync)
    item = WorkItem(call.describe(), invocation.events)
    request = SendRequest(bridge.messages, invocation, dst, tag, sync)
    call.undo.append(request.abandon)
    await bridge.worker.complete(call, item, request.copy(x, item))
    return _rest_of(request)


def _rest_of(request: SendRequest) -> Iterator[Completion]:
    yield request.buffered
    yield from request.streams  # which are only known then
    yield from request.matched


async def _post_staged(
    invocation: Invocation, worker: Worker, layout: Layout, dst: int, tag: int, sync: bool
) -> list[Completion]:
    comm, call, is_object = invocation.comm, invocation.call, invocation["x"] is None
    item, mailbox = WorkItem(call.describe(), invocation.events), comm.mailbox
    number, abandoned = comm.unique_id() | SYNCHRONOUS * sync, False
    matched: list[Completion] = [mailbox.expect_match(number, dst)] if sync else []
    if dst == comm.rank:
        room = arrays.raw(layout.allocate())
        envelope = Envelope(comm.members[dst], tag, layout, is_object, room)
        envelope.body, envelope.number, envelope.is_synchronous = Completion(), number, sync
        call.add(envelope.body)
        mailbox.take_in(envelope)
        await worker.complete(call, item, _fill(invocation, room, envelope.body))
        return matched

    def start(row: Array) -> None:
        item.result = stream(comm, number, dst, row, call.counters, send=True)
        if not abandoned:
            mailbox.track(item.result)
        mailbox.untrack(item.released)
        comm.finish(item.finished)  # at once, since the group may now be closed

    def steps() -> GpuSteps:
        comm.execute(start, (yield from _fetch(invocation)))
        return item.result

    def abandon() -> None:
        """The message is still delivered, but `close` does not wait for it."""
        nonlocal abandoned
        abandoned = True
        mailbox.untrack(item.released, item.result)

    call.undo.append(abandon)
    mailbox.track(item.released)
    send_envelope(mailbox, dst, tag, layout, is_object, number)
    return [await worker.complete(call, item, steps()), *matched]


def _fetch(invocation: Invocation) -> GpuSteps:
    copies = yield from staging.download(invocation)
    yield from drain(invocation.streams)
    return arrays.raw(arrays.view(copies["x"])) if "x" in copies else objects.encode(copies["obj"])


def _fill(invocation: Invocation, room: Array, filled: Completion) -> GpuSteps:
    room[:] = yield from _fetch(invocation)
    invocation.comm.finish(filled)


def check_exchange(invocation: Invocation) -> None:
    for peer, name in ("dst", "x"), ("src", "out"):
        if invocation[peer] is not None and not tensors.on_gpu(invocation[name]):
            raise TypeError(f"a sendrecv with a GPU tensor needs one as {name} too")


async def receive(on_host: Receive, invocation: Invocation, bridge: Bridge) -> Any:
    """A `sendrecv` sends once its receive is posted, and waits for that before it writes `out`."""
    comm, call, out = invocation.comm, invocation.call, invocation["out"]
    where = comm.mailbox, on_host.name, on_host.partner, on_host.pattern[1]
    call.receive = claim = Claim(*where).as_part_of(call)
    claim.target = on_host.target
    claim.posted()
    rest: Iterable[Completion] = ()
    if isinstance(on_host, Exchange) and on_host.dst is not None:
        call.may_cancel = False
        rest = await _post(on_host, invocation, bridge)
    await call.until(claim)
    envelope = claim.envelope
    assert envelope
    if envelope.route == handshake.ON_GPU:
        ReceiveRequest(bridge.messages, invocation, envelope)
    if request := envelope.route:
        await call.until(request)
    if request and request.row is not None:
        steps = _copy(out, request.row)
    else:
        claim.hand_to(reading := Receive(*where).as_part_of(call))
        call.receive = reading
        await call.until(reading)
        steps = staging.deliver(out, reading.value)
    for each in rest:  # while the message can still go back to its place
        await call.until(each)
    call.lift_deadline()
    await bridge.worker.run(invocation, steps)
    return (comm.mailbox.sender_of(envelope), out) if on_host.with_sender else out


def _copy(out: Tensor, row: Tensor) -> GpuSteps:
    tensors.fill(out, row)
    yield from drain([out.device])  # with `row` still alive
