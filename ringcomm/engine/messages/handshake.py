"""Messages whose bytes stay on the sender's GPU until a receive says where it wants them.

The envelope goes at once with `ON_GPU` as its route, and is matched like any other. The two ends
then exchange small streams, whose numbers follow that of the envelope's own:

1. The receiver's *destination* names its library and GPU, or nothing.
2. The sender's *answer* names a communicator of the library's, or nothing. With nothing, the bytes
   follow as the envelope's stream. A sender that is closing answers so without being asked.
3. For the library, each end says when it is *ready*: its GPU is free for this transfer.
4. The sender says that the bytes were *sent* whole, and the receiver *acknowledges* them.

Every rank knows this much, because a receiver need not have torch.
"""

from typing import Protocol

import numpy as np

from ringcomm.engine.completion import ENDED, Completion
from ringcomm.engine.context import Context
from ringcomm.engine.messages.envelope import Envelope
from ringcomm.engine.messages.mailbox import Mailbox
from ringcomm.engine.stats import Counters
from ringcomm.engine.transfer import Transfer, stream
from ringcomm.support import arrays
from ringcomm.support.arrays import Array

ON_GPU = b"\1"
_PARTS = BODY, DESTINATION, ANSWER, SENDER_READY, RECEIVER_READY, SENT, ACKNOWLEDGEMENT = range(7)


class Fetching(Protocol):
    """An envelope's route, once a receive has begun to bring the message to this rank's GPU."""

    def download(self, envelope: Envelope) -> Completion:
        """Ends once the bytes are in the envelope, or are known to follow as its stream."""


def nothing() -> Array:
    """The destination and the answer that mean host memory. It is also room for any other."""
    return np.zeros(2, np.uint64)


def reserve(context: Context) -> int:
    """The first of the stream numbers for one message, which follow each other."""
    while True:
        first, *others = [context.unique_id() for _ in _PARTS]
        if others[-1] == first + len(others):  # or else another thread took one in between
            return first


class Handshake:
    """One end of the exchange about one message."""

    def __init__(self, context: Context, counters: Counters, partner: int, number: int) -> None:
        self._context, self._counters = context, counters
        self.partner, self._number = partner, number

    def send(self, part: int, data: Array) -> Transfer:
        return self._open(part, data, send=True)

    def receive(self, part: int, room: Array) -> Transfer:
        return self._open(part, room, send=False)

    def _open(self, part: int, array: Array, *, send: bool) -> Transfer:
        number, row = self._number + part, arrays.raw(array)
        return stream(self._context, number, self.partner, row, self._counters, send=send)


def ask(
    mailbox: Mailbox, envelope: Envelope, counters: Counters, destination: Array
) -> tuple[Handshake, Transfer, Array]:
    """Send the destination. Returns the handshake, the transfer of the answer, and its room."""
    handshake = Handshake(mailbox.context, counters, mailbox.sender_of(envelope), envelope.number)
    envelope.route, answer = None, nothing()
    handshake.send(DESTINATION, destination)
    return handshake, handshake.receive(ANSWER, answer), answer


def bring_to_host(mailbox: Mailbox, envelope: Envelope, counters: Counters) -> Completion:
    """Ends once the bytes are in the envelope, or else follow as its stream."""
    if envelope.route == ON_GPU:
        ask(mailbox, envelope, counters, nothing())
        return ENDED
    fetching: Fetching = envelope.route  # an earlier receive began to fetch it, and gave up
    return fetching.download(envelope)
