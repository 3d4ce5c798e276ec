"""Point-to-point messages."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from ringcomm.engine import kinds
from ringcomm.engine.call import Call, Spec
from ringcomm.engine.mailbox import ANY, Letter
from ringcomm.engine.transfer import Transfer
from ringcomm.errors import MismatchError
from ringcomm.operations import held
from ringcomm.operations.common import check_integer, check_rank
from ringcomm.support import arrays, limits, objects
from ringcomm.support.arrays import Array, Layout
from ringcomm.transport.frames import Frame

_SMALL = 32 * limits.KIB
"""Up to here, a copy into the letter is cheaper than a stream behind it."""


def _check_tag(tag: Any) -> int:
    checked = check_integer("tag", tag)
    if not 0 <= checked < 1 << 63:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    return checked


async def send(call: Call, x: Any, dst: int, tag: int = 0, *, timeout: float | None = None) -> None:
    """Send `x` to `dst`, which may be this rank. Returns once `x` may be reused.

    If this is cancelled or times out, the message is still delivered whole, from a copy, should
    `dst` ask for it while this rank is in the group.
    """
    await _send(call, "send", arrays.view(x), dst, tag, timeout)


async def send_object(
    call: Call, obj: Any, dst: int, tag: int = 0, *, timeout: float | None = None
) -> None:
    """As `send`, for plain data."""
    await _send(call, "send_object", objects.encode(obj), dst, tag, timeout)


async def _send(
    call: Call, operation: str, source: Array, dst: int, tag: int, timeout: float | None
) -> None:
    context = call.context
    dst, tag = check_rank(context, "dst", dst), _check_tag(tag)
    layout, row = Layout.of(source), arrays.raw(source)
    with call.point_to_point(Spec(f"{operation}(dst={dst}, tag={tag})"), dst, timeout):
        with call.engine.lock:
            body = _post(call, layout, row, dst, tag, operation == "send_object")
        if body is None:
            return
        try:
            await call.wait(body)
        except BaseException:
            with call.engine.lock:
                context.sending.discard(body)
                if not body.done:
                    body.rebind([row.copy()])
            raise
        with call.engine.lock:
            call.waited_for(context.peers[dst])


def _post(
    call: Call, layout: Layout, row: Array, dst: int, tag: int, is_object: bool
) -> Transfer | None:
    """Send the letter, and start the stream behind it if the data needs one."""
    context, description = call.context, layout.encode()
    peer = context.peers[dst]
    if dst == context.rank:
        context.mailbox.post(tag, Letter(peer, layout, is_object, row.copy()))
        return None
    if len(row) <= _SMALL and not peer.gone and peer.spend(len(description) + len(row)):
        payload = memoryview(description + row.data)
        call.tally.sent[peer.rank] += len(row)
        peer.send(
            Frame(kinds.LETTER, context.id, 0, tag << 1 | is_object, len(description), payload)
        )
        return None
    stream = announce(call, layout, dst, tag, is_object)
    body = context.stream(stream, dst, row, send=True, part_of=call.spec.text)
    if not body.done:
        context.sending.add(body)
    return body


def announce(
    call: Call, layout: Layout, dst: int, tag: int, is_object: bool, *, is_held: bool = False
) -> int:
    """Send a letter with no data, and return the number of the stream that must follow it."""
    context, description = call.context, layout.encode()
    peer, stream = context.peers[dst], held.reserve(context) if is_held else context.unique_id()
    if peer.gone:
        raise (context.fault or call.desertion(peer)).error()
    step, payload = tag << 1 | is_object, memoryview(description + held.MARK * is_held)
    peer.send(Frame(kinds.LETTER, context.id, stream, step, len(description), payload))
    return stream


async def recv(
    call: Call, src: int, tag: int = 0, *, out: Any = None, timeout: float | None = None
) -> Any:
    """The next array from `src` with `tag`. Cancelling this, or a timeout, loses no message."""
    src = check_rank(call.context, "src", src)
    target = None if out is None else arrays.view(out, writable=True)
    _, array = await receive(call, "recv", src, tag, target, timeout, read)
    return arrays.to_numpy(array) if out is None else out


async def recv_any(
    call: Call, tag: int = 0, *, out: Any = None, timeout: float | None = None
) -> tuple[int, Any]:
    """`(src, array)` for the oldest array with `tag` from any rank. Safe to cancel, as `recv`."""
    target = None if out is None else arrays.view(out, writable=True)
    src, array = await receive(call, "recv_any", ANY, tag, target, timeout, read)
    return src, arrays.to_numpy(array) if out is None else out


async def recv_object(call: Call, src: int, tag: int = 0, *, timeout: float | None = None) -> Any:
    """As `recv`, for what `send_object` sent."""
    src = check_rank(call.context, "src", src)
    return objects.decode((await receive(call, "recv_object", src, tag, None, timeout, read))[1])


async def receive(
    call: Call,
    operation: str,
    src: int,
    tag: int,
    target: Array | None,
    timeout: float | None,
    reader: Callable[[Call, Letter, Array | None], Awaitable[Array]],
) -> tuple[int, Array]:
    """Claim a letter for `reader`, and put it back unless that gets to the end."""
    context, tag = call.context, _check_tag(tag)
    spec = Spec(f"{operation}({'' if src == ANY else f'src={src}, '}tag={tag})")
    with call.point_to_point(spec, src, timeout):
        with call.engine.lock:
            claim = context.mailbox.claim(call, src, tag)
        try:
            await call.wait(claim)
            assert claim.letter
            _check_fit(call, claim.letter, operation == "recv_object", target)
            sender, array = claim.letter.sender, await reader(call, claim.letter, target)
            with call.engine.lock:
                call.waited_for(sender)
                if not claim.letter.stream and sender.rank != call.engine.rank:
                    call.tally.received[sender.rank] += array.nbytes
            return context.rank_of(sender), array
        except BaseException:
            with call.engine.lock:
                context.mailbox.withdraw(claim)
                if (letter := claim.letter) and not (letter.body and letter.body.fault):
                    context.mailbox.put_back(tag, letter)
            raise


def _check_fit(call: Call, letter: Letter, is_object: bool, target: Array | None) -> None:
    if letter.is_object == is_object and (target is None or Layout.of(target) == letter.layout):
        return
    src = call.context.rank_of(letter.sender)
    theirs = "send_object" if letter.is_object else f"send({letter.layout})"
    into = "" if target is None else f" with an out of {Layout.of(target)}"
    raise MismatchError(
        f"{call.context.name(src)} called {theirs}, which does not fit {call.describe()}{into};"
        " the message is still there to be received",
        ranks=[src],
    )


async def read(call: Call, letter: Letter, target: Array | None) -> Array:
    """The message in host memory: in `target`, if there is one."""
    layout, context = letter.layout, call.context
    if letter.held:
        with call.engine.lock:
            held.ask(call, letter, held.nothing())
    elif letter.pickup:  # of a receive that gave up
        letter.data = await letter.pickup.unload(call)
        letter.pickup = None
    direct = letter.data is None and target is not None and target.flags.c_contiguous
    if letter.data is None:
        letter.data = arrays.raw(target if direct and target is not None else layout.allocate())
        with call.engine.lock:
            src = context.rank_of(letter.sender)
            letter.body = context.stream(
                letter.stream, src, letter.data, send=False, part_of=call.spec.text
            )
    if letter.body:
        try:
            await call.wait(letter.body)
        except BaseException:
            if direct:  # what has arrived, and what is still to, must leave the caller's array
                with call.engine.lock:
                    letter.data = letter.data.copy()
                    if not letter.body.done:
                        letter.body.rebind([letter.data])
            raise
    array: Array = np.ndarray(layout.shape, layout.dtype, letter.data)
    if target is None:
        return array if letter.body else array.copy()
    if not direct:
        target[...] = array.view(target.dtype)
    return target
