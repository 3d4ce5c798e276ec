"""Links between ranks on one host: payloads in shared memory, headers on a local socket.

Each rank has one *outbox*, which all its neighbours map, so memory grows with the number of ranks
and not with its square. The sender copies a payload into free slots and sends a header that names
them. The receiver reduces straight out of those slots, and names them as `freed` in its next
header. Nothing is overwritten before that, however late it reads.

No flag lives in shared memory. Both hand-overs pass through the socket, which orders memory on
every processor, lets a waiting rank sleep, and ends when the peer dies.

An idle peer may sit on slots for ever, so once the outbox runs short the sender marks its frames
`urgent`, and those are freed at once. It waits only for an urgent frame of the same link. With no
such frame and no room, the payload goes through the socket: one peer never holds up another.
"""

import mmap
import os
from collections import deque

from ringcomm import limits, system
from ringcomm.errors import ProtocolError
from ringcomm.transport.frames import HEADER, NOTHING, RELEASE, Frame
from ringcomm.transport.link import Link
from ringcomm.transport.streams import Stream

_SLOT = 128 * limits.KIB
_SLOTS = 64  # a set of slots is a 64-bit mask
_SLOTS_PER_LINK = 16
_SMALL = 8 * limits.KIB  # up to here the socket is quicker
OUTBOX_SIZE = _SLOT * _SLOTS


class Outbox:
    def __init__(self) -> None:
        """Raises `OSError` where shared memory cannot be had."""
        self.fd = system.create_shared_memory(OUTBOX_SIZE)
        self._map = mmap.mmap(self.fd, OUTBOX_SIZE)
        self._memory = memoryview(self._map)
        self.free = (1 << _SLOTS) - 1

    def put(self, payload: memoryview) -> int:
        """Copy `payload` to the lowest free slots, which are warmest. Returns them, or 0."""
        count = -(-len(payload) // _SLOT)
        run = (1 << count) - 1
        for first in range(0, _SLOTS, count):
            if self.free >> first & run == run:
                self.free ^= run << first
                self._memory[first * _SLOT : first * _SLOT + len(payload)] = payload
                return run << first
        return 0

    def close(self) -> None:
        self._memory.release()
        self._map.close()
        os.close(self.fd)


class SharedLink(Link):
    transport = "shm"

    def __init__(self, stream: Stream, buffer_size: int, mine: Outbox, theirs: mmap.mmap) -> None:
        super().__init__(stream, buffer_size)
        self._outbox = mine
        self._theirs = memoryview(theirs)
        self._waiting: deque[Frame] = deque()
        self._out = 0  # my slots that the peer has yet to free
        self._urgent = 0  # those of them that it will free promptly
        self._read_out = 0  # its slots that I am done with

    def send(self, frame: Frame) -> bool:
        if not self._waiting and (left := self._try_send(frame)) is not None:
            return left
        self._waiting.append(frame)
        return False

    def _try_send(self, frame: Frame) -> bool | None:
        """As `send`, or `None` if the frame must wait for slots."""
        if len(frame.payload) <= _SMALL or self.closed:
            return self._write(self._header(frame, 0, False), frame)
        held = self._out.bit_count()
        slots = 0 if self._urgent and held >= _SLOTS_PER_LINK else self._outbox.put(frame.payload)
        if not slots:
            return None if self._urgent else self._write(self._header(frame, 0, False), frame)
        self._out |= slots
        urgent = held >= _SLOTS_PER_LINK // 2 or self._outbox.free.bit_count() < _SLOTS // 2
        if urgent:
            self._urgent |= slots
        self._write(self._header(frame, slots, urgent), Frame(frame.kind))
        return True

    def _header(self, f: Frame, slots: int, urgent: bool) -> bytes:
        freed, self._read_out = self._read_out, 0
        return HEADER.pack(
            f.kind, urgent, len(f.payload), f.context, f.call, f.step, f.fingerprint, slots, freed
        )

    def _freed(self, slots: int) -> None:
        if slots & ~self._out:
            raise ProtocolError("a frame frees shared memory that was not lent")
        self._out ^= slots
        self._urgent &= ~slots
        self._outbox.free |= slots
        waiting = self._waiting
        while waiting and (left := self._try_send(waiting[0])) is not None:
            frame = waiting.popleft()
            if left:
                frame.left()

    def _lent(self, frame: Frame, slots: int, length: int, urgent: int) -> None:
        start = ((slots & -slots).bit_length() - 1) * _SLOT
        if length > limits.FRAME or start + length > OUTBOX_SIZE:
            raise ProtocolError("a frame lies outside the shared memory")
        frame.payload = self._theirs[start : start + length]
        self._sink.deliver(self, frame, False)
        self._read_out |= slots
        if urgent:
            release = Frame(RELEASE)
            self._write(self._header(release, 0, False), release)

    def close(self) -> None:
        super().close()
        self._waiting.clear()
        self._outbox.free |= self._out
        self._out = self._urgent = 0
        self._theirs = NOTHING  # unmaps, once the last view of it is gone
