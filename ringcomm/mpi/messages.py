"""Point-to-point calls. They match as MPI's do, by type and not by shape."""

import warnings
from functools import partial
from operator import index
from typing import Any

import numpy as np

from ringcomm import engine
from ringcomm.engine import ANY, OBJECT, Envelope, Send, Site, array_content, object_content
from ringcomm.mpi import buffers
from ringcomm.mpi.buffers import outgoing
from ringcomm.mpi.constants import ERR_TAG, ERR_TRUNCATE, PROC_NULL
from ringcomm.mpi.handles import Handle, MPIError, lacking
from ringcomm.mpi.job import MESSAGE_TIMEOUT, CommBase, site
from ringcomm.mpi.pickling import pickle
from ringcomm.mpi.requests import NoProc, Prequest, Request, Started, Status
from ringcomm.support.arrays import EMPTY, Layout

LARGEST_TAG = 2**31 - 1
_Status = Status | None


class Receive(engine.Receive):
    """Takes any message whose elements fit at the start of its buffer."""

    first = 0  # the engine's number for the rank that the user calls 0
    is_object = False

    def expect(self, name: str, buf: Any) -> "Receive":
        if name >= "a":  # a lower-case call
            self.fingerprint, self.is_object, self.finish = OBJECT, True, pickle.loads
        else:
            row, self.finish = buffers.incoming(buf)
            self.into(row)
        return self

    def takes(self, envelope: Envelope) -> bool:
        sent, target = envelope.layout, self.target
        if target is None:
            fits = sent.dtype == EMPTY.dtype or not sent.nbytes
        elif envelope.is_object:
            fits = target.itemsize == 1
        else:
            fits = not sent.nbytes or buffers.may_receive(sent.dtype, target.dtype)
        if not fits:
            sender = self.mailbox.sender_of(envelope)
            self.stop(engine.Fault("mismatch", (sender,), self._misfit(envelope)))
            return False
        if target is not None and sent.nbytes > target.nbytes:  # as in MPI, that uses it up
            self.finish, target = partial(_truncated, self._misfit(envelope)), sent.allocate()
        envelope.is_object = target is None
        if target is not None:
            self.target = np.ndarray(sent.shape, sent.dtype, target if sent.nbytes else None)
        return super().takes(envelope)

    def _misfit(self, envelope: Envelope) -> str:
        sender = self.mailbox.sender_of(envelope)
        sent = f"a pickle of {envelope.layout.nbytes} bytes" if envelope.is_object else None
        wanted = "a pickle" if self.target is None else Layout.of(self.target)
        return (
            f"{self.context.name(sender)} sent {sent or envelope.layout} with tag {envelope.tag},"
            f" but {self.context.name(self.context.rank)} expects {wanted} in {self.describe()}"
        )


def _truncated(text: str, _: object) -> None:
    raise MPIError(ERR_TRUNCATE, text)


class Exchange(Receive, engine.Exchange):
    """A receive that first sends."""


class Claim(engine.Claim):
    """Takes a message of any kind."""

    first = 0

    def takes(self, envelope: Envelope) -> bool:
        if envelope.is_object:
            self.fingerprint = OBJECT
        return super().takes(envelope)


class _Claimed(Receive):
    claim: Claim

    def post(self, queues: Any = None) -> None:
        self.run(self.takes, self.claim.value)


def _wait(request: Any, where: Site | None, status: _Status = None) -> Any:
    value = request.complete(where, MESSAGE_TIMEOUT)
    if status is not None:
        status._describe(request)
    return value if getattr(request, "is_object", False) else None


def _start(request: Started, where: Site | None) -> Request:
    (handle := object.__new__(Request))._state = request.start(where, MESSAGE_TIMEOUT)
    return handle


