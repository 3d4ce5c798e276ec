"""A communicator's point-to-point methods."""

from functools import partial
from operator import index
from typing import Any

from ringcomm.engine import ANY, Probe, Send, array_content, object_content
from ringcomm.mpi.buffers import outgoing
from ringcomm.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_TAG, PROC_NULL
from ringcomm.mpi.errors import MPIError
from ringcomm.mpi.job import MESSAGE_TIMEOUT, site
from ringcomm.mpi.pickling import pickle
from ringcomm.mpi.receiving import MESSAGE_NO_PROC, Claim, Message, Receive, complete, start
from ringcomm.mpi.requests import NoProc, Prequest, Request, Started, Status, report
from ringcomm.mpi.state import CommBase

LARGEST_TAG = 2**31 - 1
_Status = Status | None


def _check_tag(tag: int, lowest: int) -> int:
    if not lowest <= index(tag) <= LARGEST_TAG:
        raise MPIError(ERR_TAG, f"a tag must be from 0 to {LARGEST_TAG}, not {tag}")
    return index(tag)


class Messages(CommBase):
    def _send(self, name: str, x: Any, dest: int, tag: int, mode: str = "") -> Started:
        """`mode` is "sync" or "copy". A lower-case `name` pickles."""
        if dest == PROC_NULL:
            return NoProc()
        if type(tag) is not int or not 0 <= tag <= LARGEST_TAG:
            tag = _check_tag(tag, 0)
        if name >= "a":
            content = object_content(pickle.dumps(x))
        else:
            content = array_content(outgoing(x).copy() if mode == "copy" else outgoing(x))
        state = self._open
        return Send(state.comm.mailbox, name, state.peer(dest), tag, content, mode == "sync")

    def _match(self, kind: Any, name: str, source: int, tag: int) -> Any:
        if source == PROC_NULL:
            return NoProc()
        if type(tag) is not int or not ANY_TAG <= tag <= LARGEST_TAG:
            tag = _check_tag(tag, ANY_TAG)
        state = self._open
        request = kind(state.comm.mailbox, name, ANY if source == ANY else state.peer(source), tag)
        if state.local:
            request.first = state.peers.start
        return request

    def _receive(self, name: str, buf: Any, source: int, tag: int) -> Started:
        receive: Receive = self._match(Receive, name, source, tag)
        if source != PROC_NULL:
            receive.expect_object() if name >= "a" else receive.expect(buf)
        return receive

    # Sends. A buffered one is over at once, and the engine sees its copy through.

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send("Send", buf, dest, tag).complete(site(), MESSAGE_TIMEOUT)

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send("send", obj, dest, tag).complete(site(), MESSAGE_TIMEOUT)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        complete(self._send("Ssend", buf, dest, tag, "sync"), None)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        complete(self._send("ssend", obj, dest, tag, "sync"), None)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        start(self._send("Bsend", buf, dest, tag, "copy")).Test()

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        start(self._send("bsend", obj, dest, tag)).Test()

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send("Isend", buf, dest, tag).start(site(), MESSAGE_TIMEOUT))

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send("isend", obj, dest, tag).start(site(), MESSAGE_TIMEOUT))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return start(self._send("Issend", buf, dest, tag, "sync"))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return start(self._send("issend", obj, dest, tag, "sync"))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        Messages.Bsend(self, buf, dest, tag)
        return Request._of(NoProc())

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        Messages.bsend(self, obj, dest, tag)
        return Request._of(NoProc())

    Rsend, Irsend = Send, Isend

    # Receives. An object needs no buffer, whatever its size.

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: _Status = None
    ) -> None:
        (receive := self._receive("Recv", buf, source, tag)).complete(site(), MESSAGE_TIMEOUT)
        if status is not None:
            report(receive, status)

    def recv(
        self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: _Status = None
    ) -> Any:
        obj = (receive := self._receive("recv", buf, source, tag)).complete(site(), MESSAGE_TIMEOUT)
        if status is not None:
            report(receive, status)
        return obj

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return Request._of(self._receive("Irecv", buf, source, tag).start(site(), MESSAGE_TIMEOUT))

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return Request._of(self._receive("irecv", buf, source, tag).start(site(), MESSAGE_TIMEOUT))

    # Both at once

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: _Status = None,
    ) -> None:
        send = self._send("Sendrecv", sendbuf, dest, sendtag)
        _exchange(send, self._receive("Sendrecv", recvbuf, source, recvtag), status)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: _Status = None,
    ) -> Any:
        send = self._send("sendrecv", sendobj, dest, sendtag)
        return _exchange(send, self._receive("sendrecv", recvbuf, source, recvtag), status)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: _Status = None,
    ) -> None:
        send = self._send("Sendrecv_replace", buf, dest, sendtag, "copy")
        _exchange(send, self._receive("Sendrecv_replace", buf, source, recvtag), status)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        send = start(self._send("Isendrecv", sendbuf, dest, sendtag, "copy"))
        request = start(self._receive("Isendrecv", recvbuf, source, recvtag))
        request._send = send._state
        return request

    def Isendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0, source: int = ANY, recvtag: int = ANY_TAG
    ) -> Request:
        return self.Isendrecv(buf, dest, sendtag, buf, source, recvtag)

    # Persistent requests

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return Prequest._of(partial(Messages(self).Isend, buf, dest, tag))

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return Prequest._of(partial(Messages(self).Issend, buf, dest, tag))

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return Prequest._of(partial(Messages(self).Ibsend, buf, dest, tag))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return Prequest._of(partial(Messages(self).Irecv, buf, source, tag))

    Rsend_init = Send_init

    # Probes

    def _probe(self, source: int, tag: int, status: _Status, waits: bool) -> bool:
        probe = self._match(Probe, "probe", source, tag)
        probe.waits = waits
        found = NoProc.status if source == PROC_NULL else probe.complete(site(), MESSAGE_TIMEOUT)
        if found and status is not None:
            status._describe(found, getattr(probe, "first", 0))
        return found is not None

    def Probe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: _Status = None) -> bool:
        return self._probe(source, tag, status, True)

    def Iprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: _Status = None) -> bool:
        return self._probe(source, tag, status, False)

    def _claim(self, source: int, tag: int, status: _Status, waits: bool) -> Any:
        claim = self._match(Claim, "Mprobe", source, tag).start(site(), MESSAGE_TIMEOUT)
        if not (waits or claim.ended) and claim.cancel():  # another thread has been quicker
            return None
        claim.wait()
        if status is not None:
            report(claim, status)
        message = Message(MESSAGE_NO_PROC) if source == PROC_NULL else Message._of(claim)
        message._owner = self._state
        return message

    def Mprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: _Status = None) -> Any:
        return self._claim(source, tag, status, True)

    def Improbe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: _Status = None) -> Any:
        is_there = self._probe(source, tag, None, False)
        return self._claim(source, tag, status, False) if is_there else None

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe


def _exchange(send: Started, receive: Started, status: _Status) -> Any:
    send.start(where := site(), MESSAGE_TIMEOUT)
    value = receive.complete(where, MESSAGE_TIMEOUT)
    if send.fault or not send.ended:
        send.wait()
    if status is not None:
        report(receive, status)
    return value
