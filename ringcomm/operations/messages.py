"""Point-to-point messages. The engine does their matching."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine import (
    ANY,
    Call,
    Communicator,
    EngineRequest,
    Envelope,
    Plan,
    PostedReceive,
    Prepared,
    Signature,
    Waiter,
    describe_message,
)
from ringcomm.errors import AbortedError, MismatchError, PeerLostError
from ringcomm.operations import gpu_handshake
from ringcomm.operations.checks import check_integer, check_rank
from ringcomm.operations.conversion import copy
from ringcomm.support import arrays, limits, objects
from ringcomm.support.arrays import Array, Dtype, Layout, Shape


class Status(NamedTuple):
    """What `probe` tells of a message."""

    src: int
    tag: int
    is_object: bool
    """Whether it takes `recv_object`, and not `recv`."""


def _check_tag(tag: Any) -> int:
    if not 0 <= (checked := check_integer("tag", tag)) < 1 << 63:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    return checked


class MessagePlan(Plan):
    def __init__(self, comm: Communicator, operation: str, partner: int, tag: int) -> None:
        _check_tag(tag)
        whom = "" if partner == ANY else f"{'dst' if 'send' in operation else 'src'}={partner}, "
        super().__init__(comm, Signature(f"{operation}({whom}tag={tag})"), partner=partner)
        self.comm, self.peer, self.tag = comm, partner, tag
        self.is_object = operation.endswith("_object")


class _DirectSend:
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

    def undo(self, array: Array) -> None:
        """A message that has been sent is still delivered."""


class _DirectReceive(_DirectSend):
    def try_inline(self, array: Array, waiter: Waiter) -> bool:
        plan, messages = self._plan, self._messages
        return messages is not None and messages.receive_eagerly(
            plan.peer, plan.tag, self._head, array, plan.counters, waiter
        )

    async def run(self, array: Array, call: Call) -> None:
        await read(self._plan, await match(self._plan, self._layout, call), array, call)

    def undo(self, array: Array) -> None:
        comm, data = self._plan.comm, arrays.raw(array).copy()
        sender = comm.members[self._plan.peer]
        comm.messages.put_back(Envelope(sender, self._plan.tag, self._layout, False, data))


def _plan_direct(
    comm: Communicator, operation: str, peer: int, tag: int, dtype: Dtype, shape: Shape
) -> MessagePlan:
    plan, layout = MessagePlan(comm, operation, peer, tag), Layout(arrays.portable(dtype), shape)
    plan.message = (_DirectSend if operation == "send" else _DirectReceive)(plan, layout)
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
    if body := await _start_send(plan, layout, source, call):
        await call.wait(body)
        call.waited_for(plan.peer)


async def _start_send(
    plan: MessagePlan, layout: Layout, source: Array, call: Call, *, from_copy: bool = False
) -> EngineRequest | None:
    """Returns what to wait for before `source` may change, if anything."""
    is_long = source.nbytes > limits.MIB and plan.peer != plan.comm.rank
    if is_long and (from_copy or not source.flags.c_contiguous):
        return await _send_copy(plan, layout, source, call)
    row = arrays.raw(source.copy() if from_copy else source)
    return plan.comm.messages.send(call, plan.peer, plan.tag, layout, plan.is_object, row)


async def _send_copy(plan: MessagePlan, layout: Layout, source: Array, call: Call) -> EngineRequest:
    """The envelope goes first, so that no send overtakes this one while it converts."""
    messages, converting = plan.comm.messages, EngineRequest()
    stream, room = messages.new_stream(), np.empty_like(source, order="C")
    messages.send_envelope(plan.peer, plan.tag, layout, plan.is_object, stream)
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


def recv_any_object(
    comm: Communicator, tag: int = 0, *, timeout: float | None = None
) -> Prepared[tuple[int, Any]]:
    """`(src, obj)` for the oldest object with `tag` from any rank. Safe to cancel, as `recv`."""
    plan = _plan(comm, "recv_any_object", ANY, tag)
    return plan, partial(_receive, plan, None, None), None, None, timeout


def probe(
    comm: Communicator,
    src: int | None = None,
    tag: int | None = None,
    *,
    wait: bool = True,
    timeout: float | None = None,
) -> Prepared[Status | None]:
    """The `Status` of the oldest message from `src` with `tag`, where `None` means any.

    The message stays queued. With `wait=False` this returns `None` if there is none. Cancelling
    it, or a timeout, changes nothing.
    """
    source = ANY if src is None else check_rank(comm, "src", src)
    wanted = ANY if tag is None else _check_tag(tag)

    async def work(call: Call) -> Status | None:
        await call.wait(posted := comm.messages.probe(call, source, wanted, wait))
        if not (found := posted.envelope):
            return None
        return Status(comm.messages.sender_of(found), found.tag, found.is_object)

    return comm.plans[_plan_probe, source, wanted], work, None, None, timeout


def _plan_probe(comm: Communicator, src: int, tag: int) -> Plan:
    given = {name: value for name, value in (("src", src), ("tag", tag)) if value != ANY}
    return Plan(comm, Signature.of("probe", **given), partner=src)


class ExchangePlan(Plan):
    """That of `sendrecv`. Its halves are the plans of a `send` and a `recv`, or `None`."""

    def __init__(
        self,
        comm: Communicator,
        dst: int | None,
        src: int | None,
        tag: int,
        given: tuple[Dtype, Shape] | None = None,
        wanted: tuple[Dtype, Shape] | None = None,
    ) -> None:
        text = f"sendrecv(dst={dst}, src={src}, tag={_check_tag(tag)})"
        dst = dst if dst is None else check_rank(comm, "dst", dst)
        src = src if src is None else check_rank(comm, "src", src)
        partner = next(rank for rank in (src, dst, comm.rank) if rank is not None)
        super().__init__(comm, Signature(text), partner=partner)
        self.sending = self._half(comm, "send", dst, tag, given)
        self.receiving = self._half(comm, "recv", src, tag, wanted)
        self.message = self

    def _half(
        self,
        comm: Communicator,
        operation: str,
        peer: int | None,
        tag: int,
        layout: tuple[Dtype, Shape] | None,
    ) -> MessagePlan | None:
        if peer is None:
            return None
        if layout:
            half = _plan_direct(comm, operation, peer, tag, *layout)
        else:
            half = MessagePlan(comm, operation, peer, tag)
        half.counters = self.counters
        return half

    def undo(self, pair: list[Any]) -> None:
        if self.receiving and self.receiving.message:
            self.receiving.message.undo(pair[1])

    def try_inline(self, pair: list[Any], waiter: Waiter) -> bool:
        """`pair` is `[source, target]`. A source that has been sent is taken out of it."""
        if half := self.sending:
            if not (half.message and half.message.try_inline(pair[0], waiter)):
                return False
            pair[0] = None
        half = self.receiving
        return not half or bool(half.message and half.message.try_inline(pair[1], waiter))

    async def run(self, pair: list[Any], call: Call) -> Array | None:
        """After a loss, the repeat of an interrupted call takes over that call's send."""
        (source, target), stream, received = pair, None, None
        sending, receiving = self.sending, self.receiving
        posted = post(receiving, call) if receiving else None  # sending may let later calls start
        if sending and (
            earlier := sending.comm.messages.half_done.get((sending.peer, sending.tag))
        ):
            stream = earlier.pop(0)
        elif sending and source is not None:
            overlaps = target is not None and np.may_share_memory(source, target)
            stream = await _start_send(sending, Layout.of(source), source, call, from_copy=overlaps)
        if receiving and not (stream and stream.fault):
            try:
                expected = None if target is None else Layout.of(target)
                envelope = await match(receiving, expected, call, posted)
                received = await read(receiving, envelope, target, call)
            except (PeerLostError, AbortedError):
                if sending and call.group.lost:
                    half_done = sending.comm.messages.half_done
                    half_done.setdefault((sending.peer, sending.tag), []).append(stream)
                raise
        if sending and stream:
            call.partner = sending.peer
            await call.wait(stream)
            call.waited_for(sending.peer)
        return received


