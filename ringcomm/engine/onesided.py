"""One-sided transfers: one rank sends a GET or an ACCUMULATE, and the owner's engine answers it.

The frame names an exposed array. Both ends then run an ordinary stream, so the transfer is
pipelined and under flow control like any other.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ringcomm.engine.call import Call
from ringcomm.engine.communicator import Communicator
from ringcomm.engine.completion import Completion
from ringcomm.engine.connection import Connection
from ringcomm.engine.progress import locked
from ringcomm.engine.transfer import Transfer, stream
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import ACCUMULATE, GET, Header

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
        self._running: dict[Transfer, bool] = {}  # with whether this rank asked for it
        self._accumulates_received = 0
        self._answered = Completion()
        """Ends as the next request is answered."""
        comm.windows[number] = self
        comm.progress.claim(1)

    @locked
    def close(self) -> None:
        if self._comm.windows.get(self._number) is self:
            del self._comm.windows[self._number]
            self.progress.claim(-1)

    @locked
    def start(self, owner: int, index: int, array: Array, *, accumulate: bool) -> Transfer:
        """Add `array` to `owner`'s exposed array number `index`; or else fill it from that."""
        comm, kind = self._comm, ACCUMULATE if accumulate else GET
        number = comm.unique_id()
        comm.peers[owner].send((kind, comm.id, number, self._number, 0, 0), _INDEX.pack(index))
        return self._stream(kind, number, owner, index, array, own=True)

    def accumulate_locally(self, index: int, start: int, values: Array) -> None:
        """Add `values` to this rank's own total. Call this inside the engine, which adds too."""
        _, total, reduction = self._exposed[index]
        total = total[start : start + len(values)]
        self.progress.quietly(reduction.kernel(portable=False), total, values, total)

    def answer(self, peer: Connection, header: Header, payload: memoryview) -> None:
        comm, kind, number = self._comm, header[0], header[4]
        rank, index = comm.rank_of(peer.rank), int.from_bytes(payload, "little")
        if index >= len(self._exposed) or rank is None or number in comm.streams:
            raise ProtocolError("a request does not fit its window")
        source, total, _ = self._exposed[index]
        self._accumulates_received += kind == ACCUMULATE
        self._stream(kind, number, rank, index, source if kind == GET else total, own=False)
        answered, self._answered = self._answered, Completion()
        answered.end()

    def _stream(
        self, kind: int, number: int, rank: int, index: int, array: Array, *, own: bool
    ) -> Transfer:
        comm, reduction = self._comm, None if kind == GET else self._exposed[index].reduction
        counters = comm.counters["window.gather" if kind == GET else "window.scatter_accumulate"]
        send = own == (kind == ACCUMULATE)
        transfer = stream(comm, number, rank, array, counters, send=send, reduction=reduction)
        self._running[transfer] = own
        transfer.then(partial(self._ended, transfer))
        return transfer

    def _ended(self, transfer: Transfer) -> None:
        if not transfer.fault:  # one that has failed stays, for the end of the epoch to raise
            del self._running[transfer]

    # For the bodies of calls. Any number of them may wait for the same transfers.

    async def wait(self, call: Call, transfers: Iterable[Transfer] | None = None) -> None:
        """Wait for `transfers`, or else for all that this rank has started."""
        own = [transfer for transfer, is_own in self._running.items() if is_own]
        for transfer in own if transfers is None else transfers:
            await call.watch(transfer)

    async def drain(self, call: Call, accumulates: int) -> None:
        """Wait until so many ACCUMULATEs have been received in all, and no transfer is running."""
        while self._running or self._accumulates_received < accumulates:
            await call.watch(next(iter(self._running), self._answered))
