"""The unit that links carry: its kinds and its header. docs/protocol.md has their fields."""

import struct
from collections.abc import Callable
from typing import Final

RELEASE: Final = 0
"""Only gives blocks of shared memory back. It never reaches the engine."""
EAGER: Final = 1
"""One message of a transfer, sent on credit."""
RTS: Final = 2
"""Request to send: stands for a message that there was no credit for."""
CTS: Final = 3
"""Clear to send: the receive for an RTS is posted."""
DATA: Final = 4
"""The message that a CTS asked for."""
MATCHED: Final = 5
"""A receive has matched the message of a synchronous send."""
CREDIT: Final = 6
"""Only gives credit back, as any frame can."""
MESSAGE: Final = 7
"""A whole point-to-point message, sent on credit."""
ENVELOPE: Final = 8
"""The start of a point-to-point message whose data follows as a stream."""
GET: Final = 9
ACCUMULATE: Final = 10
"""These two start a one-sided transfer, with no call on the receiver's side."""
FAULT: Final = 11
"""A communicator has failed."""
LOSS: Final = 12
"""A rank is lost."""
PING: Final = 13
"""Asks for a PONG."""
GOODBYE: Final = 14
"""The last frame from a rank that leaves cleanly."""
SLOTS: Final = 15
"""A rank's vote on whether a communicator has slots. A host's first rank sends their memory."""
BLOCKED: Final = 16
"""A message waits for credit, so whatever is owed should be given back without delay."""
PONG: Final = 17
"""The answer to a PING. It goes on every link, behind all that was sent before."""
CLOSED: Final = 18
"""The sender has closed this communicator. Sends that wait for credit on it must stay blocked."""
LAYOUT: Final = 19
"""The dtype and shape of the arrays whose `MESSAGE`s have this fingerprint, ahead of the first."""

OF_TRANSFERS: Final = frozenset({EAGER, RTS, DATA})

HEADER: Final = struct.Struct("<HHI6Q8x")
"""kind, flags, length, context, call, tag, fingerprint, credit, blocks.

`flags` and `blocks` belong to shared memory, and are zero over TCP. At 64 bytes, the header leaves
the payload behind it aligned for any dtype.
"""
pack_header, unpack_header = HEADER.pack, HEADER.unpack_from
Header = tuple[int, int, int, int, int, int, int, int, int]
Fields = tuple[int, int, int, int, int, int]
"""The part of a header that the engine chooses: kind, context, call, tag, fingerprint, credit."""
Payload = bytes | memoryview


class Frame:
    """A frame that could not be sent at once."""

    header = b""
    """While the frame is queued on a link, the part of its header that is still to be written."""
    on_sent: Callable[["Frame"], None] | None = None
    """Called once the frame has left, so that its payload may be reused."""

    def __init__(self, fields: Fields, payload: Payload) -> None:
        self.fields, self.payload = fields, payload

    def sent(self) -> None:
        callback, self.on_sent = self.on_sent, None
        if callback:
            callback(self)
