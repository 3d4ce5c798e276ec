"""Point-to-point messages. The engine does their matching."""

from functools import partial
from typing import Any

import numpy as np

from ringcomm.engine import (
    ANY,
    Call,
    Communicator,
    Envelope,
    Plan,
    Prepared,
    Request,
    Signature,
    Waiter,
    describe_message,
)
from ringcomm.errors import MismatchError
from ringcomm.operations import gpu_handshake
from ringcomm.operations.checks import check_integer, check_rank
from ringcomm.operations.conversion import copy
from ringcomm.support import arrays, limits, objects
from ringcomm.support.arrays import Array, Dtype, Layout, Shape


class MessagePlan(Plan):
    def __init__(self, comm: Communicator, operation: str, partner: int, tag: int) -> None:
        if not 0 <= tag < 1 << 63:
            raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
        whom = "" if partner == ANY else f"{'dst' if 'send' in operation else 'src'}={partner}, "
        super().__init__(comm, Signature(f"{operation}({whom}tag={tag})"), partner=partner)
        self.comm, self.peer, self.tag = comm, partner, tag
        self.is_object = operation.endswith("_object")


class _Send:
    """As `Plan.message`, for the arrays of one dtype and shape."""

    def __init__(self, plan: MessagePlan, layout: Layout) -> None:
        self._plan, self._layout, self._head = plan, layout, describe_message(layout, False)
        self._messages = None if plan.peer == plan.comm.rank else plan.comm.messages

    def try_inline(self, array: Array, waiter: Waiter) -> bool:
        plan, messages = self._plan, self._messages
        return messages is not None and messages.send_eagerly(
            plan.peer, plan.tag, self._head, array, plan.counters
        )

    async def run(self, array: Array, call: Call) -> None:
        await _send(self._plan, self._layout, array, call)


class _Receive(_Send):
    def try_inline(self, array: Array, waiter: Waiter) -> bool:
        plan, messages = self._plan, self._messages
        if messages is None or not array.flags.c_contiguous:
            return False
        row = arrays.raw(array)
        return messages.receive_eagerly(plan.peer, plan.tag, self._head, row, plan.counters, waiter)

    async def run(self, array: Array, call: Call) -> None:
        await read(self._plan, await match(self._plan, self._layout, call), array, call)


def _plan_direct(
    comm: Communicator, operation: str, peer: int, tag: int, dtype: Dtype, shape: Shape
) -> MessagePlan:
    plan, layout = MessagePlan(comm, operation, peer, tag), Layout(arrays.portable(dtype), shape)
    plan.message = (_Send if operation == "send" else _Receive)(plan, layout)
    return plan


def _plan(comm: Communicator, operation: str, partner: int, tag: Any) -> MessagePlan:
    tag = tag if type(tag) is int else check_integer("tag", tag)
    plan: MessagePlan = comm.plans[MessagePlan, operation, partner, tag]
    return plan


def send(
    comm: Communicator, x: Any, dst: int, tag: int = 0, *, timeout: float | None = None
) -> Prepared[None]:
    """Send `x` to `dst`, which may be this rank. Returns once `x` may be reused.

    If this is cancelled or times out, the message is still delivered whole, from a copy, should
    `dst` ask for it while this rank is in the group.
    """
    source, dst = arrays.view(x), check_rank(comm, "dst", dst)
    tag = tag if type(tag) is int else check_integer("tag", tag)
    plan = comm.plans[_plan_direct, "send", dst, tag, source.dtype, source.shape]
    return plan, (source,), None, None, timeout


def send_object(
    comm: Communicator, obj: Any, dst: int, tag: int = 0, *, timeout: float | None = None
) -> Prepared[None]:
    """As `send`, for plain data."""
    data, plan = objects.encode(obj), _plan(comm, "send_object", check_rank(comm, "dst", dst), tag)
    return plan, partial(_send, plan, Layout.of(data), data), None, None, timeout


async def _send(plan: MessagePlan, layout: Layout, source: Array, call: Call) -> None:
    body: Request | None
    if source.flags.c_contiguous or source.nbytes <= limits.MIB or plan.peer == plan.comm.rank:
        row = arrays.raw(source)
        body = plan.comm.messages.send(call, plan.peer, plan.tag, layout, plan.is_object, row)
    else:
        body = await _send_strided(plan, layout, source, call)
    if body:
        await call.wait(body)
        call.waited_for(plan.peer)


