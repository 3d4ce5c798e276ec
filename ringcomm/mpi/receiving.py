"""Receives that match as MPI's do, by type and not by shape, and matched probes."""

from functools import partial
from typing import Any

import numpy as np

from ringcomm import engine
from ringcomm.engine import OBJECT, Envelope, Fault
from ringcomm.mpi import buffers, job
from ringcomm.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_TRUNCATE
from ringcomm.mpi.errors import MPIError
from ringcomm.mpi.handles import Handle
from ringcomm.mpi.pickling import pickle
from ringcomm.mpi.requests import NoProc, Request, Started, Status, report
from ringcomm.support.arrays import EMPTY, Layout


class Receive(engine.Receive):
    """Takes any message whose elements fit at the start of its buffer."""

    first = 0
    """The engine's number for the rank that the user calls 0."""
    is_object = False

    def expect(self, buf: Any) -> None:
        row, self.finish = buffers.incoming(buf)
        self.into(row)

    def expect_object(self) -> None:
        self.fingerprint, self.is_object, self.finish = OBJECT, True, pickle.loads

    def takes(self, envelope: Envelope) -> bool:
        sent, target = envelope.layout, self.target
        if target is None:
            fits = sent.dtype == EMPTY.dtype or not sent.nbytes
        elif envelope.is_object:
            fits = target.itemsize == 1
        else:
            fits = not sent.nbytes or buffers.may_receive(sent.dtype, target.dtype)
        if not fits or (target is not None and sent.nbytes > target.nbytes):
            return self._refuse(envelope, is_too_long=fits)
        envelope.is_object = target is None
        if target is not None:
            self.target = np.ndarray(sent.shape, sent.dtype, target if sent.nbytes else None)
        return super().takes(envelope)

    def _refuse(self, envelope: Envelope, is_too_long: bool) -> bool:
        sender = self.mailbox.sender_of(envelope)
        sent = f"a pickle of {envelope.layout.nbytes} bytes" if envelope.is_object else None
        wanted = "a pickle" if self.target is None else Layout.of(self.target)
        text = (
            f"{self.context.name(sender)} sent {sent or envelope.layout} with tag {envelope.tag},"
            f" but {self.context.name(self.context.rank)} expects {wanted} in {self.describe()}"
        )
        if is_too_long:
            self.error = MPIError(ERR_TRUNCATE, text)
        self.stop(Fault("mismatch", (sender,), text))
        return False


class Claim(engine.Claim):
    """Takes a message of any kind."""

    first = 0

    def takes(self, envelope: Envelope) -> bool:
        if envelope.is_object:
            self.fingerprint = OBJECT
        return super().takes(envelope)


class _Claimed(Receive):
    def __init__(self, name: str, claim: Claim) -> None:
        assert claim.status
        super().__init__(claim.mailbox, name, claim.status.src, claim.status.tag)
        self.first, self._claimed = claim.first, claim.value

    def post(self, queues: Any = None) -> None:
        self.run(partial(self.takes, self._claimed))


def complete(receive: Started, status: Status | None) -> Any:
    value = receive.complete(job.site(), job.MESSAGE_TIMEOUT)
    if status is not None:
        report(receive, status)
    return value


def start(request: Started) -> Request:
    return Request._of(request.start(job.site(), job.MESSAGE_TIMEOUT))


class Message(Handle[Any]):
    """A message that a probe has matched, and that no other receive can take."""

    _ERROR = -3
    _owner: object = None
    """Keeps the communicator open."""

    def _receive(self, name: str, buf: Any) -> Started:
        claim = self._open
        if not self._name:
            self._state = None
        if isinstance(claim, NoProc):
            return claim
        receive = _Claimed(name, claim)
        receive.expect_object() if name.islower() else receive.expect(buf)
        return receive

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        complete(self._receive("Mrecv", buf), status)

    def recv(self, status: Status | None = None) -> Any:
        return complete(self._receive("mrecv", None), status)

    def Irecv(self, buf: Any) -> Request:
        return start(self._receive("Imrecv", buf))

    def irecv(self) -> Request:
        return start(self._receive("imrecv", None))

    @classmethod
    def Probe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return comm.Mprobe(source, tag, status)

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return comm.Improbe(source, tag, status)

    probe, iprobe = Probe, Iprobe


Message._predefine("MESSAGE_NULL")
MESSAGE_NO_PROC = Message._predefine("MESSAGE_NO_PROC", NoProc())
