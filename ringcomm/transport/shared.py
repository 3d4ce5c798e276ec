"""Links between ranks on one host: payloads in shared memory, headers on a local socket.

Each rank has one *outbox*, which all its neighbours map, so memory grows with the number of ranks
and not with its square. The sender copies a payload into free slots and sends a header that names
them. The receiver reduces straight out of those slots, which are its own until it gives them back,
so nothing is overwritten however late it reads.

It gives them back with its next payload inside, if it has one. Writing to memory that this core has
just read is about twice as fast as writing to memory that another core has.

No flag lives in shared memory. Every hand-over passes through the socket, which orders memory on
every processor, lets a waiting rank sleep, and ends when the peer dies.

A peer may sit on slots for ever, so once the outbox runs short the sender marks its frames urgent,
and those make the peer give back all it has. It waits only for an urgent frame of the same link,
and then leaves half the outbox to the other links. With no such frame and no room, the payload goes
through the socket: no peer holds up another.
"""

import logging
import mmap
import os
from collections import deque

from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.support.memory import copy_bytes, create_shared_memory
from ringcomm.transport import cma
from ringcomm.transport.frames import HEADER, NOTHING, RELEASE, Frame
from ringcomm.transport.link import Link
from ringcomm.transport.streams import Stream

log = logging.getLogger("ringcomm")
_SLOT = 128 * limits.KIB
_SLOTS = 64  # a set of slots is a 64-bit mask
_SLOTS_PER_LINK = 24
_SMALL = 8 * limits.KIB  # up to here the socket is quicker
_SKEW = 2048 + 16
"""Where in a page the slots start. Large arrays start 16 bytes into theirs, and AMD's Zen 3 copies
15 times slower when the target lies that little further into its page than the source."""
OUTBOX_SIZE = _SLOT * _SLOTS + 4 * limits.KIB

# A header's flags
_URGENT = 1
_RETURNED = 2
"""The slots are the receiver's."""


def _put(payload: memoryview, memory: memoryview, available: int) -> int:
    """Copy `payload` to the lowest run of `available` slots that it fits. Returns them, or 0."""
    length = len(payload)
    needed = (1 << -(-length // _SLOT)) - 1
    while first := available & -available:
        if available & (slots := first * needed) == slots:
            start = (first.bit_length() - 1) * _SLOT + _SKEW
            copy_bytes(memory[start : start + length], payload)
            return slots
        available &= available + first  # drops the lowest run
    return 0


class Outbox:
    def __init__(self) -> None:
        """Raises `OSError` where shared memory cannot be had."""
        self.fd = create_shared_memory(OUTBOX_SIZE)
        self.memory = memoryview(mmap.mmap(self.fd, OUTBOX_SIZE))
        self.free = (1 << _SLOTS) - 1

    def close(self) -> None:
        self.memory = NOTHING  # unmaps, once the last view of it is gone
        os.close(self.fd)


class SharedLink(Link):
    """A sink must be done with a payload before it sends, which may reuse the payload's slots."""

    transport = "shm"
    _largest_inline = _SMALL

    def __init__(
        self, stream: Stream, buffer_size: int, mine: Outbox, theirs: mmap.mmap, pid: int
    ) -> None:
        super().__init__(stream, buffer_size)
        self._pid = pid  # 0 if the peer's memory cannot be read
        self._outbox = mine
        self._theirs = memoryview(theirs)
        self._waiting: deque[Frame] = deque()
        self._lent = 0  # my slots that the peer has
        self._urgent = 0  # those of them that it will give back promptly
        self._borrowed = 0  # its slots that I have
        self._recalled = False

    def send(self, frame: Frame) -> bool:
        if not self._waiting and (left := self._try_send(frame)) is not None:
            return left
        self._waiting.append(frame)
        return False

    def _try_send(self, frame: Frame) -> bool | None:
        """As `send`, or `None` if the frame must wait for slots."""
        f, length = frame, len(frame.payload)
        slots = flags = 0
        if length > _SMALL and not self.closed:
            if self._borrowed and (slots := _put(f.payload, self._theirs, self._borrowed)):
                self._borrowed, flags = self._borrowed ^ slots, _RETURNED
            elif slots := self._lend(f.payload):
                flags = _URGENT if slots & self._urgent else 0
            elif self._urgent:
                return None
        elif self._recalled and self._borrowed and not length:  # it saves a frame of its own
            slots, self._borrowed, flags = self._borrowed, 0, _RETURNED
        header = HEADER.pack(
            f.kind, flags, length, f.context, f.call, f.step, f.fingerprint, f.credit, slots
        )
        if not slots:
            return self._write(header, frame)
        self._write(header, Frame(f.kind))
        return True

    def _lend(self, payload: memoryview) -> int:
        """Copy `payload` to slots of the outbox and return them, if this link may have them."""
        outbox, lent = self._outbox, self._lent.bit_count()
        if self._urgent and (lent >= _SLOTS_PER_LINK or outbox.free.bit_count() < _SLOTS // 2):
            return 0
        slots = _put(payload, outbox.memory, outbox.free)
        outbox.free ^= slots
        self._lent |= slots
        if lent >= _SLOTS_PER_LINK // 2 or outbox.free.bit_count() < _SLOTS * 3 // 4:
            self._urgent |= slots
        return slots

    def _in_slots(self, flags: int, slots: int, length: int) -> memoryview:
        start = ((slots & -slots).bit_length() - 1) * _SLOT + _SKEW
        if length > limits.FRAME or start + length > OUTBOX_SIZE:
            raise ProtocolError("a frame lies outside the shared memory")
        if flags & _RETURNED:
            self._take_back(slots)
            return self._outbox.memory[start : start + length]
        self._borrowed |= slots
        self._recalled = bool(flags & _URGENT)
        return self._theirs[start : start + length]

    def redeem(self, ticket: memoryview, target: memoryview) -> bool:
        try:
            return bool(self._pid) and cma.redeem(self._pid, ticket, target)
        except PermissionError as error:
            text = "cannot read the memory of process %d (%s): single_copy=False would be faster"
            log.warning(text, self._pid, error.strerror)
            self._pid = 0
            return False

    def settle(self) -> None:
        if self._waiting:
            self._send_waiting()
        if self._recalled:
            if self._borrowed:
                self._try_send(Frame(RELEASE))
            self._recalled = False

    def _take_back(self, slots: int) -> None:
        if slots & ~self._lent:
            raise ProtocolError("a frame gives back shared memory that was not lent")
        self._lent ^= slots
        self._urgent &= ~slots
        self._outbox.free |= slots

    def _send_waiting(self) -> None:
        waiting = self._waiting
        while waiting and (left := self._try_send(waiting[0])) is not None:
            frame = waiting.popleft()
            if left:
                frame.left()

    def close(self) -> None:
        """What is lent stays out of use: an evicted peer may yet wake, and write to it."""
        super().close()
        self._waiting.clear()
        self._theirs = NOTHING
