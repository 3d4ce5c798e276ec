"""Point-to-point messages. NCCL has no tags, no any-source and no cancelling, so these are staged.

A message takes its place in the order at once, before the GPU has handed over its data.
"""

import math
from typing import Any, cast

from ringcomm import arrays, objects
from ringcomm.arrays import Array, Layout
from ringcomm.engine.call import Call, Spec
from ringcomm.engine.goal import Goal
from ringcomm.engine.mailbox import Letter
from ringcomm.engine.transfer import Transfer
from ringcomm.gpu import hardware, staging, tensors
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Job, Steps, Worker
from ringcomm.operations.messages import announce


async def send(request: Request, spec: Spec, worker: Worker) -> None:
    call, context = request.call, request.context
    dst, tag, is_object = int(request["dst"]), int(request["tag"]), request.name == "send_object"
    layout, job = Layout.of(_payload(request.replaced(tensors.blank))), Job(request)
    with call.point_to_point(spec, dst, request["timeout"]):
        with call.engine.lock:
            if dst == context.rank:
                letter = Letter(
                    context.peers[dst], layout, is_object, arrays.raw(layout.allocate())
                )
                letter.body = cast(Transfer, Goal())
                call.goals.append(letter.body)
                context.mailbox.post(tag, letter)
                steps = _fill_letter(request, letter)
            else:
                steps = _stream(request, job, announce(call, layout, dst, tag, is_object))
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
    current = hardware.current.streams.current_stream
    for mark in [hardware.mark(current(device)) for device in request.streams]:
        yield mark.query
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


async def receive(request: Request, spec: Spec, worker: Worker) -> Any:
    call, context, out = request.call, request.context, request["out"]
    host = tensors.blank(out)
    result = await request.operation(
        Call(context, call.waiter, call.site), **request.arguments | {"out": host}
    )
    src = result[0] if request.name == "recv_any" else int(request["src"])
    try:
        with call.point_to_point(spec, context.rank, math.inf):
            await worker.run(request, _deliver(out, host))
    except BaseException:
        letter = Letter(context.peers[src], Layout.of(host), False, arrays.raw(host))
        letter.arrival = 0  # it was the oldest
        with call.engine.lock:
            context.mailbox.put_back(int(request["tag"]), letter)
        raise
    return (src, out) if request.name == "recv_any" else out


def _deliver(out: Any, host: Array) -> Steps:
    yield from staging.upload(out, staging.pin(arrays.to_tensor(host)))
