"""Where each kind of frame goes when it arrives."""

from typing import Protocol

import msgpack

from ringcomm.engine.communicator import Communicator
from ringcomm.engine.connection import OVERHEAD, Connection, ConnectionEvent
from ringcomm.engine.faults import Fault
from ringcomm.engine.messages.envelope import take_layout
from ringcomm.errors import ProtocolError
from ringcomm.transport import frames
from ringcomm.transport.frames import MESSAGE, OF_TRANSFERS, Header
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
        self._engine, self._peer, self._communicators = engine, peer, engine.communicators

    def place(self, header: Header) -> memoryview | None:
        comm = self._communicators.get(header[3])
        if not comm or header[0] not in OF_TRANSFERS or not comm.carries(header[4]):
            return None
        return comm.matching.place((header[4], self._peer.rank, header[5]), header)

    def deliver(self, link: Link, header: Header, payload: memoryview, atomic: bool) -> bool:
        peer, kind, comm = self._peer, header[0], self._communicators.get(header[3])
        if atomic:
            if kind != MESSAGE or header[4] or not comm:
                return False
            return comm.mailbox.fill_posted(peer, link, header, payload, True)
        peer.frames_heard += 1
        peer.credit += header[7]
        if kind in OF_TRANSFERS:
            comm = comm or self._engine.communicator(header[3])
            posted = comm.matching.posted.get(key := (header[4], peer.rank, header[5]))
            if comm.halted and not comm.carries(key[0]):
                peer.consumed(header)
            elif posted and (receiver := posted[0]).fingerprint == header[6]:
                if receiver.take(key, header, payload, link.placed):
                    receiver.go_on()
            else:
                comm.hold(peer, key, header, link.keep(payload))
        elif kind == MESSAGE or kind == frames.ENVELOPE:
            comm = comm or self._engine.communicator(header[3])
            if comm.halted and not comm.takes_messages:
                peer.owe(len(payload) + OVERHEAD)
            elif (
                kind != MESSAGE
                or header[4]
                or not comm.mailbox.fill_posted(peer, link, header, payload, False)
            ):
                comm.mailbox.arrived(peer, header, payload)
        elif kind != frames.CREDIT:
            self._deliver_control(link, header, payload)
        if peer.blocked and header[7]:
            peer.unblock()
        return True

    def _deliver_control(self, link: Link, header: Header, payload: memoryview) -> None:
        engine, peer, (context, call, tag) = self._engine, self._peer, header[3:6]
        match header[0]:
            case frames.CTS:
                peer.cleared((context, call, tag))
            case frames.LAYOUT:
                take_layout(peer, header, payload)
            case frames.MATCHED:
                engine.communicator(context).mailbox.matched(call)
            case frames.GET | frames.ACCUMULATE:
                comm = engine.communicator(context)
                if not comm.halted and (window := comm.windows.get(tag)):
                    window.answer(peer, header, payload)
            case frames.SLOTS:
                engine.communicator(context).voted(peer, bool(tag), link.memory_of(context))
            case frames.FAULT:
                engine.communicator(context).revoke(_read_fault(payload))
            case frames.LOSS:
                engine.lose(_read_fault(payload))
                for comm in list(engine.communicators.values()):
                    comm.mailbox.read_ahead(peer.rank)
            case frames.PING:
                peer.answer_ping(call)
            case frames.PONG:
                peer.take_pong(call, tag)
            case frames.CLOSED:
                peer.keep_waiting(context)
            case frames.BLOCKED:
                peer.repay()
            case frames.GOODBYE:
                peer.change(ConnectionEvent.GOODBYE)
                link.close()
                engine.link_ended(peer, link, None)
            case kind:
                raise ProtocolError(f"a frame is of the unknown kind {kind}")

    def disconnected(self, link: Link, error: Exception | None) -> None:
        self._engine.link_ended(self._peer, link, error)


def _read_fault(payload: memoryview) -> Fault:
    try:
        return Fault.decode(msgpack.unpackb(payload))
    except ValueError:
        raise ProtocolError("a report of a failure cannot be read") from None
