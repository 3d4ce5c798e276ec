"""Messages whose bytes stay on the sender's GPU until a receive says where it wants them.

The envelope goes at once with `ON_GPU` as its route, and is matched like any other. The two ends
then exchange small streams, whose numbers follow that of the envelope's own:

1. The receiver's *destination* names its library and GPU, or nothing.
2. The sender's *answer* names a communicator of the library's, or nothing. With nothing, the bytes
   follow as the envelope's stream. A sender that is closing answers so without being asked.
3. For the library, each end says when it is *ready*: its GPU is free for this transfer.
4. The receiver's *acknowledgement* then says that the bytes have arrived.

Every rank knows this much, because a receiver need not have torch.
"""

from typing import Protocol

import numpy as np

from ringcomm.engine import Call, Communicator, Envelope, Transfer
from ringcomm.support import arrays
from ringcomm.support.arrays import Array

ON_GPU = b"\1"
_PARTS = BODY, DESTINATION, ANSWER, SENDER_READY, RECEIVER_READY, ACKNOWLEDGEMENT = range(6)


class Fetching(Protocol):
    """An envelope's route, once a receive has begun to bring the message to this rank's GPU."""

    async def download(self, call: Call) -> Array | None:
        """The bytes, moved to host memory; `None` if they follow as a stream after all."""


def nothing() -> Array:
    """The destination and the answer that mean host memory. It is also room for any other."""
    return np.zeros(2, np.uint64)


def reserve(comm: Communicator) -> int:
    """The first of the stream numbers for one message."""
    return comm.execute(lambda: min(comm.unique_id() for _ in _PARTS))


class Handshake:
    """One end of the exchange about one message."""

    def __init__(self, comm: Communicator, call: Call, partner: int, stream: int) -> None:
        self._comm, self._counters = comm, call.counters
        self.partner, self._stream = partner, stream

    def send(self, part: int, data: Array) -> Transfer:
        return self._open(part, data, send=True)

    def receive(self, part: int, room: Array) -> Transfer:
        return self._open(part, room, send=False)

    def _open(self, part: int, array: Array, *, send: bool) -> Transfer:
        number, row = self._stream + part, arrays.raw(array)
        return self._comm.stream(number, self.partner, row, self._counters, send=send)


def ask(
    comm: Communicator, call: Call, envelope: Envelope, destination: Array
) -> tuple[Handshake, Transfer, Array]:
    """Send the destination. Returns the handshake, the transfer of the answer, and its room."""
    handshake = Handshake(comm, call, comm.messages.sender_of(envelope), envelope.stream)
    envelope.route, answer = None, nothing()
    handshake.send(DESTINATION, destination)
    return handshake, handshake.receive(ANSWER, answer), answer


async def bring_to_host(comm: Communicator, call: Call, envelope: Envelope) -> None:
    """See that the bytes are in the envelope, or else follow as its stream."""
    if envelope.route == ON_GPU:
        ask(comm, call, envelope, nothing())
    else:  # an earlier receive began to fetch it, and gave up
        fetching: Fetching = envelope.route
        envelope.data, envelope.route = await fetching.download(call), None