async def _send_strided(plan: MessagePlan, layout: Layout, source: Array, call: Call) -> Request:
    """The envelope goes first, so that no send overtakes this one while it converts."""
    messages, converting = plan.comm.messages, Request()
    stream, room = plan.comm.execute(plan.comm.unique_id), np.empty_like(source, order="C")
    messages.announce(plan.peer, plan.tag, layout, plan.is_object, stream)
    messages.track(converting)
    try:
        await copy(call, room, source)
    except BaseException:
        room[...] = source
        raise
    finally:
        body = messages.send_body(call, plan.peer, stream, arrays.raw(room))
        messages.untrack(converting)
    return body


def recv(
    comm: Communicator, src: int, tag: int = 0, *, out: Any = None, timeout: float | None = None
) -> Prepared[Any]:
    """The next array from `src` with `tag`. Cancelling this, or a timeout, loses no message."""
    src = check_rank(comm, "src", src)
    if out is None:
        plan = _plan(comm, "recv", src, tag)
        return plan, partial(_receive, plan, None, None), None, None, timeout
    target = arrays.view(out, writable=True)
    tag = tag if type(tag) is int else check_integer("tag", tag)
    plan = comm.plans[_plan_direct, "recv", src, tag, target.dtype, target.shape]
    return plan, (target,), out, None, timeout


def recv_any(
    comm: Communicator, tag: int = 0, *, out: Any = None, timeout: float | None = None
) -> Prepared[tuple[int, Any]]:
    """`(src, array)` for the oldest array with `tag` from any rank. Safe to cancel, as `recv`."""
    plan = _plan(comm, "recv_any", ANY, tag)
    target = None if out is None else arrays.view(out, writable=True)
    return plan, partial(_receive, plan, target, out), None, None, timeout


def recv_object(
    comm: Communicator, src: int, tag: int = 0, *, timeout: float | None = None
) -> Prepared[Any]:
    """As `recv`, for what `send_object` sent."""
    plan = _plan(comm, "recv_object", check_rank(comm, "src", src), tag)
    return plan, partial(_receive, plan, None, None), None, None, timeout


async def _receive(plan: MessagePlan, target: Array | None, out: Any, call: Call) -> Any:
    envelope = await match(plan, None if target is None else Layout.of(target), call)
    array = await read(plan, envelope, target, call)
    if plan.is_object:
        call.undo.clear()  # an object that cannot be decoded would be there for ever
        out = objects.decode(array)
    elif target is None:
        out = arrays.to_numpy(array)
    return (plan.comm.messages.sender_of(envelope), out) if plan.peer == ANY else out


async def match(plan: MessagePlan, expected: Layout | None, call: Call) -> Envelope:
    """The next message for `plan`. It goes back to its place unless the call ends well."""
    receive = plan.comm.messages.receive(call, plan.peer, plan.tag)
    await call.wait(receive)
    envelope = receive.envelope
    assert envelope
    if envelope.is_object == plan.is_object and expected in (None, envelope.layout):
        return envelope
    src = plan.comm.messages.sender_of(envelope)
    theirs = "send_object" if envelope.is_object else f"send({envelope.layout})"
    into = "" if expected is None else f" with an out of {expected}"
    raise MismatchError(
        f"{call.group.name(src)} called {theirs}, which does not fit {call.describe()}{into};"
        " the message is still there to be received",
        ranks=[src],
    )


async def read(plan: MessagePlan, envelope: Envelope, target: Array | None, call: Call) -> Array:
    """The message in host memory: in `target`, if there is one."""
    if envelope.route:
        await gpu_handshake.bring_to_host(plan.comm, call, envelope)
    direct = envelope.data is None and plan.comm.messages.read(call, envelope, target)
    if envelope.body:
        await call.wait(envelope.body)
        call.waited_for(plan.comm.messages.sender_of(envelope))
    array: Array = np.ndarray(envelope.layout.shape, envelope.layout.dtype, envelope.data)
    if target is None:
        return array if envelope.body else array.copy()
    if not direct:
        await copy(call, target, array.view(target.dtype))
    return target
