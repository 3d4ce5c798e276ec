"""Links between ranks on one host: frames go through a ring, and large payloads an outbox.

Each rank has one *outbox*, which all its peers on the host map, so memory grows with the number of
ranks and not with its square. The sender copies a payload into free *blocks* and sends a header
that names them. The receiver reduces straight out of those blocks. They are its own until it gives
them back, so nothing is overwritten however late it reads.

It gives them back with its next payload inside, if it has one. Writing to memory that this core has
just read is about twice as fast as writing to memory that another core has.

A peer may keep blocks for ever, so once the outbox runs short the sender marks its frames urgent,
and those make the peer give back all it has. It waits only for an urgent frame of the same link,
and then leaves half the outbox to the other links. With no such frame and no room, the payload goes
through the ring, so no peer holds up another.
"""

import contextlib
import io
import logging
import os
from typing import Any

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.support.arrays import EMPTY, Array
from ringcomm.support.memory import (
    REORDERS,
    Mapping,
    copy_bytes,
    create_shared_memory,
    reserve_pages,
)
from ringcomm.transport import cma
from ringcomm.transport.frames import RELEASE, Fields, Frame, Header, Payload, pack_header
from ringcomm.transport.link import BLOCKED, HEADER_SIZE, IN_RING, READ, WRITTEN, Link, Sink
from ringcomm.transport.poller import Poller
from ringcomm.transport.ring import CAPACITY, HAS_HEAP, HEAP, RingStream

log = logging.getLogger("ringcomm")
_BLOCK = 128 * limits.KIB
_BLOCKS = 64  # a set of blocks is a 64-bit mask
_BLOCKS_PER_LINK = 24
_SKEW = 2048 + 16
"""Where in a page the blocks start. Large arrays start 16 bytes into theirs, and AMD's Zen 3 copies
15 times slower when the target lies that little further into its page than the source."""
OUTBOX_SIZE = _BLOCK * _BLOCKS + 4 * limits.KIB

_TRIES = range(100)
# A header's flags
_URGENT = 1
_RETURNED = 2
"""The blocks are the receiver's."""


