"""A byte stream between two processes, through a ring in shared memory for each direction.

Writing and reading need no system call. A local socket stays beside the rings for three things: it
wakes a peer that sleeps, it passes descriptors, and it ends when the peer dies.

A process writes only to its own ring: the data, and the words in front of it. Before it sleeps it
*arms* the doorbell with a number that it has not used before. The peer rings once for each number.
Each side stores first, then fences, then loads what the other stores, so no wake-up is lost.
"""

import contextlib
import os
import socket
from collections.abc import Sequence

from ringcomm.errors import ProtocolError
from ringcomm.support import limits, memory, system

CAPACITY = 64 * limits.KIB
_HEAD = 4 * limits.KIB
RING_SIZE = _HEAD + CAPACITY
# The words, on cache lines of their own. The first two count bytes since the start.
_WRITTEN, _READ, _ARMED, _BLOCKED = 0, 16, 32, 33
_DOORBELL = bytes(8)


def _clip(buffers: Sequence[bytes | memoryview], length: int) -> bytes:
    header, payload = buffers
    return b"".join((header[:length], payload[: max(0, length - len(header))]))


class RingStream:
    def __init__(self, sock: socket.socket, mine: memoryview, theirs: memoryview) -> None:
        self.sock = sock
        self._mine, self._out = mine[:_HEAD].cast("q"), mine[_HEAD:]
        self._theirs, self._in = theirs[:_HEAD].cast("q"), theirs[_HEAD:]
        self._written = self._read = self._number = self._rung = 0
        self.ended = False
        self._descriptors: dict[int, int] = {}
        fence, self._reorders = memory.Fence(), memory.REORDERS
        self._acquire, self._release = fence.acquire, fence.release

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()
        self._mine = self._theirs = memoryview(bytearray(_HEAD)).cast("q")
        self._in = self._out = memoryview(b"")  # which unmaps the rings
        self._written = self._read = 0
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    # The stream

    def sendmsg(self, buffers: Sequence[bytes | memoryview], *_: object) -> int:
        written = self._written
        room = CAPACITY - written + self._theirs[_READ]
        if not (0 < room <= CAPACITY and self._out):
            raise BlockingIOError
        data = b"".join(buffers) if len(buffers[1]) < room - 64 else _clip(buffers, room)
        if self._reorders:
            memory.full_barrier()  # the peer has read what this overwrites
        start, count = written % CAPACITY, len(data)
        if (over := start + count - CAPACITY) > 0:
            self._out[start:], self._out[:over] = data[:-over], data[-over:]
        else:
            self._out[start : start + count] = data
        self._written = written + count
        self._publish(_WRITTEN, written + count)
        if self._theirs[_ARMED]:
            self.wake()
        return count

    def recv_into(self, buffer: memoryview, /) -> int:
        read = self._read
        if not (count := self._theirs[_WRITTEN] - read):
            if self.ended:
                return 0
            raise BlockingIOError
        if not 0 < count <= CAPACITY:
            raise ProtocolError("a ring in shared memory holds more than fits")
        if self._reorders:
            memory.full_barrier()
        start, count = read % CAPACITY, count if count < len(buffer) else len(buffer)
        if (over := start + count - CAPACITY) > 0:
            buffer[: count - over], buffer[count - over : count] = self._in[start:], self._in[:over]
        else:
            buffer[:count] = self._in[start : start + count]
        self._read = read + count
        if count < CAPACITY // 4 and not (self._reorders or self._theirs[_BLOCKED]):
            # If the peer fills the ring meanwhile, a later read will be a long one.
            self._mine[_READ] = read + count
        else:
            self._publish(_READ, read + count)
            if self._theirs[_BLOCKED]:
                self.wake()
        return count

    def _publish(self, word: int, value: int) -> None:
        if self._reorders:
            memory.full_barrier()
        self._mine[word] = value
        self._acquire(False)
        self._release()

    def has_input(self) -> bool:
        return self._theirs[_WRITTEN] != self._read or self.ended

    def has_room(self) -> bool:
        return self._written - self._theirs[_READ] < CAPACITY

    # Sleeping and waking

    def want_room(self, wanted: bool) -> None:
        """Have the peer ring the doorbell as it reads."""
        self._publish(_BLOCKED, wanted)

    def arm(self, armed: bool) -> None:
        self._number += 1
        self._publish(_ARMED, self._number * armed)

    def wake(self) -> None:
        """Ring the peer's doorbell, if it is armed and has not been rung since."""
        if (number := self._theirs[_ARMED]) and number != self._rung:
            self._rung = number
            with contextlib.suppress(OSError):  # the reading side reports a broken socket
                self.sock.send(_DOORBELL, system.NO_SIGPIPE)

    def read_socket(self) -> None:
        """Take the doorbells and descriptors that have come, and notice the end."""
        try:
            while not self.ended:
                data, fds = system.receive_descriptors(self.sock, 4 * limits.KIB, 1)
                self.ended = not data
                if fds:
                    if (old := self.take(key := int.from_bytes(data[-8:], "little"), False)) >= 0:
                        os.close(old)
                    self._descriptors[key] = fds[0]
        except BlockingIOError:
            pass
        except OSError:  # a reset, because the peer closed with a doorbell unread
            self.ended = True
        if self._mine[_ARMED]:
            self.arm(True)

    # Descriptors

    def give(self, key: int, fd: int) -> None:
        with contextlib.suppress(OSError):  # the peer then finds none to take
            system.send_descriptors(self.sock, key.to_bytes(8, "little"), [fd])

    def take(self, key: int, look: bool = True) -> int:
        """The descriptor that the peer gave under `key`, for the caller to close; or -1."""
        if look and key not in self._descriptors:
            self.read_socket()
        return self._descriptors.pop(key, -1)
