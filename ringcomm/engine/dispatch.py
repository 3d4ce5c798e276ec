"""Where each kind of frame goes when it arrives."""

from typing import Protocol

import msgpack

from ringcomm.engine.communicator import Communicator
from ringcomm.engine.connection import Connection, ConnectionEvent
from ringcomm.engine.faults import Fault
from ringcomm.errors import ProtocolError
from ringcomm.transport import frames
from ringcomm.transport.frames import Frame
from ringcomm.transport.link import Link


class Handler(Protocol):
    """The engine, as the dispatcher sees it."""

    communicators: dict[int, Communicator]

    def communicator(self, id: int) -> Communicator: ...
    def lose(self, loss: Fault) -> None: ...
    def link_ended(self, peer: Connection, link: Link, error: Exception | None) -> None: ...


class Dispatcher:
    """The sink of one peer's links."""

    def __init__(self, engine: Handler, peer: Connection) -> None:
        self._engine, self._peer = engine, peer

    def place(self, frame: Frame, length: int) -> memoryview | None:
        comm = self._engine.communicators.get(frame.context)
        if not comm or frame.kind not in frames.OF_TRANSFERS or not comm.carries(frame.call):
            return None
        return comm.matching.place((frame.call, self._peer.rank, frame.tag), frame, length)

    def deliver(self, link: Link, frame: Frame, placed: bool) -> None:
        engine, peer, kind = self._engine, self._peer, frame.kind
        peer.frames_heard += 1
        peer.credit += frame.credit
        if kind in frames.OF_TRANSFERS:
            engine.communicator(frame.context).arrived(peer, link, frame, placed)
        elif kind in (frames.MESSAGE, frames.ENVELOPE):
            if (comm := engine.communicator(frame.context)).halted and not comm.takes_messages:
                peer.consumed(frame)
            else:
                comm.messages.arrived(peer, frame)
        elif kind != frames.CREDIT:
            self._deliver_control(link, frame)
        if peer.blocked and frame.credit:
            peer.unblock()

    def _deliver_control(self, link: Link, frame: Frame) -> None:
        engine, peer = self._engine, self._peer
        match frame.kind:
            case frames.CTS | frames.FIN:
                peer.answered(frame)
            case frames.GET | frames.ACCUMULATE:
                comm = engine.communicator(frame.context)
                if not comm.halted and (answer := comm.windows.get(frame.tag)):
                    answer(peer, frame)
            case frames.SLOTS:
                engine.communicator(frame.context).voted(peer, frame, link.memory_of(frame))
            case frames.FAULT:
                engine.communicator(frame.context).revoke(_read_fault(frame))
            case frames.LOSS:
                engine.lose(_read_fault(frame))
                for comm in list(engine.communicators.values()):
                    comm.messages.read_ahead(peer.rank)
            case frames.PING:
                peer.answer_ping(frame)
            case frames.PONG:
                peer.take_pong(frame)
            case frames.CLOSED:
                peer.keep_waiting(frame.context)
            case frames.BLOCKED:
                peer.repay()
            case frames.GOODBYE:
                peer.change(ConnectionEvent.GOODBYE)
                link.close()
                engine.link_ended(peer, link, None)
            case _:
                raise ProtocolError(f"a frame is of the unknown kind {frame.kind}")

    def disconnected(self, link: Link, error: Exception | None) -> None:
        self._engine.link_ended(self._peer, link, error)


def _read_fault(frame: Frame) -> Fault:
    try:
        return Fault.decode(msgpack.unpackb(frame.payload))
    except ValueError:
        raise ProtocolError("a report of a failure cannot be read") from None
