"""Frames on one non-blocking stream socket.

A write is tried at once, straight from the caller's memory, and queued only if the socket is full.
Reads fill a small staging buffer, so that many small frames cost one system call; a frame that
does not fit is read straight to where the sink wants it.
"""

from collections import deque
from typing import Protocol

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.transport.frames import HEADER, RELEASE, Frame, unpack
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

    def __init__(self, stream: Stream, buffer_size: int) -> None:
        self.stream = stream
        self.closed = False
        self._queue: deque[Frame] = deque()
        self._staging = _allocate(buffer_size + _HEADER_SIZE)
        self._staged = 0  # the start of a header, at the front of the staging buffer
        self._landing = _allocate(0)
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

    def _write(self, header: bytes, frame: Frame) -> bool:
        if self._queue:
            frame.header = header
        elif self._try_write(header, frame):
            return True
        elif not self.closed:
            self._poller.want_write(self, True)
        self._queue.append(frame)
        return False

    def _try_write(self, header: bytes, frame: Frame) -> bool:
        payload = frame.payload
        try:
            written = self.stream.sendmsg((header, payload))
        except OSError:  # full; or broken, which the read side reports once it has been drained
            written = 0
        if written == len(header) + len(payload):
            return True
        frame.header = header[written:]
        frame.payload = payload[max(0, written - len(header)) :]
        return False

    def writable(self) -> None:
        queue, budget = self._queue, _WRITE_BUDGET
        while queue and budget > 0:
            frame = queue[0]
            budget -= len(frame.payload) + limits.KIB
            if not self._try_write(frame.header, frame):
                return
            queue.popleft()
            if not queue:
                self._poller.want_write(self, False)
            frame.sent()

    # Reading

    def poll(self) -> bool:
        """Read what has arrived, and deliver the whole frames in it. False if there was nothing."""
        try:
            while self._read() and self._buffered and not self.closed and self._buffered():
                pass
        except BlockingIOError:
            return False
        except (OSError, ProtocolError) as error:
            self._end(error)
        return True

    def readable(self) -> None:
        self.poll()

    def _end(self, error: Exception | None) -> None:
        self.close()
        self._sink.disconnected(self, error)

    def _read(self) -> bool:
        frame = self._arriving
        if frame is None:
            staging = self._staging
            count = self.stream.recv_into(staging[self._staged :] if self._staged else staging)
            if count:
                self._parse(self._staged + count)
        else:
            # Its receive may have been posted since it began to arrive.
            if not self._placed and (place := self._sink.place(frame, len(frame.payload))):
                self._aim(frame, place, len(place), frame.payload[: self._arrived])
            count = self.stream.recv_into(frame.payload[self._arrived :])
            self._arrived += count
            if self._arrived == len(frame.payload):
                self._arriving = None
                self._sink.deliver(self, frame, self._placed)
        if not count:
            self._end(None)
        return count > 0

    def _parse(self, end: int) -> None:
        staging, position = self._staging, 0
        while end - position >= _HEADER_SIZE and not self.closed:
            frame, length, flags, blocks = unpack(staging, position)
            position += _HEADER_SIZE
            if blocks:
                frame.payload = self._in_blocks(flags, blocks, length)
                if frame.kind != RELEASE:
                    self._sink.deliver(self, frame, False)
                self._release_blocks()
            elif length <= end - position:
                frame.payload = staging[position : position + length]
                position += length
                self._sink.deliver(self, frame, False)
            else:
                self._await_payload(frame, length, staging[position:end])
                position = end
        self._staged = end - position
        if self._staged:
            staging[: self._staged] = staging[position:end]

    def _await_payload(self, frame: Frame, length: int, start: memoryview) -> None:
        if length > limits.FRAME:
            raise ProtocolError(f"a frame of {length} bytes is past the limit of {limits.FRAME}")
        self._aim(frame, self._sink.place(frame, length), length, start)

    def _aim(self, frame: Frame, place: memoryview | None, length: int, start: memoryview) -> None:
        self._placed = place is not None
        if place is None:
            if len(self._landing) < length:
                self._landing = _allocate(length)
            place = self._landing[:length]
        place[: len(start)] = start
        frame.payload = place
        self._arriving, self._arrived = frame, len(start)

    def unplace(self) -> None:
        """Stop reading into the sink's memory: the frame under way will be delivered unplaced."""
        if (frame := self._arriving) and self._placed:
            self._aim(frame, None, len(frame.payload), frame.payload[: self._arrived])

    def read(self, descriptor: memoryview, target: memoryview) -> bool:
        """Fill `target` from the peer's own memory by CMA, if that can be done."""
        return False

    def _release_blocks(self) -> None:
        """The last payload that lay in shared memory has been used."""

    def _in_blocks(self, flags: int, blocks: int, length: int) -> memoryview:
        raise ProtocolError("a frame on a TCP link speaks of shared memory")


def _allocate(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # unlike a bytearray, not paged in until it is used
