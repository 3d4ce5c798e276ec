"""Links between ranks on one host: payloads in shared memory, headers on a local socket.

Each rank has one *outbox*, which all its peers on the host map, so memory grows with the number of
ranks and not with its square. The sender copies a payload into free *blocks* and sends a header
that names them. The receiver reduces straight out of those blocks. They are its own until it gives
them back, so nothing is overwritten however late it reads.

It gives them back with its next payload inside, if it has one. Writing to memory that this core has
just read is about twice as fast as writing to memory that another core has.

No flag lives in shared memory. Every hand-over passes through the socket, which orders memory on
every processor, lets a waiting rank sleep, and ends when the peer dies.

A peer may keep blocks for ever, so once the outbox runs short the sender marks its frames urgent,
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
from ringcomm.transport.frames import NOTHING, RELEASE, Frame
from ringcomm.transport.link import Link
from ringcomm.transport.streams import Stream

log = logging.getLogger("ringcomm")
_BLOCK = 128 * limits.KIB
_BLOCKS = 64  # a set of blocks is a 64-bit mask
_BLOCKS_PER_LINK = 24
_SMALL = 8 * limits.KIB  # up to here the socket is quicker
_SKEW = 2048 + 16
"""Where in a page the blocks start. Large arrays start 16 bytes into theirs, and AMD's Zen 3 copies
15 times slower when the target lies that little further into its page than the source."""
OUTBOX_SIZE = _BLOCK * _BLOCKS + 4 * limits.KIB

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


class Outbox:
    def __init__(self) -> None:
        """Raises `OSError` where shared memory cannot be had."""
        self.fd = create_shared_memory(OUTBOX_SIZE)
        self.memory = memoryview(mmap.mmap(self.fd, OUTBOX_SIZE))
        self.free = (1 << _BLOCKS) - 1

    def close(self) -> None:
        self.memory = NOTHING  # unmaps, once the last view of it is gone
        os.close(self.fd)


class SharedLink(Link):
    """A sink must be done with a payload before it sends, which may reuse the payload's blocks."""

    transport = "shm"

    def __init__(
        self, stream: Stream, buffer_size: int, mine: Outbox, theirs: mmap.mmap, pid: int
    ) -> None:
        super().__init__(stream, buffer_size)
        self._pid = pid  # 0 if the peer's memory cannot be read
        self._outbox = mine
        self._theirs = memoryview(theirs)
        self._waiting: deque[Frame] = deque()
        self._lent = 0  # my blocks that the peer has
        self._urgent = 0  # those of them that it will give back promptly
        self._borrowed = 0  # its blocks that I have
        self._recalled = False

    def send(self, frame: Frame) -> bool:
        if not self._waiting and (sent := self._try_send(frame)) is not None:
            return sent
        self._waiting.append(frame)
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

    def read(self, descriptor: memoryview, target: memoryview) -> bool:
        try:
            return bool(self._pid) and cma.read(self._pid, descriptor, target)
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
            if sent:
                frame.sent()

    def close(self) -> None:
        """What is lent stays out of use: an evicted peer may yet wake, and write to it."""
        super().close()
        self._waiting.clear()
        self._theirs = NOTHING
