"""A byte stream between two processes, through a ring in shared memory for each direction.

Writing and reading need no system call. A local socket stays beside the rings for three things: it
wakes a peer that sleeps, it passes descriptors, and it ends when the peer dies.

A process writes only to its own ring: the data, and the words in front of it. Before it sleeps it
*arms* the doorbell with a number that it has not used before. The peer rings once for each number.
Each side stores first, then fences, then loads what the other stores, so no wake-up is lost.
"""

import io
import mmap
import socket
from collections.abc import Sequence

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import limits, memory, system
from ringcomm.transport.link import ARMED, BLOCKED, HEADER_SIZE, READ, WRITTEN

CAPACITY = 64 * limits.KIB
HEAD = mmap.PAGESIZE
RING_SIZE = HEAD + CAPACITY
HEAP, HAS_HEAP = (1 << 64) - 1, BLOCKED + 1
"""The key of the heap's descriptor, and the word by which its receiver says that it came: the
kernel drops a descriptor that it has no free number for. Other keys are context ids."""
_DOORBELL = bytes(8)


def map_ring(fd: int) -> memoryview:
    mapping = memory.Mapping(fd, RING_SIZE + CAPACITY)
    mapping.replace(RING_SIZE, fd, HEAD, CAPACITY)
    return np.asarray(mapping).data


class RingStream:
    """Each ring's data is mapped twice in a row, so no frame is cut in two where it wraps.

    A header starts on a cache line. The parser reads frames where they lie, in `incoming`.
    """

    def __init__(self, sock: socket.socket, mine: memoryview, theirs: memoryview) -> None:
        self.sock = sock
        self.mine, self._out = mine[:HEAD].cast("q"), mine[HEAD:]
        self.theirs, self.incoming = theirs[:HEAD].cast("q"), theirs[HEAD:]
        self._number = self._rung = 0
        self._limit = CAPACITY  # how far there was room to write, at the last look
        self.ended = False
        self._files: dict[int, io.FileIO] = {}
        self._reorders, (self._acquire, self._release) = memory.REORDERS, memory.new_fence()

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()
        self.mine = self.theirs = memoryview(bytearray(limits.KIB)).cast("q")
        self.incoming = self._out = memoryview(b"")  # which unmaps the rings
        self._limit = 0
        while self._files:
            self._files.popitem()[1].close()

    # The stream

    def put(self, header: bytes, payload: bytes | memoryview) -> bool:
        """Write a whole frame or nothing. It takes effect in one store. Call `notify` next."""
        mine, frame = self.mine, header + payload
        start = mine[WRITTEN] + 63 & -64
        if (end := start + len(frame)) > self._limit and end > self._find_limit():
            return False
        self._out[(at := start % CAPACITY) : at + end - start] = frame
        if self._reorders:
            memory.full_barrier()
        mine[WRITTEN] = end
        return True

    def _find_limit(self) -> int:
        if self._out:
            self._limit = self.theirs[READ] + CAPACITY
        if self._reorders:
            memory.full_barrier()  # the peer has read what is overwritten next
        return self._limit

    def sendmsg(self, buffers: Sequence[bytes | memoryview], *_: object) -> int:
        """Write as much as fits, but a header only whole."""
        (header, payload), start = buffers, self.mine[WRITTEN]
        start = start + 63 & -64 if header else start
        if not max(1, len(header)) <= (room := self._find_limit() - start) <= CAPACITY:
            return 0
        data = b"".join((header, payload[: room - len(header)]))
        self._out[start % CAPACITY :][: len(data)] = data
        self._publish(WRITTEN, start + len(data))
        self.notify()
        return len(data)

    def recv_into(self, buffer: memoryview, /) -> int:
        read = self.mine[READ]
        if not (count := min(self.unread(), len(buffer))):
            if self.ended:
                return 0
            raise BlockingIOError
        if self._reorders:
            memory.full_barrier()
        buffer[:count] = self.incoming[read % CAPACITY :][:count]
        self._publish(READ, read + count)
        return count

    def unread(self) -> int:
        if not 0 <= (count := self.theirs[WRITTEN] - self.mine[READ]) <= CAPACITY:
            raise ProtocolError("a ring in shared memory holds more than fits")
        return count

    def _publish(self, word: int, value: int) -> None:
        if self._reorders:
            memory.full_barrier()
        self.mine[word] = value
        self.fence()

    def fence(self) -> None:
        """Keep later loads behind earlier stores."""
        self._acquire(False)
        self._release()

    def has_room(self) -> bool:
        return self.mine[WRITTEN] + 2 * HEADER_SIZE <= self.theirs[READ] + CAPACITY

    # Sleeping and waking

    def want_room(self, wanted: bool) -> None:
        """Have the peer ring the doorbell as it reads."""
        self._publish(BLOCKED, wanted)

    def arm(self, armed: bool) -> None:
        self._number += 1
        self._publish(ARMED, self._number * armed)

    def notify(self) -> None:
        """Ring the peer's doorbell, if it is armed and has not been rung since."""
        self._acquire(False)
        self._release()
        if (number := self.theirs[ARMED]) and number != self._rung:
            try:
                self.sock.send(_DOORBELL, system.NO_SIGPIPE)
            except OSError as error:  # the reading side reports a broken socket
                system.pass_on_interruption(error)
            self._rung = number

    def read_socket(self) -> None:
        """Take the doorbells and descriptors that have come, and notice the end."""
        try:
            while not self.ended:
                data, files = system.receive_files(self.sock, 4 * limits.KIB, 1)
                self.ended = not data
                if files:
                    if old := self._files.get(key := int.from_bytes(data[-8:], "little")):
                        old.close()
                    self._files[key] = files[0]
                    self.mine[HAS_HEAP] |= key == HEAP
        except BlockingIOError:
            pass
        except OSError:  # a reset, because the peer closed with a doorbell unread
            self.ended = True
        if self.mine[ARMED]:
            self.arm(True)

    # Descriptors

    def give(self, key: int, fd: int) -> bool:
        """False if the kernel refuses, as when this user has too many descriptors in flight."""
        try:
            system.send_descriptors(self.sock, key.to_bytes(8, "little"), [fd])
        except OSError:
            return False
        return True

    def take(self, key: int) -> io.FileIO | None:
        """The file that the peer gave under `key`, if that came, for the caller to close."""
        if key not in self._files:
            self.read_socket()
        return self._files.pop(key, None)
