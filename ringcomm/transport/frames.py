"""The unit that links carry."""

import struct
from typing import Final, Protocol

HEADER: Final = struct.Struct("<HHI6Q8x")
"""kind, flags, length, context, call, step, fingerprint, credit, slots.

`flags` and `slots` belong to shared memory and are zero over TCP. At 64 bytes, the header
leaves the payload behind it aligned for any dtype.
"""

NOTHING: Final = memoryview(b"")
RELEASE: Final = 0
"""The kind of a frame that only gives slots back. Every other kind is the engine's to define."""


class Sender(Protocol):
    def step_done(self) -> None:
        """A frame that had to wait has left, so its payload may be reused."""


class Frame:
    """A payload, and the numbers by which the receiver knows what it is for."""

    __slots__ = (
        *("call", "context", "credit", "fingerprint", "kind", "step"),
        *("header", "payload", "sender"),
    )

    header: bytes
    """While the frame is queued on a socket, the part of its header that is still to write."""

    def __init__(
        self,
        kind: int,
        context: int = 0,
        call: int = 0,
        step: int = 0,
        fingerprint: int = 0,
        payload: memoryview = NOTHING,
        credit: int = 0,
    ) -> None:
        self.kind = kind
        self.context = context
        self.call = call
        self.step = step
        self.fingerprint = fingerprint
        self.payload = payload
        self.credit = credit
        self.sender: Sender | None = None

    def unpin(self) -> None:
        """Copy the payload, so that the memory it lay in is never read again."""
        self.payload = memoryview(self.payload.tobytes())

    def left(self) -> None:
        """Tell whoever waits that the frame is on its way."""
        sender, self.sender = self.sender, None
        if sender:
            sender.step_done()
