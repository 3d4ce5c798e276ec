"""Point-to-point calls. Each checks its arguments, and returns a request that has not begun."""

from functools import partial
from typing import Any

import numpy as np

from ringcomm.engine import (
    ANY,
    OBJECT,
    Call,
    Communicator,
    Exchange,
    Probe,
    Receive,
    Request,
    Send,
    Signature,
    array_content,
    object_content,
)
from ringcomm.operations.checks import check_integer, check_rank
from ringcomm.support import arrays, objects

_TAGS = 1 << 63


def check_tag(tag: Any) -> int:
    checked = tag if type(tag) is int else check_integer("tag", tag)
    if not 0 <= checked < _TAGS:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    return checked


def send(comm: Communicator, x: Any, dst: int, tag: int = 0, sync: bool = False) -> Send:
    content, dst = array_content(arrays.view(x)), check_rank(comm, "dst", dst)
    return Send(comm.mailbox, "send", dst, check_tag(tag), content, sync)


def send_object(comm: Communicator, obj: Any, dst: int, tag: int = 0, sync: bool = False) -> Send:
    content, dst = object_content(objects.pack(obj)), check_rank(comm, "dst", dst)
    return Send(comm.mailbox, "send_object", dst, check_tag(tag), content, sync)


def recv(comm: Communicator, src: int, tag: int | None = 0, out: Any = None) -> Receive:
    src, tag = check_rank(comm, "src", src), ANY if tag is None else check_tag(tag)
    receive = Receive(comm.mailbox, "recv", src, tag)
    if out is not None:
        receive.into(arrays.view(out, writable=True), out)
    return receive


def recv_any(comm: Communicator, tag: int | None = 0, out: Any = None) -> Receive:
    receive = Receive(comm.mailbox, "recv_any", ANY, ANY if tag is None else check_tag(tag))
    receive.with_sender = True
    if out is not None:
        receive.into(arrays.view(out, writable=True), out)
    return receive


def recv_object(comm: Communicator, src: int, tag: int | None = 0) -> Receive:
    src, tag = check_rank(comm, "src", src), ANY if tag is None else check_tag(tag)
    receive = Receive(comm.mailbox, "recv_object", src, tag)
    receive.fingerprint, receive.finish = OBJECT, objects.loads
    return receive


def recv_any_object(comm: Communicator, tag: int | None = 0) -> Receive:
    receive = Receive(comm.mailbox, "recv_any_object", ANY, ANY if tag is None else check_tag(tag))
    receive.fingerprint, receive.with_sender, receive.finish = OBJECT, True, _load_pair
    return receive


def _load_pair(pair: tuple[int, bytes]) -> tuple[int, Any]:
    return pair[0], objects.loads(pair[1])


def probe(
    comm: Communicator, src: int | None = None, tag: int | None = None, wait: bool = True
) -> Probe:
    src = ANY if src is None else check_rank(comm, "src", src)
    request = Probe(comm.mailbox, "probe", src, ANY if tag is None else check_tag(tag))
    request.waits = wait
    return request


def sendrecv(
    comm: Communicator, x: Any, dst: int | None, src: int | None, tag: int = 0, out: Any = None
) -> Request[Any]:
    tag = check_tag(tag)
    if src is None:
        if dst is None:
            signature = Signature(f"sendrecv(dst=None, src=None, tag={tag})")
            return Call(comm, signature, comm.counters["sendrecv"], _nothing, comm.rank)
        dst = check_rank(comm, "dst", dst)
        return Send(comm.mailbox, "sendrecv", dst, tag, array_content(arrays.view(x)), False)
    request = Exchange(comm.mailbox, "sendrecv", check_rank(comm, "src", src), tag)
    if dst is not None:
        request.dst, request.content = check_rank(comm, "dst", dst), array_content(arrays.view(x))
    if out is not None:
        request.into(arrays.view(out, writable=True), out)
    elif type(x) is not np.ndarray:
        request.finish = partial(arrays.like, x)
    return request


async def _nothing(call: Call) -> None:
    """The body of a `sendrecv` that skips both its halves."""