class Message(Handle[Any]):
    """A message that a probe has matched, and that no other receive can take."""

    _ERROR, _owner = -1, None  # the owner keeps the communicator open
    Probe = probe = staticmethod(lambda comm, *args, **kwargs: comm.Mprobe(*args, **kwargs))
    Iprobe = iprobe = staticmethod(lambda comm, *args, **kwargs: comm.Improbe(*args, **kwargs))

    def _receive(self, name: str, buf: Any) -> Any:
        claim, self._state = self._open, self._state if self._name else None
        if isinstance(claim, NoProc):
            return claim
        receive = _Claimed(claim.mailbox, name, *claim.status[:2])
        receive.first, receive.claim = claim.first, claim
        return receive.expect(name, buf)

    def Recv(self, buf: Any, status: _Status = None) -> None:
        _wait(self._receive("Mrecv", buf), site(), status)

    def recv(self, status: _Status = None) -> Any:
        return _wait(self._receive("mrecv", None), site(), status)

    def Irecv(self, buf: Any) -> Request:
        return _start(self._receive("Imrecv", buf), site())

    def irecv(self) -> Request:
        return _start(self._receive("imrecv", None), site())


Message._predefine("MESSAGE_NULL")
MESSAGE_NO_PROC = Message._predefine("MESSAGE_NO_PROC", NoProc())


def _check_tag(tag: int, lowest: int) -> int:
    if not lowest <= index(tag) <= LARGEST_TAG:
        raise MPIError(ERR_TAG, f"a tag must be from 0 to {LARGEST_TAG}, not {tag}")
    return index(tag)


def _content(name: str, x: Any, copy: bool) -> Any:
    if name >= "a":  # a lower-case call
        return object_content(pickle.dumps(x))
    return array_content(outgoing(x).copy() if copy else outgoing(x))


def _buffer(request: Started, where: Site | None) -> Request:
    """A buffered send is over at once, and the engine sees its copy through."""
    _start(request, where).Test()
    return Request._of(NoProc())


def _sends(name: str, run: Any, mode: str = "") -> tuple[Any, Any]:
    """The method for buffers, and the one for objects."""

    def of_buffer(self: "Messages", buf: Any, dest: int, tag: int = 0) -> Any:
        return run(self._send(name, buf, dest, tag, mode), site())

    def of_object(self: "Messages", obj: Any, dest: int, tag: int = 0) -> Any:
        return run(self._send(lower, obj, dest, tag, mode), site())

    lower = name.lower()
    return of_buffer, of_object


def _persistent(method: Any) -> Any:
    def init(comm: "Messages", buf: Any, *args: Any, **kwargs: Any) -> Prequest:
        return Prequest._of(partial(method, Messages(comm), buffers.kept(buf), *args, **kwargs))

    return init


def _replacing(call: Any) -> Any:
    return lambda it, buf, dest, sendtag=0, *a, **kw: call(it, buf, dest, sendtag, buf, *a, **kw)


def _probing(method: Any, waits: bool) -> Any:
    return lambda self, source=ANY, tag=ANY, status=None: method(self, source, tag, status, waits)