def _put(payload: Payload, memory: memoryview, available: int) -> int:
    """Copy `payload` to the lowest run of `available` blocks that it fits. Returns them, or 0."""
    length = len(payload)
    needed = (1 << -(-length // _BLOCK)) - 1
    while first := available & -available:
        if available & (blocks := first * needed) == blocks:
            start = (first.bit_length() - 1) * _BLOCK + _SKEW
            copy_bytes(memory[start : start + length], memoryview(payload))
            return blocks
        available &= available + first  # drops the lowest run
    return 0


def map_whole(fd: int) -> Array:
    return np.asarray(Mapping(fd, os.fstat(fd).st_size))


class Outbox:
    def __init__(self) -> None:
        """Raises `OSError` where shared memory cannot be had."""
        self._file, self.has_pages = create_shared_memory(1), False
        self.fd = self._file.fileno()
        os.ftruncate(self.fd, OUTBOX_SIZE)
        self.memory = map_whole(self.fd).data
        self.free = (1 << _BLOCKS) - 1

    def allocate(self) -> None:
        """This takes milliseconds, which a rank that sends only short payloads need not spend."""
        self.has_pages = True
        try:
            reserve_pages(self.fd, OUTBOX_SIZE)
        except OSError as error:
            log.warning("long payloads go through the ring, which is slower: %s", error)
            self.free = 0

    def close(self) -> None:
        self.memory = EMPTY.data  # unmaps, once the last view of it is gone
        self._file.close()


class SharedLink(Link):
    """A sink must be done with a payload before it sends, which may reuse the payload's blocks."""

    transport = "shm"

    stream: RingStream

    def __init__(self, stream: RingStream, mine: Outbox, theirs: memoryview, pid: int) -> None:
        super().__init__(stream, 0)
        self.interruptible, self._reorders = not REORDERS, REORDERS
        self.arm, self.wake = stream.arm, stream.notify  # type: ignore[method-assign]
        self._padding, self._wrap = HEADER_SIZE - 1, CAPACITY - 1
        self.put = stream.put  # type: ignore[method-assign]
        self._view_rings()
        self._shares_heap, self._heap = False, EMPTY
        self._heap_file: io.FileIO | None = None
        self._pid = pid  # 0 if the peer's memory cannot be read
        self._outbox = mine
        self._their_outbox = theirs
        self._lent = 0  # my blocks that the peer has
        self._urgent = 0  # those of them that it will give back promptly
        self._borrowed = 0  # its blocks that I have

    def _view_rings(self) -> None:
        stream = self.stream
        self._mine, self._theirs, self._data = stream.mine, stream.theirs, stream.incoming

    # Polling: the poller watches the rings, and the socket only wakes it

    def open(self, sink: Sink, poller: Poller) -> None:
        self._sink, self._poller = sink, poller
        poller.add(self, data=False)
        poller.watch(self)

    def readable(self) -> None:
        self.stream.read_socket()

    def ready(self) -> bool:
        if self._theirs[WRITTEN] != self._mine[READ] or self.stream.ended:
            return True
        return self.stream.has_room() if self.queue else False

    def await_frame(self) -> bool:
        theirs, read = self._theirs, self._mine[READ]
        for _ in _TRIES:
            if theirs[WRITTEN] != read:
                return True
        return self.ready()

    def poll(self) -> bool:
        if self.queue and self.stream.has_room():
            self.writable()
        elif self._theirs[WRITTEN] == self._mine[READ] and not self.stream.ended:
            return False
        before = self._mine[READ]
        if not self.closed:
            self.receive()
        # After a short read, a peer that has just found the ring full is noticed by a later one.
        if self._theirs[BLOCKED] or self._mine[READ] - before > CAPACITY // 4:
            self.stream.fence()
            if self._theirs[BLOCKED]:
                self.wake()
        return True

    def _fill(self) -> None:
        """A header may have come since the caller looked, and is then left for the next poll."""
        if 0 < (unread := self.stream.unread()) < (-self._mine[READ] & self._padding) + HEADER_SIZE:
            raise ProtocolError("a ring in shared memory holds part of a header")
        raise EOFError if self.stream.ended and not unread else BlockingIOError

    def _want_write(self, wanted: bool) -> None:
        self.stream.want_room(wanted)
        self._poller.watch(self)  # the peer may have made room before it saw that

    # Sending

    def send(
        self, fields: Fields, payload: Payload = b"", frame: Frame | None = None
    ) -> Frame | None:
        kind, context, call, tag, fingerprint, credit = fields
        length, flags, blocks = len(payload), 0, 0
        if self.waiting and frame is not self.waiting[0]:
            return self._wait(frame or Frame(fields, payload))
        if length > IN_RING and not self.closed:
            if self._borrowed and (blocks := _put(payload, self._their_outbox, self._borrowed)):
                self._borrowed, flags = self._borrowed ^ blocks, _RETURNED
            elif blocks := self._lend(payload):
                flags = _URGENT if blocks & self._urgent else 0
            elif self._urgent:
                return frame if self.waiting else self._wait(frame or Frame(fields, payload))
        if self.waiting:
            self.waiting.popleft()
        header = pack_header(kind, flags, length, context, call, tag, fingerprint, credit, blocks)
        if blocks:
            self._send_header(header)
            return None
        if not self.queue and self.stream.put(header, payload):
            self.wake()
            return None
        written = 0 if self.queue else self._write(header, payload)
        if written == HEADER_SIZE + length:
            return None
        return self._enqueue(frame or Frame(fields, payload), header, written)

    def _wait(self, frame: Frame) -> Frame:
        self.waiting.append(frame)
        return frame

    def _send_header(self, header: bytes) -> None:
        if self.queue or not self.stream.put(header, b""):
            self._enqueue(Frame((RELEASE, 0, 0, 0, 0, 0), b""), header, 0)
        self.wake()

    def _lend(self, payload: Payload) -> int:
        """Copy `payload` to blocks of the outbox and return them, if this link may have them."""
        outbox, lent = self._outbox, self._lent.bit_count()
        if self._urgent and (lent >= _BLOCKS_PER_LINK or outbox.free.bit_count() < _BLOCKS // 2):
            return 0
        if not outbox.has_pages:
            outbox.allocate()
        blocks = _put(payload, outbox.memory, outbox.free)
        outbox.free ^= blocks
        self._lent |= blocks
        if lent >= _BLOCKS_PER_LINK // 2 or outbox.free.bit_count() < _BLOCKS * 3 // 4:
            self._urgent |= blocks
        return blocks

    def _deliver_blocks(self, header: Header) -> None:
        kind, flags, length, *_, blocks = header
        start = ((blocks & -blocks).bit_length() - 1) * _BLOCK + _SKEW
        if length > limits.FRAME or start + length > OUTBOX_SIZE:
            raise ProtocolError("a frame lies outside the shared memory")
        if flags & _RETURNED:
            self._take_back(blocks)
        else:
            self._borrowed |= blocks
        if kind != RELEASE:
            memory = self._outbox.memory if flags & _RETURNED else self._their_outbox
            self._sink.deliver(self, header, memory[start : start + length], False)
            self.half_taken = False
        self._send_waiting()
        if flags & _URGENT and self._borrowed:
            blocks, self._borrowed = self._borrowed, 0
            self._send_header(pack_header(RELEASE, _RETURNED, 0, 0, 0, 0, 0, 0, blocks))

    # The peer's other memory

    def give(self, key: int, fd: int) -> bool:
        return self.stream.give(key, fd)

    def memory_of(self, key: int) -> Array | None:
        if file := self.stream.take(key):
            with file, contextlib.suppress(OSError):
                return map_whole(file.fileno())
        return None

    def share_heap(self, fd: int) -> bool:
        self._shares_heap = self._shares_heap or (fd >= 0 and self.give(HEAP, fd))
        if not self._mine[HAS_HEAP]:
            self.stream.read_socket()
        return bool(self._theirs[HAS_HEAP])

    def heap(self, length: int) -> Array | None:
        self._heap_file = self._heap_file or self.stream.take(HEAP)
        if not self._heap_file:
            return None
        if len(self._heap) < length:
            self._heap = map_whole(self._heap_file.fileno())
        return self._heap

    def read(self, descriptor: Payload, target: Array, *how: Any) -> bool:
        try:
            return bool(self._pid) and cma.read(self._pid, descriptor, target, *how)
        except PermissionError as error:
            text = "cannot read the memory of process %d (%s): single_copy=False would be faster"
            log.warning(text, self._pid, error.strerror)
            self._pid = 0
            return False

    def _take_back(self, blocks: int) -> None:
        if blocks & ~self._lent:
            raise ProtocolError("a frame gives back shared memory that was not lent")
        self._lent ^= blocks
        self._urgent &= ~blocks
        self._outbox.free |= blocks

    def _send_waiting(self) -> None:
        waiting = self.waiting
        while waiting:
            frame = waiting[0]
            if not self.send(frame.fields, frame.payload, frame):
                frame.sent()
            elif waiting and waiting[0] is frame:
                return

    def close(self) -> None:
        """What is lent stays out of use: an evicted peer may yet wake, and write to it."""
        if not self.closed:
            self._poller.unwatch(self)
            super().close()
            self.waiting.clear()
            self._their_outbox, self._heap = EMPTY.data, EMPTY
            self._view_rings()
            if self._heap_file:
                self._heap_file.close()
                self._heap_file = None
