"""Point-to-point messages. NCCL has no tags, no any-source and no cancelling, so our own letters
do the matching, and the library only carries the bytes of a message that has met its receive.

A message takes its place in the order at once, before the GPU has handed over its data.
"""

import math
from functools import partial
from typing import Any, cast

from torch import Tensor

from ringcomm.engine.call import Call, Spec
from ringcomm.engine.goal import Goal
from ringcomm.engine.mailbox import ANY, Letter
from ringcomm.engine.transfer import Transfer
from ringcomm.gpu import hardware, staging, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.parcels import Parcel, Pickup
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Job, Steps, Worker, drain
from ringcomm.operations import messages
from ringcomm.operations.held import Line
from ringcomm.support import arrays, objects
from ringcomm.support.arrays import Array, Layout


async def send(request: Request, spec: Spec, bridge: Bridge) -> None:
    dst, tag = int(request["dst"]), int(request["tag"])
    suits = request.name == "send" and request["x"].numel() and dst != request.context.rank
    with request.call.point_to_point(spec, dst, request["timeout"]):
        if suits and hardware.current.library and not bridge.closed:
            await _send_held(request, dst, tag, bridge)
        else:
            await _send_staged(request, dst, tag, bridge.worker)


async def _send_held(request: Request, dst: int, tag: int, bridge: Bridge) -> None:
    call, x, here = request.call, request["x"], request.whereabouts()
    job = Job(call, request.marks)
    with call.engine.lock:
        stream = messages.announce(call, tensors.layout_of(x), dst, tag, False, is_held=True)
        parcel = Parcel(bridge.courier, request, Line(call, dst, stream), here)
    try:
        bridge.worker.submit(job, parcel.pack(x, job))
        await bridge.worker.outcome(job)
        await call.wait(parcel.cleared)
        for transfer in parcel.streams:
            await call.wait(transfer)
    except BaseException:
        with call.engine.lock:
            parcel.abandon()
        raise


async def _send_staged(request: Request, dst: int, tag: int, worker: Worker) -> None:
    call, context, is_object = request.call, request.context, request.name == "send_object"
    layout, job = Layout.of(_payload(request.replaced(tensors.blank))), Job(call, request.marks)
    with call.engine.lock:
        if dst == context.rank:
            letter = Letter(context.peers[dst], layout, is_object, arrays.raw(layout.allocate()))
            letter.body = cast(Transfer, Goal())
            call.goals.append(letter.body)
            context.mailbox.post(tag, letter)
            steps = _fill_letter(request, letter)
        else:
            steps = _stream(request, job, messages.announce(call, layout, dst, tag, is_object))
            context.sending.add(job.released)
    worker.submit(job, steps)
    try:
        if body := await worker.outcome(job):
            await call.wait(body)
    except BaseException:
        with call.engine.lock:  # the message is still delivered, but `close` does not wait
            context.sending.difference_update((job.released, job.result))
        raise


def _payload(arguments: dict[str, Any]) -> Array:
    return arrays.view(arguments["x"]) if "x" in arguments else objects.encode(arguments["obj"])


def _fetch(request: Request) -> Steps:
    copies = yield from staging.download(request)
    yield from drain(request.streams)
    return arrays.raw(_payload(copies))


def _fill_letter(request: Request, letter: Letter) -> Steps:
    assert letter.data is not None
    assert letter.body
    letter.data[:] = yield from _fetch(request)
    with request.context.engine.lock:
        letter.body.finish()


def _stream(request: Request, job: Job, stream: int) -> Steps:
    context, row = request.context, (yield from _fetch(request))
    with context.engine.lock:
        job.result = body = context.stream(stream, int(request["dst"]), row, send=True)
        if job.released in context.sending and not body.done:
            context.sending.add(body)
        context.sending.discard(job.released)
        job.finished.finish()  # at once, since the group may now be closed
    return body


async def receive(request: Request, bridge: Bridge) -> Any:
    out, src = request["out"], ANY if request.name == "recv_any" else int(request["src"])
    arguments = src, request["tag"], tensors.blank(out), request["timeout"]
    reader = partial(_read, request, bridge)
    sender, _ = await messages.receive(request.call, request.name, *arguments, reader)
    return (sender, out) if src == ANY else out


async def _read(
    request: Request, bridge: Bridge, call: Call, letter: Letter, blank: Array | None
) -> Array:
    assert blank is not None
    if letter.held:
        here = request.whereabouts()
        with call.engine.lock:
            letter.pickup = Pickup(bridge.courier, request, letter, here)
    if pickup := cast(Pickup | None, letter.pickup):
        await call.wait(pickup)
    if pickup and pickup.row is not None:
        steps = _copy(request["out"], pickup.row)
    else:
        steps = staging.deliver(request["out"], await messages.read(call, letter, blank))
    call.timeout = math.inf  # the message is here, and only this rank's GPU is waited for
    await bridge.worker.run(request, steps)
    letter.pickup = None  # the letter may linger until garbage is collected
    return blank


def _copy(out: Tensor, row: Tensor) -> Steps:
    tensors.fill(out, row)
    yield from drain([out.device])  # with `row` still alive