def sendrecv(
    comm: Communicator,
    x: Any,
    dst: int | None,
    src: int | None,
    tag: int = 0,
    *,
    out: Any = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """Send `x` to `dst`, and return what `src` sent. It cannot deadlock, and `out` may be `x`.

    `None` for `dst` or `src` skips that half. With no `src` this returns `None`, and leaves `out`
    alone. If this is cancelled or times out, `x` is still delivered and no message is lost.
    """
    source = target = given = wanted = None
    if dst is not None:
        dst, source = dst if type(dst) is int else check_integer("dst", dst), arrays.view(x)
        given = source.dtype, source.shape
    if src is not None:
        src = src if type(src) is int else check_integer("src", src)
        if out is not None:
            target = arrays.view(out, writable=True)
            wanted = target.dtype, target.shape
    tag = tag if type(tag) is int else check_integer("tag", tag)
    plan = comm.plans[ExchangePlan, dst, src, tag, given, wanted]
    pair: Any = [source, target]
    if src is None or wanted:
        return plan, (pair,), wanted and out, None, timeout
    return plan, partial(_exchange, plan, pair, x), None, None, timeout


async def _exchange(plan: ExchangePlan, pair: list[Any], model: Any, call: Call) -> Any:
    received = await plan.run(pair, call)
    assert received is not None
    return arrays.like(model, received)


async def _receive(plan: MessagePlan, target: Array | None, out: Any, call: Call) -> Any:
    envelope = await match(plan, None if target is None else Layout.of(target), call)
    array = await read(plan, envelope, target, call)
    if plan.is_object:
        out = call.conclude(objects.decode, array)
    elif target is None:
        out = arrays.to_numpy(array)
    return (plan.comm.messages.sender_of(envelope), out) if plan.peer == ANY else out


def post(plan: MessagePlan, call: Call) -> PostedReceive:
    """Take the next place among the receives, for a later `match`."""
    return plan.comm.messages.receive(call, plan.peer, plan.tag)


async def match(
    plan: MessagePlan, expected: Layout | None, call: Call, posted: PostedReceive | None = None
) -> Envelope:
    """The next message for `plan`. It goes back to its place unless the call ends well."""
    receive = posted or post(plan, call)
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
        call.streams.append(envelope.body)
        await call.wait(envelope.body)
        call.waited_for(plan.comm.messages.sender_of(envelope))
    array: Array = np.ndarray(envelope.layout.shape, envelope.layout.dtype, envelope.data)
    if target is None and not array.nbytes:
        return envelope.layout.allocate()  # a copy would widen strings of length 0
    if target is None:
        return array if envelope.body else array.copy()
    if not direct:
        await copy(call, target, array.view(target.dtype))
    return target
