"""One-sided transfers: one rank sends a GET or an ACCUMULATE, and the owner's engine answers it.

The frame names an exposed array. Both ends then run an ordinary stream, so the transfer is
pipelined and under flow control like any other.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ringcomm.engine.call import Call
from ringcomm.engine.communicator import Communicator
from ringcomm.engine.connection import Connection
from ringcomm.engine.faults import Fault
from ringcomm.engine.progress import locked
from ringcomm.engine.request import EngineRequest
from ringcomm.engine.transfer import Transfer
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import ACCUMULATE, GET, Frame

_INDEX = struct.Struct("<Q")


class Exposed(NamedTuple):
    source: Array
    """The bytes that a GET reads."""
    total: Array
    """The numbers that an ACCUMULATE is added to."""
    reduction: Reduction


class Exposure:
    """One rank's requests and answers during one epoch of the window with that `number`."""

    def __init__(self, comm: Communicator, number: int, exposed: Sequence[Exposed]) -> None:
        self._comm, self.progress, self._number = comm, comm.progress, number
        self._exposed = exposed
        self._running: dict[Transfer, int] = {}  # with the rank at the other end
        self._own: set[Transfer] = set()
        self._accumulates_received = 0
        self._watchers: dict[EngineRequest, Callable[[], bool]] = {}
        self._fault: Fault | None = None
        comm.windows[number] = self._answer
        comm.keep_progressing(1)

    def close(self) -> None:
        del self._comm.windows[self._number]
        self._comm.keep_progressing(-1)

    @locked
    def start(self, owner: int, index: int, array: Array, *, accumulate: bool) -> Transfer:
        """Add `array` to `owner`'s exposed array number `index`; or else fill it from that."""
        comm, kind = self._comm, ACCUMULATE if accumulate else GET
        stream, payload = comm.unique_id(), memoryview(_INDEX.pack(index))
        comm.peers[owner].send(Frame(kind, comm.id, stream, self._number, 0, payload))
        transfer = self._stream(kind, stream, owner, index, array, send=accumulate)
        if not transfer.done:
            self._own.add(transfer)
        return transfer

    @locked
    def accumulate_locally(self, index: int, start: int, values: Array) -> None:
        """Add `values` to this rank's own total, which the engine may be adding to as well."""
        _, total, reduction = self._exposed[index]
        total = total[start : start + len(values)]
        self.progress.quietly(reduction.kernel(portable=False), total, values, total)

    def _answer(self, peer: Connection, frame: Frame) -> None:
        comm, rank = self._comm, self._comm.rank_of(peer.rank)
        index = int.from_bytes(frame.payload, "little")
        if index >= len(self._exposed) or rank is None or frame.call in comm.calls:
            raise ProtocolError("a request does not fit its window")
        source, total, _ = self._exposed[index]
        self._accumulates_received += frame.kind == ACCUMULATE
        array = source if frame.kind == GET else total
        self._stream(frame.kind, frame.call, rank, index, array, send=frame.kind == GET)

    def _stream(
        self, kind: int, stream: int, rank: int, index: int, array: Array, *, send: bool
    ) -> Transfer:
        comm, reduction = self._comm, None if kind == GET else self._exposed[index].reduction
        counters = comm.counters("window.gather" if kind == GET else "window.scatter_accumulate")
        transfer = comm.stream(stream, rank, array, counters, send=send, reduction=reduction)
        self._running[transfer] = rank
        if transfer.done:
            self._ended(transfer)
        else:
            transfer.wake = partial(self._ended, transfer)
        return transfer

    def _ended(self, transfer: Transfer) -> None:
        del self._running[transfer]
        self._own.discard(transfer)
        transfer.wake = None
        self._fault = self._fault or transfer.fault
        self._review()

    # Waiting. Any number of calls may wait for the same transfers.

    async def wait(self, call: Call, transfers: Iterable[Transfer] | None = None) -> None:
        """Wait for `transfers`, or else for all that this rank has started."""
        for transfer in self._comm.execute(list, self._own if transfers is None else transfers):
            if (owner := self._running.get(transfer)) is not None:
                call.partner = owner  # a timeout then names this rank
                await call.wait(self._watch(call, partial(getattr, transfer, "done")))
            if transfer.fault:
                raise transfer.fault.error()

    async def drain(self, call: Call, accumulates: int) -> None:
        """Wait until so many ACCUMULATEs have been received in all, and no transfer is running."""

        def drained() -> bool:
            return self._accumulates_received >= accumulates and not self._running

        await call.wait(self._watch(call, drained))

    @locked
    def _watch(self, call: Call, reached: Callable[[], bool]) -> EngineRequest:
        call.add(request := EngineRequest())
        self._watchers[request] = reached
        self._review()
        return request

    def _review(self) -> None:
        for request, reached in list(self._watchers.items()):
            if fault := self._fault or self._comm.fault:
                request.stop(fault)
            elif reached():
                request.finish()
            if request.done:
                del self._watchers[request]
