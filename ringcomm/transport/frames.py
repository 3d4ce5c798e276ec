"""The unit that links carry: its kinds and its header. docs/architecture.md has their fields."""

import struct
from typing import Final, Protocol

RELEASE: Final = 0
"""Only gives blocks of shared memory back. It never reaches the engine."""
EAGER: Final = 1
"""One message of a transfer, sent on credit."""
RTS: Final = 2
"""Request to send: stands for a message that there was no credit for, or that CMA can read."""
CTS: Final = 3
"""Clear to send: the receive for an RTS is posted."""
DATA: Final = 4
"""The message that a CTS asked for."""
FIN: Final = 5
"""The message of an RTS has been read by CMA, so it need not be sent."""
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

OF_TRANSFERS: Final = frozenset({EAGER, RTS, DATA})
ON_CREDIT: Final = frozenset({EAGER, MESSAGE, ENVELOPE})

HEADER: Final = struct.Struct("<HHI6Q8x")
"""kind, flags, length, context, call, tag, fingerprint, credit, blocks.

`flags` and `blocks` belong to shared memory, and are zero over TCP. At 64 bytes, the header leaves
the payload behind it aligned for any dtype.
"""
pack_header, _unpack = HEADER.pack, HEADER.unpack_from
NOTHING: Final = memoryview(b"")
Payload = bytes | memoryview
Expected = tuple[int, int, int, int, int, int, int]
"""The fields of a header, as far as its fingerprint."""


class Sender(Protocol):
    def sent(self) -> None:
        """A frame that had to wait has left, so its payload may be reused."""


class Frame:
    """A payload, and the numbers by which the receiver knows what it is for."""

    __slots__ = (
        *("call", "context", "credit", "fingerprint", "kind", "tag"),
        *("header", "payload", "sender"),
    )

    header: bytes
    """While the frame is queued on a link, the part of its header that is still to be written."""

    def __init__(
        self,
        kind: int,
        context: int = 0,
        call: int = 0,
        tag: int = 0,
        fingerprint: int = 0,
        payload: memoryview = NOTHING,
        credit: int = 0,
    ) -> None:
        self.kind = kind
        self.context = context
        self.call = call
        self.tag = tag
        self.fingerprint = fingerprint
        self.payload = payload
        self.credit = credit
        self.sender: Sender | None = None

    def pack(self, flags: int = 0, blocks: int = 0) -> bytes:
        f = self
        return pack_header(
            f.kind, flags, len(f.payload), f.context, f.call, f.tag, f.fingerprint, f.credit, blocks
        )

    def copy_payload(self) -> None:
        """Copy the payload, so that the memory it lay in is never read again."""
        self.payload = memoryview(self.payload.tobytes())

    def sent(self) -> None:
        """Tell whoever waits that the frame is on its way."""
        sender, self.sender = self.sender, None
        if sender:
            sender.sent()


class FrameWithMemory(Frame):
    """A link within a host also passes `fd` to the peer, which must stay open until then."""

    __slots__ = ("fd",)

    def __init__(self, frame: Frame, fd: int) -> None:
        super().__init__(frame.kind, frame.context, frame.call, frame.tag)
        self.fd = fd


def unpack(data: memoryview, position: int) -> tuple[Frame, int, int, int]:
    """The frame whose header is at `position`, still empty; and its length, flags and blocks."""
    kind, flags, length, context, call, tag, fingerprint, credit, blocks = _unpack(data, position)
    return Frame(kind, context, call, tag, fingerprint, NOTHING, credit), length, flags, blocks


def credit_if(data: memoryview, expected: Expected) -> int | None:
    """The credit in the header at the start of `data`, if that is the `expected` header."""
    header: tuple[int, ...] = _unpack(data)
    return header[7] if header[:7] == expected else None
