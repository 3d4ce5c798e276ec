"""Frames on one non-blocking stream socket.

A write is tried at once, straight from the caller's memory, and queued only if the socket is full.
Reads fill a small staging buffer, so that many small frames cost one system call; a frame that
does not fit is read straight to where the sink wants it.
"""

import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.support.arrays import Array
from ringcomm.support.system import NO_SIGPIPE, pass_on_interruption
from ringcomm.transport.frames import (
    CREDIT,
    HEADER,
    RELEASE,
    Expected,
    Frame,
    Payload,
    credit_if,
    unpack,
)
from ringcomm.transport.poller import Poller
from ringcomm.transport.streams import Stream

_HEADER_SIZE = HEADER.size
_WRITE_BUDGET = limits.MIB


class Sink(Protocol):
    """Where a link's frames go."""

    def place(self, frame: Frame, length: int) -> memoryview | None:
        """The memory that a payload still to come belongs in, if that is known."""

    def deliver(self, link: "Link", frame: Frame, placed: bool) -> None:
        """Take a whole frame. Unless `placed`, its payload is only valid during this call."""

    def disconnected(self, link: "Link", error: Exception | None) -> None:
        """The link has closed itself, at the end of the stream or on `error`."""


class Link:
    transport = "tcp"
    _sink: Sink
    _poller: Poller
    has_input: Callable[[], bool] | None = None
    """Where that is quicker to ask than to try a read."""

    def __init__(self, stream: Stream, buffer_size: int) -> None:
        self.stream = stream
        self.closed = False
        self.direct_limit = buffer_size if type(stream) is socket.socket else -1
        """The longest payload for `write_whole` and `receive_if`, or -1 if they cannot be used."""
        self._queue: deque[Frame] = deque()
        self._staging = _allocate(buffer_size + _HEADER_SIZE)
        self._room = self._staging
        """What the next read may fill: only a header, if a payload would have to be copied out."""
        self._start = self._end = 0  # the bytes in the staging buffer that are not yet parsed
        self._in_use = False  # whether the last frame's payload lies in shared memory
        self._scratch = _allocate(0)
        self._arriving: Frame | None = None
        self._arrived = 0
        self._placed = False
        self._buffered = getattr(stream, "pending", None)

    def open(self, sink: Sink, poller: Poller) -> None:
        self._sink, self._poller = sink, poller
        poller.add(self)

    def fileno(self) -> int:
        return self.stream.fileno()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._queue.clear()
            self._arriving = None
            self._poller.remove(self)
            self.stream.close()

    # Writing

    def send(self, frame: Frame) -> bool:
        """True if the frame has left already. If not, its `sender` is told when it does."""
        return self._write(frame.pack(), frame)

    def _write(self, header: bytes, frame: Frame, first: bool = False) -> bool:
        """Queue what the stream does not take at once. `first` is for the head of the queue."""
        payload, written = frame.payload, 0
        if first or not self._queue:
            try:
                written = self.stream.sendmsg((header, payload), (), NO_SIGPIPE)
            except OSError as error:  # full; or broken, which the read side reports once drained
                pass_on_interruption(error)
            if written == len(header) + len(payload):
                return True
        frame.header, frame.payload = header[written:], payload[max(0, written - len(header)) :]
        if not first:
            self._queue.append(frame)
            if len(self._queue) == 1 and not self.closed:
                self._want_write(True)
        return False

    def write_whole(self, header: bytes, payload: Payload) -> None:
        """Send a short frame with no `Frame`. What the stream does not take is copied."""
        try:
            written = 0 if self._queue else self.stream.sendmsg((header, payload), (), NO_SIGPIPE)
        except OSError as error:
            pass_on_interruption(error)
            written = 0
        if written < _HEADER_SIZE + len(payload):
            self._write(b"", Frame(0, payload=memoryview(header + payload)[written:]))

    def _want_write(self, wanted: bool) -> None:
        self._poller.want_write(self, wanted)

    def writable(self) -> None:
        queue, budget = self._queue, _WRITE_BUDGET
        while queue and budget > 0:
            frame = queue[0]
            budget -= len(frame.payload) + limits.KIB
            if not self._write(frame.header, frame, first=True):
                return
            queue.popleft()
            if not queue:
                self._want_write(False)
            frame.sent()

    # Reading

    def readable(self) -> None:
        self.deliver(self.receive())

    def receive(self) -> Frame | None:
        """The next frame, if one read of the stream completes it. This is the only parser.

        The caller must then call `deliver`: with the frame, or with `None` once it has used it.
        """
        try:
            if frame := self._arriving:
                return self._receive_payload(frame)
            staging, start, end = self._staging, self._start, self._end
            if end - start < _HEADER_SIZE:
                if end := end - start:
                    staging[:end] = staging[start : start + end]
                start, self._start, self._end = 0, 0, end
                if not (count := self.stream.recv_into(staging[end:] if end else self._room)):
                    raise EOFError
                self._end, self._room = (end := end + count), staging
                if end < _HEADER_SIZE:
                    return None
            frame, length, flags, blocks = unpack(staging, start)
            self._start = start = start + _HEADER_SIZE
            if blocks:
                frame.payload, self._in_use = self._in_blocks(flags, blocks, length), True
            elif length <= end - start:
                self._start = start + length
                frame.payload = staging[start : start + length]
            else:
                self._start = end
                self._await_payload(frame, length, staging[start:end])
                return self._receive_payload(frame)
            return frame
        except BlockingIOError:
            return None
        except (EOFError, OSError, ProtocolError) as error:
            self._fail(None if type(error) is EOFError else error)
            return None

    def receive_if(self, wanted: Expected, start: bytes) -> tuple[int, memoryview] | None:
        """Take the next frame if it is the `wanted` one, and its payload begins with `start`.

        Returns its credit and the rest of its payload, which is valid until the next read. Anything
        else, errors included, is left for `receive`. Raises `BlockingIOError` until that is known.
        Nothing behind the frame is read, so that its own receive may find it.
        """
        if self._arriving or self._start not in (0, self._end):
            return None
        if self._start:
            self._start = self._end = 0
        staging, end, whole = self._staging, self._end, _HEADER_SIZE + wanted[2]
        try:
            count = self.stream.recv_into(staging[end:whole])
        except BlockingIOError:
            raise
        except ProtocolError:
            return None
        except OSError as error:
            pass_on_interruption(error)
            return None
        self._end = end = end + count
        if not count or end < _HEADER_SIZE or (credit := credit_if(staging, wanted)) is None:
            return None
        if end < whole:
            raise BlockingIOError
        rest = _HEADER_SIZE + len(start)
        if start and staging[_HEADER_SIZE:rest].tobytes() != start:
            return None
        self._end = 0
        return credit, staging[rest:whole]

    def deliver(self, frame: Frame | None) -> None:
        """Give the sink `frame`, if there is one, and then all that has been read behind it."""
        while not self.closed:
            if frame and frame.kind != RELEASE:
                try:
                    self._sink.deliver(self, frame, self._placed)
                except ProtocolError as error:
                    self._fail(error)
                self._placed = False
            if self._in_use:
                self._in_use = False
                self._release_blocks()
            if self.closed or (
                self._end - self._start < _HEADER_SIZE and not (self._buffered and self._buffered())
            ):
                return
            frame = self.receive()

    def _fail(self, error: Exception | None) -> None:
        self.close()
        self._sink.disconnected(self, error)

    def _receive_payload(self, frame: Frame) -> Frame | None:
        # Its receive may have been posted since it began to arrive.
        if not self._placed and (place := self._sink.place(frame, len(frame.payload))):
            self._read_into(frame, place, len(place), frame.payload[: self._arrived])
        if not (count := self.stream.recv_into(frame.payload[self._arrived :])):
            raise EOFError
        self._arrived += count
        if self._arrived < len(frame.payload):
            return None
        self._arriving = None
        return frame

    def _await_payload(self, frame: Frame, length: int, start: memoryview) -> None:
        if length > limits.FRAME:
            raise ProtocolError(f"a frame of {length} bytes is past the limit of {limits.FRAME}")
        self._read_into(frame, self._sink.place(frame, length), length, start)
        if length > 2 * len(self._staging):  # more such frames tend to follow
            self._room = self._staging[:_HEADER_SIZE]

    def _read_into(
        self, frame: Frame, place: memoryview | None, length: int, start: memoryview
    ) -> None:
        self._placed = place is not None
        if place is None:
            if len(self._scratch) < length:
                self._scratch = _allocate(length)
            place = self._scratch[:length]
        place[: len(start)] = start
        frame.payload = place
        self._arriving, self._arrived = frame, len(start)

    def keep(self, frame: Frame) -> None:
        """Make the payload of the frame that is being delivered outlast its delivery."""
        payload, scratch = frame.payload, self._scratch
        if payload.obj is scratch.obj and len(payload) == len(scratch):
            self._scratch = _allocate(0)
        else:
            frame.copy_payload()

    def unplace(self) -> None:
        """Stop reading into the sink's memory: the frame under way will be delivered unplaced."""
        if (frame := self._arriving) and self._placed:
            self._read_into(frame, None, len(frame.payload), frame.payload[: self._arrived])

    # What only a link within a host can do

    def wake(self) -> None:
        """See that the peer polls soon, even if it sleeps."""
        self.send(Frame(CREDIT))

    def memory_of(self, frame: Frame) -> Array | None:
        """The shared memory that came with `frame`, if any did."""
        return None

    def share_heap(self, fd: int) -> bool:
        """Let the peer map this rank's heap. False if it cannot."""
        return False

    def heap(self, length: int) -> Array | None:
        """At least the first `length` bytes of the peer's heap; `None` if the link broke first."""
        raise ProtocolError("a peer on a TCP link speaks of shared memory")

    def read(self, descriptor: Payload, target: Array, *how: Any) -> bool:
        """Fill `target` from the peer's own memory by `cma.read`, if that can be done."""
        return False

    def _release_blocks(self) -> None:
        """The last payload that lay in shared memory has been used."""

    def _in_blocks(self, flags: int, blocks: int, length: int) -> memoryview:
        raise ProtocolError("a frame on a TCP link speaks of shared memory")


def _allocate(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # unlike a bytearray, not paged in until it is used
