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

import errno
import logging
import os
from collections import deque
from typing import Any

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.support.arrays import EMPTY, Array
from ringcomm.support.memory import Mapping, copy_bytes, create_shared_memory
from ringcomm.transport import cma
from ringcomm.transport.frames import NOTHING, RELEASE, Frame, FrameWithMemory, Payload
from ringcomm.transport.link import Link, Sink
from ringcomm.transport.poller import Poller
from ringcomm.transport.ring import CAPACITY, RingStream

log = logging.getLogger("ringcomm")
_BLOCK = 128 * limits.KIB
_BLOCKS = 64  # a set of blocks is a 64-bit mask
_BLOCKS_PER_LINK = 24
_SMALL = 8 * limits.KIB  # up to here the ring is quicker
_SKEW = 2048 + 16
"""Where in a page the blocks start. Large arrays start 16 bytes into theirs, and AMD's Zen 3 copies
15 times slower when the target lies that little further into its page than the source."""
OUTBOX_SIZE = _BLOCK * _BLOCKS + 4 * limits.KIB

_HEAP = (1 << 64) - 1
"""The key under which the heap's descriptor is passed. Other keys are context ids."""

# A header's flags
_URGENT = 1
_RETURNED = 2
"""The blocks are the receiver's."""


def _put(payload: memoryview, memory: memoryview, available: int) -> int:
    """Copy `payload` to the lowest run of `available` blocks that it fits. Returns them, or 0."""
    length = len(payload)
    needed = (1 << -(-length // _BLOCK)) - 1
    while first := available & -available:
        if available & (blocks := first * needed) == blocks:
            start = (first.bit_length() - 1) * _BLOCK + _SKEW
            copy_bytes(memory[start : start + length], payload)
            return blocks
        available &= available + first  # drops the lowest run
    return 0


def map_whole(fd: int) -> Array:
    return np.asarray(Mapping(fd, os.fstat(fd).st_size))


class Outbox:
    def __init__(self) -> None:
        """Raises `OSError` where shared memory cannot be had."""
        self.fd = create_shared_memory(OUTBOX_SIZE)
        self.memory = map_whole(self.fd).data
        self.free = (1 << _BLOCKS) - 1

    def close(self) -> None:
        self.memory = NOTHING  # unmaps, once the last view of it is gone
        os.close(self.fd)


class SharedLink(Link):
    """A sink must be done with a payload before it sends, which may reuse the payload's blocks."""

    transport = "shm"

    stream: RingStream

    def __init__(self, stream: RingStream, mine: Outbox, theirs: memoryview, pid: int) -> None:
        super().__init__(stream, CAPACITY)
        self.direct_limit = _SMALL
        self.arm, self.has_input = stream.arm, stream.has_input
        self._shares_heap, self._heap_fd, self._heap = False, -1, EMPTY
        self._pid = pid  # 0 if the peer's memory cannot be read
        self._outbox = mine
        self._theirs = theirs
        self._waiting: deque[Frame] = deque()
        self._lent = 0  # my blocks that the peer has
        self._urgent = 0  # those of them that it will give back promptly
        self._borrowed = 0  # its blocks that I have
        self._recalled = False

    # Polling: the poller watches the rings, and the socket only wakes it

    def open(self, sink: Sink, poller: Poller) -> None:
        self._sink, self._poller = sink, poller
        poller.add(self, data=False)
        poller.watch(self)

    def readable(self) -> None:
        self.stream.read_socket()

    def ready(self) -> bool:
        return self.stream.has_input() or bool(self._queue and self.stream.has_room())

    def poll(self) -> bool:
        if self._queue and self.stream.has_room():
            self.writable()
        elif not self.stream.has_input():
            return False
        if not self.closed:
            self.deliver(self.receive())
        return True

    def wake(self) -> None:
        self.stream.wake()

    def _want_write(self, wanted: bool) -> None:
        self.stream.want_room(wanted)
        self._poller.watch(self)  # the peer may have made room before it saw that

    # Sending

    def send(self, frame: Frame) -> bool:
        if type(frame) is FrameWithMemory:
            self.stream.give(frame.context, frame.fd)
        if not self._waiting and (sent := self._try_send(frame)) is not None:
            return sent
        self._waiting.append(frame)
        self.direct_limit = -1  # or a short frame would overtake it
        return False

    def _try_send(self, frame: Frame) -> bool | None:
        """As `send`, or `None` if the frame must wait for blocks."""
        length = len(frame.payload)
        blocks = flags = 0
        if length > _SMALL and not self.closed:
            if self._borrowed and (blocks := _put(frame.payload, self._theirs, self._borrowed)):
                self._borrowed, flags = self._borrowed ^ blocks, _RETURNED
            elif blocks := self._lend(frame.payload):
                flags = _URGENT if blocks & self._urgent else 0
            elif self._urgent:
                return None
        elif self._recalled and self._borrowed and not length:  # it saves a frame of its own
            blocks, self._borrowed, flags = self._borrowed, 0, _RETURNED
        header = frame.pack(flags, blocks)
        if not blocks:
            return self._write(header, frame)
        self._write(header, Frame(frame.kind))
        return True

    def _lend(self, payload: memoryview) -> int:
        """Copy `payload` to blocks of the outbox and return them, if this link may have them."""
        outbox, lent = self._outbox, self._lent.bit_count()
        if self._urgent and (lent >= _BLOCKS_PER_LINK or outbox.free.bit_count() < _BLOCKS // 2):
            return 0
        blocks = _put(payload, outbox.memory, outbox.free)
        outbox.free ^= blocks
        self._lent |= blocks
        if lent >= _BLOCKS_PER_LINK // 2 or outbox.free.bit_count() < _BLOCKS * 3 // 4:
            self._urgent |= blocks
        return blocks

    def _in_blocks(self, flags: int, blocks: int, length: int) -> memoryview:
        start = ((blocks & -blocks).bit_length() - 1) * _BLOCK + _SKEW
        if length > limits.FRAME or start + length > OUTBOX_SIZE:
            raise ProtocolError("a frame lies outside the shared memory")
        if flags & _RETURNED:
            self._take_back(blocks)
            return self._outbox.memory[start : start + length]
        self._borrowed |= blocks
        self._recalled = bool(flags & _URGENT)
        return self._theirs[start : start + length]

    # The peer's other memory

    def memory_of(self, frame: Frame) -> Array | None:
        if (fd := self.stream.take(frame.context)) < 0:
            return None
        try:
            return map_whole(fd)
        except OSError:
            return None
        finally:
            os.close(fd)

    def share_heap(self, fd: int) -> bool:
        if not self._shares_heap:
            self._shares_heap = True
            self.stream.give(_HEAP, fd)
        return True

    def heap(self, length: int) -> Array | None:
        if self._heap_fd < 0 and (fd := self.stream.take(_HEAP)) >= 0:
            self._heap_fd = fd
        if self._heap_fd < 0:
            if self.stream.ended:
                return None
            raise OSError(errno.EMFILE, "no descriptor is left for a peer's shared arrays")
        if len(self._heap) < length:
            self._heap = map_whole(self._heap_fd)
        return self._heap

    def read(self, descriptor: Payload, target: Array, *how: Any) -> bool:
        try:
            return bool(self._pid) and cma.read(self._pid, descriptor, target, *how)
        except PermissionError as error:
            text = "cannot read the memory of process %d (%s): single_copy=False would be faster"
            log.warning(text, self._pid, error.strerror)
            self._pid = 0
            return False

    def _release_blocks(self) -> None:
        if self._waiting:
            self._send_waiting()
        if self._recalled:
            if self._borrowed:
                self._try_send(Frame(RELEASE))
            self._recalled = False

    def _take_back(self, blocks: int) -> None:
        if blocks & ~self._lent:
            raise ProtocolError("a frame gives back shared memory that was not lent")
        self._lent ^= blocks
        self._urgent &= ~blocks
        self._outbox.free |= blocks

    def _send_waiting(self) -> None:
        waiting = self._waiting
        while waiting and (sent := self._try_send(waiting[0])) is not None:
            frame = waiting.popleft()
            if not waiting:
                self.direct_limit = _SMALL
            if sent:
                frame.sent()

    def close(self) -> None:
        """What is lent stays out of use: an evicted peer may yet wake, and write to it."""
        if not self.closed:
            self._poller.unwatch(self)
            super().close()
            self._waiting.clear()
            self._theirs, self._heap = NOTHING, EMPTY
            if self._heap_fd >= 0:
                os.close(self._heap_fd)
