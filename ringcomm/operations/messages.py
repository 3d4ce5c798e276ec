"""Point-to-point calls. Each checks its arguments, and returns a request that has not begun."""

from functools import partial
from typing import Any

import numpy as np

from ringcomm.engine import (
    ANY,
    OBJECT,
    Communicator,
    Exchange,
    Probe,
    Receive,
    Request,
    Send,
    Skipped,
    array_content,
    object_content,
)
from ringcomm.operations.checks import check_integer, check_rank
from ringcomm.support import arrays, objects

_TAGS = 1 << 63
_NOTHING = object_content(b"")


def _check(comm: Communicator, name: str, rank: Any, tag: Any) -> tuple[int, int]:
    """A receive's tag may be `None`."""
    if type(rank) is type(tag) is int and rank in comm.all_ranks and not tag >> 63:
        return rank, tag
    return check_rank(comm, name, rank), _check_tag(tag, name == "src")


def _check_tag(tag: Any, may_be_any: bool = True) -> int:
    if tag is None and may_be_any:
        return ANY
    if not 0 <= (checked := tag if type(tag) is int else check_integer("tag", tag)) < _TAGS:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    return checked


def send(comm: Communicator, x: Any, dst: int, tag: int = 0, sync: bool = False) -> Send:
    dst, tag = _check(comm, "dst", dst, tag)
    return Send(comm.mailbox, "send", dst, tag, array_content(x), sync)


def send_object(comm: Communicator, obj: Any, dst: int, tag: int = 0, sync: bool = False) -> Send:
    dst, tag = _check(comm, "dst", dst, tag)
    return Send(comm.mailbox, "send_object", dst, tag, object_content(objects.pack(obj)), sync)


def recv(comm: Communicator, src: int, tag: int | None = 0, out: Any = None) -> Receive:
    src, tag = _check(comm, "src", src, tag)
    receive = Receive(comm.mailbox, "recv", src, tag)
    if out is not None:
        receive.into(out)
    return receive


def recv_any(comm: Communicator, tag: int | None = 0, out: Any = None) -> Receive:
    receive = Receive(comm.mailbox, "recv_any", ANY, _check_tag(tag))
    receive.with_sender = True
    if out is not None:
        receive.into(out)
    return receive


def recv_object(comm: Communicator, src: int, tag: int | None = 0) -> Receive:
    src, tag = _check(comm, "src", src, tag)
    receive = Receive(comm.mailbox, "recv_object", src, tag)
    receive.fingerprint, receive.finish = OBJECT, objects.loads
    return receive


def recv_any_object(comm: Communicator, tag: int | None = 0) -> Receive:
    receive = Receive(comm.mailbox, "recv_any_object", ANY, _check_tag(tag))
    receive.fingerprint, receive.with_sender, receive.finish = OBJECT, True, _load_pair
    return receive


def _load_pair(pair: tuple[int, bytes]) -> tuple[int, Any]:
    return pair[0], objects.loads(pair[1])


def probe(
    comm: Communicator, src: int | None = None, tag: int | None = None, wait: bool = True
) -> Probe:
    src = ANY if src is None else check_rank(comm, "src", src)
    request = Probe(comm.mailbox, "probe", src, _check_tag(tag))
    request.waits = wait
    return request


def sendrecv(
    comm: Communicator, x: Any, dst: int | None, src: int | None, tag: int = 0, out: Any = None
) -> Request[Any]:
    if dst is not None:
        dst, tag = _check(comm, "dst", dst, tag)
    if src is None and dst is not None:
        return Send(comm.mailbox, "sendrecv", dst, tag, array_content(x), False)
    if src is None:
        return Skipped(comm.mailbox, "sendrecv", comm.rank, _check_tag(tag), _NOTHING, False)
    src, tag = _check(comm, "src", src, tag)
    request = Exchange(comm.mailbox, "sendrecv", src, tag)
    if dst is not None:
        request.dst, request.send_tag, request.content = dst, tag, array_content(x)
    if out is not None:
        request.into(out)
    elif type(x) is not np.ndarray:
        request.finish = partial(arrays.like, x)
    return request
