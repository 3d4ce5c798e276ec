"""Messages whose bytes stay on the sender's GPU until a receive says where it wants them.

The letter goes at once, and is matched like any other. Then the two ends talk, in small streams
whose numbers follow that of the letter's own:

1. The receiver's *wish* names its library and GPU, or nothing.
2. The sender's *answer* names a communicator, or nothing. With nothing, the bytes follow as the
   letter's stream. A sender that is closing answers so without waiting for a wish.
3. For the library, each end says when it is *set*: its GPU is free for this transfer.
4. The receiver's *receipt* then says that the bytes have arrived.

This much is known to every rank, since a receiver need not have torch. It all needs the lock.
"""

import numpy as np

from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.mailbox import Letter
from ringcomm.engine.transfer import Transfer
from ringcomm.support import arrays
from ringcomm.support.arrays import Array

MARK = b"\1"
"""Ends the letter of a held message."""
_PARTS = BODY, WISH, ANSWER, SENDER_SET, RECEIVER_SET, RECEIPT = range(6)


def nothing() -> Array:
    """The wish and the answer that mean host memory; also room for any."""
    return np.zeros(2, np.uint64)


def reserve(context: Context) -> int:
    """The first of the stream numbers for one message."""
    return min(context.unique_id() for _ in _PARTS)


class Line:
    """One end of the talk about one message."""

    def __init__(self, call: Call, partner: int, stream: int) -> None:
        self._call, self.partner, self._stream = call, partner, stream

    def say(self, part: int, words: Array) -> Transfer:
        return self._open(part, words, send=True)

    def hear(self, part: int, room: Array) -> Transfer:
        return self._open(part, room, send=False)

    def _open(self, part: int, array: Array, *, send: bool) -> Transfer:
        call, number = self._call, self._stream + part
        return call.context.stream(
            number, self.partner, arrays.raw(array), send=send, part_of=call.spec.text
        )


def ask(call: Call, letter: Letter, wish: Array) -> tuple[Line, Transfer, Array]:
    """Send the wish. Returns the line, and the transfer that fills the answer, and that."""
    line, answer = Line(call, call.context.rank_of(letter.sender), letter.stream), nothing()
    letter.held = False
    line.say(WISH, wish)
    return line, line.hear(ANSWER, answer), answer