@lacking("Psend_init Precv_init Attach_buffer Detach_buffer Flush_buffer Iflush_buffer", "Comm")
class Messages(CommBase):
    """`ANY` is the engine's name for both `ANY_SOURCE` and `ANY_TAG`."""

    def _send(self, name: str, x: Any, dest: int, tag: int, mode: str = "") -> Any:
        """`mode` may be "sync" or "copy"."""
        if dest == PROC_NULL:
            return NoProc()
        tag = tag if type(tag) is int and not tag >> 31 else _check_tag(tag, 0)
        state, content = self._state or self._open, _content(name, x, mode == "copy")
        return Send(state.comm.mailbox, name, state.peer(dest), tag, content, mode == "sync")

    def _receive(self, name: str, buf: Any, source: int, tag: int, kind: Any = Receive) -> Any:
        if source == PROC_NULL:
            return NoProc()
        tag = tag if type(tag) is int and ANY <= tag <= LARGEST_TAG else _check_tag(tag, ANY)
        state = self._state or self._open
        request = kind(state.comm.mailbox, name, ANY if source == ANY else state.peer(source), tag)
        if state.local:
            request.first = state.peers.start
        return request.expect(name, buf) if kind is Receive or kind is Exchange else request

    Rsend, _ = Send, send = _sends("Send", _wait)
    Irsend, _ = Isend, isend = _sends("Isend", _start)
    Ssend, ssend = _sends("Ssend", _wait, "sync")
    Issend, issend = _sends("Issend", _start, "sync")
    Ibsend, ibsend = Bsend, bsend = _sends("Bsend", _buffer, "copy")

    def Recv(self, buf: Any, source: int = ANY, tag: int = ANY, status: _Status = None) -> None:
        _wait(self._receive("Recv", buf, source, tag), site(), status)

    def recv(self, buf: Any = None, source: int = ANY, tag: int = ANY, status: Any = None) -> Any:
        if buf is not None:
            warnings.warn("recv ignores its buffer, since an object needs none", stacklevel=2)
        return _wait(self._receive("recv", buf, source, tag), site(), status)

    def Irecv(self, buf: Any, source: int = ANY, tag: int = ANY) -> Request:
        return _start(self._receive("Irecv", buf, source, tag), site())

    def irecv(self, buf: Any = None, source: int = ANY, tag: int = ANY) -> Request:
        return _start(self._receive("irecv", buf, source, tag), site())

    Rsend_init = Send_init = _persistent(Isend)
    Ssend_init, Bsend_init, Recv_init = map(_persistent, (Issend, Ibsend, Irecv))

    def Sendrecv(
        self, sendbuf: Any, dest: int, sendtag: int = 0, recvbuf: Any = None, source: int = ANY,
        recvtag: int = ANY, status: _Status = None,
    ) -> None:  # fmt: skip
        if status is not None or not dest == source == PROC_NULL:
            request = self._both("Sendrecv", sendbuf, dest, sendtag, recvbuf, source, recvtag)
            _wait(request, site(), status)

    def sendrecv(
        self, sendobj: Any, dest: int, sendtag: int = 0, recvbuf: Any = None, source: int = ANY,
        recvtag: int = ANY, status: _Status = None,
    ) -> Any:  # fmt: skip
        request = self._both("sendrecv", sendobj, dest, sendtag, None, source, recvtag)
        return _wait(request, site(), status)

    def _both(self, name: str, x: Any, dest: int, tag: int, buf: Any, src: int, rtag: int) -> Any:
        if src == PROC_NULL:
            _wait(self._send(name, x, dest, tag), site())
            return NoProc()
        request = self._receive(name, buf, src, rtag, Exchange)
        if dest != PROC_NULL:
            request.send_tag = tag if type(tag) is int and not tag >> 31 else _check_tag(tag, 0)
            request.dst, request.content = self._open.peer(dest), _content(name, x, False)
        return request

    def Isendrecv(
        self, sendbuf: Any, dest: int, sendtag: int = 0, recvbuf: Any = None, source: int = ANY,
        recvtag: int = ANY,
    ) -> Request:  # fmt: skip
        """The send is a buffered one, so the request is that of the receive."""
        self.Bsend(sendbuf, dest, sendtag)
        return self.Irecv(recvbuf, source, recvtag)

    Sendrecv_replace, Isendrecv_replace = _replacing(Sendrecv), _replacing(Isendrecv)

    def _probe(self, source: int, tag: int, status: _Status, waits: bool) -> bool:
        (probe := self._receive("probe", None, source, tag, engine.Probe)).waits = waits
        found = probe.complete(site(), MESSAGE_TIMEOUT) or probe.status
        if found and status is not None:
            status._describe(probe, found)
        return found is not None

    def _claim(self, source: int, tag: int, status: _Status, waits: bool) -> Message | None:
        if not (waits or self._probe(source, tag, None, False)):
            return None
        request = _start(claim := self._receive("Mprobe", None, source, tag, Claim), site())
        if not (waits or claim.ended) and claim.cancel():  # another thread has been quicker
            return None
        request.wait(status)
        message: Any = Message(MESSAGE_NO_PROC) if source == PROC_NULL else Message._of(claim)
        message._owner = self._state
        return message  # type: ignore[no-any-return]

    Probe, Iprobe = probe, iprobe = _probing(_probe, True), _probing(_probe, False)
    Mprobe, Improbe = mprobe, improbe = _probing(_claim, True), _probing(_claim, False)
