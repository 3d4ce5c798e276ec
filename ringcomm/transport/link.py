"""Frames on one non-blocking stream, and their parser.

A write is tried at once, straight from the caller's memory, and queued only if the stream is full.
Reads fill a small staging buffer, so that many small frames cost one system call; a frame that
does not fit is read straight to where the sink wants it.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.support.arrays import Array
from ringcomm.support.memory import full_barrier
from ringcomm.support.system import NO_SIGPIPE, pass_on_interruption
from ringcomm.transport import frames
from ringcomm.transport.frames import Fields, Frame, Header, Payload, pack_header, unpack_header
from ringcomm.transport.poller import Poller
from ringcomm.transport.streams import Stream

HEADER_SIZE = frames.HEADER.size
WRITTEN, READ = 0, 16
"""The places of two counters: where the bytes that have come end, and how far they are parsed."""
ARMED, BLOCKED = 32, 33
"""In a ring, those of two more words: its owner sleeps, and it waits for room."""
IN_RING = 8 * limits.KIB
"""Up to this length, a payload is quicker through a ring than through the outbox."""
_WRITE_BUDGET = limits.MIB


class Sink(Protocol):
    """Where a link's frames go."""

    def place(self, header: Header) -> memoryview | None:
        """The memory that a payload still to come belongs in, if that is known."""

    def deliver(self, link: "Link", header: Header, payload: memoryview, atomic: bool) -> bool:
        """Take a whole frame. Unless `link.placed`, its payload is only valid during this call.

        With `atomic`, a frame that cannot be taken in one step is left, and this returns False.
        """

    def disconnected(self, link: "Link", error: Exception | None) -> None:
        """The link has closed itself, at the end of the stream or on `error`."""


class Link:
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_data",
        "_mine",
        "_theirs",
        "closed",
        "queue",
        "waiting",
    )

    transport = "tcp"
    interruptible = False
    """Whether a signal handler may raise at any point of `put`, or of `receive(atomic=True)`."""
    await_frame: Callable[[], bool] | None = None
    """For a link that can tell without reading: as `ready`, but it looks for a few microseconds."""
    _sink: Sink
    _poller: Poller

    def __init__(self, stream: Stream, buffer_size: int) -> None:
        self.stream = stream
        self.closed = self.placed = self.parsing = self._reorders = False
        self.half_taken = False
        """Set by the sink as it takes a frame in one step, until the parser has passed it."""
        self.queue: deque[Frame] = deque()
        self.waiting: deque[Frame] = deque()
        """Within a host, the frames that wait for room in the outbox, and those behind them."""
        self._data = self._room = _allocate(buffer_size + HEADER_SIZE)
        """The staging buffer, and the part that the next read may fill."""
        self._mine: Any = [0] * (BLOCKED + 1)
        self._theirs: Any = self._mine
        self._padding, self._wrap = 0, -1
        self._scratch = _allocate(0)
        self._arriving: tuple[Header, memoryview] | None = None
        self.arrived = 0
        """The bytes that have come of the last payload that was not read in one go."""

    def open(self, sink: Sink, poller: Poller) -> None:
        self._sink, self._poller = sink, poller
        poller.add(self)

    def fileno(self) -> int:
        return self.stream.fileno()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.queue.clear()
            self._arriving = None
            self._poller.remove(self)
            self.stream.close()

    # Writing

    def send(
        self, fields: Fields, payload: Payload = b"", frame: Frame | None = None
    ) -> Frame | None:
        """`None` if the frame has left already. Otherwise it is queued as `frame`, or a new one."""
        kind, context, call, tag, fingerprint, credit = fields
        header = pack_header(kind, 0, len(payload), context, call, tag, fingerprint, credit, 0)
        written = 0 if self.queue else self._write(header, payload)
        if written == HEADER_SIZE + len(payload):
            return None
        return self._enqueue(frame or Frame(fields, payload), header, written)

    def _write(self, header: bytes, payload: Payload) -> int:
        try:
            return self.stream.sendmsg((header, payload), (), NO_SIGPIPE)
        except OSError as error:  # full; or broken, which the read side reports once drained
            pass_on_interruption(error)
            return 0

    def _enqueue(self, frame: Frame, header: bytes, written: int) -> Frame:
        _skip(frame, header, written)
        self.queue.append(frame)
        if len(self.queue) == 1 and not self.closed:
            self._want_write(True)
        return frame

    def _want_write(self, wanted: bool) -> None:
        self._poller.want_write(self, wanted)

    def writable(self) -> None:
        queue, budget = self.queue, _WRITE_BUDGET
        while queue and budget > 0:
            frame = queue[0]
            budget -= len(frame.payload) + limits.KIB
            _skip(frame, frame.header, self._write(frame.header, frame.payload))
            if frame.header or frame.payload:
                return
            queue.popleft()
            if not queue:
                self._want_write(False)
            frame.sent()

    # Reading

    def receive(self, atomic: bool = False) -> bool:
        """Give the sink the frames that one read of the stream completes. False if nothing came.

        With `atomic` it is only the first frame, and only if the sink takes that in one step.
        """
        mine, theirs, padding = self._mine, self._theirs, self._padding
        try:
            if self._arriving or theirs[WRITTEN] < (mine[READ] + padding & ~padding) + HEADER_SIZE:
                if atomic or self.closed:
                    return False
                self._receive_payload() if self._arriving else self._fill()
            data, end, self.parsing = self._data, theirs[WRITTEN], True
            if reorders := self._reorders:
                full_barrier()
            while (start := mine[READ] + padding & ~padding) + HEADER_SIZE <= end:
                header = unpack_header(data, at := start & self._wrap)
                at, start = at + HEADER_SIZE, start + HEADER_SIZE
                if (stop := start + header[2]) <= end and not header[8]:
                    if not self._sink.deliver(self, header, data[at : at + header[2]], atomic):
                        return False
                    if reorders:
                        full_barrier()  # the payload has been read before the peer may overwrite it
                    mine[READ], self.half_taken = stop, False
                    if atomic:
                        if theirs[BLOCKED]:
                            self.wake()
                        return True
                elif atomic:
                    return False
                elif header[8]:
                    if reorders:
                        full_barrier()
                    mine[READ] = start
                    self._deliver_blocks(header)
                else:
                    self._await_payload(header, data[at : at + end - start])
                    if reorders:
                        full_barrier()
                    mine[READ] = end
                    self._receive_payload()
                if self.closed:
                    break
        except BlockingIOError:
            return False
        except (EOFError, OSError, ProtocolError) as error:
            if atomic:  # raised by a signal handler; or else the next reader meets it again
                raise
            if isinstance(error, OSError):
                pass_on_interruption(error)
            self._fail(None if type(error) is EOFError else error)
        finally:
            self.parsing = False
        return True

    poll: ClassVar[Callable[[Any], bool]] = receive
    """As `receive`, with whatever else the link has to do. False if there was nothing."""

    def readable(self) -> None:
        self.poll()

    def _fill(self) -> None:
        """Read the stream into the staging buffer, which holds less than a header."""
        mine, data = self._mine, self._data
        if left := mine[WRITTEN] - mine[READ]:
            data[:left] = data[mine[READ] : mine[WRITTEN]]
        mine[READ], mine[WRITTEN] = 0, left
        if not (count := self.stream.recv_into(data[left:] if left else self._room)):
            raise EOFError
        mine[WRITTEN], self._room = left + count, data

    def _fail(self, error: Exception | None) -> None:
        self.close()
        self._sink.disconnected(self, error)

    def _await_payload(self, header: Header, start: memoryview) -> None:
        if (length := header[2]) > limits.FRAME:
            raise ProtocolError(f"a frame of {length} bytes is past the limit of {limits.FRAME}")
        self._read_into(header, self._sink.place(header), start)
        if length > 2 * len(self._data):  # more such frames tend to follow, so read only a header
            self._room = self._data[:HEADER_SIZE]

    def _read_into(self, header: Header, place: memoryview | None, start: memoryview) -> None:
        self.placed = place is not None
        if place is None:
            if len(self._scratch) < header[2]:
                self._scratch = _allocate(header[2])
            place = self._scratch[: header[2]]
        place[: len(start)] = start
        self._arriving, self.arrived = (header, place), len(start)

    def _receive_payload(self) -> None:
        assert self._arriving
        header, payload = self._arriving
        # Its receive may have been posted since it began to arrive.
        if not self.placed and (place := self._sink.place(header)):
            self._read_into(header, place, payload[: self.arrived])
            payload = place
        if not (count := self.stream.recv_into(payload[self.arrived :])):
            raise EOFError
        self.arrived += count
        if self.arrived == len(payload):
            self._arriving, self.parsing = None, True
            self._sink.deliver(self, header, payload, False)
            self.placed = self.half_taken = False

    def keep(self, payload: memoryview) -> memoryview:
        """The payload that is being delivered, in memory that outlasts its delivery."""
        if payload.obj is self._scratch.obj and len(payload) == len(self._scratch):
            self._scratch = _allocate(0)
            return payload
        return memoryview(bytearray(payload))

    def unplace(self) -> None:
        """Stop reading into the sink's memory: the frame under way will be delivered unplaced."""
        if self._arriving and self.placed:
            self._read_into(self._arriving[0], None, self._arriving[1][: self.arrived])

    # What only a link within a host can do

    def ready(self) -> bool:
        """Whether `poll` may find work. It needs no lock."""
        return True

    def put(self, header: bytes, payload: Payload) -> bool:
        """Send a short frame by one store, or else nothing. None may be queued. Then `wake`."""
        return False

    def wake(self) -> None:
        """See that the peer polls soon, even if it sleeps."""
        self.send((frames.CREDIT, 0, 0, 0, 0, 0))

    def give(self, key: int, fd: int) -> bool:
        """Pass a descriptor to the peer, ahead of the next frame. False if that cannot be done."""
        return False

    def memory_of(self, key: int) -> Array | None:
        """The shared memory whose descriptor the peer gave under `key`, if that came."""
        return None

    def share_heap(self, fd: int) -> bool:
        """Offer the peer this rank's heap, if it has one. True once the peer has taken it."""
        return False

    def heap(self, length: int) -> Array | None:
        """At least the first `length` bytes of the peer's heap; `None` if the link broke first."""
        raise ProtocolError("a peer on a TCP link speaks of shared memory")

    def read(self, descriptor: Payload, target: Array, *how: Any) -> bool:
        """Fill `target` from the peer's own memory by `cma.read`, if that can be done."""
        return False

    def _deliver_blocks(self, header: Header) -> None:
        raise ProtocolError("a frame on a TCP link speaks of shared memory")


class TlsLink(Link):
    def poll(self) -> bool:
        """No poller can see the bytes that have been decrypted and not read."""
        came = self.receive()
        while not self.closed and self.stream.pending() and self.receive():  # type: ignore[attr-defined]
            pass
        return came


def link_of(stream: Stream, buffer_size: int) -> Link:
    return (TlsLink if hasattr(stream, "pending") else Link)(stream, buffer_size)


def _skip(frame: Frame, header: bytes, written: int) -> None:
    frame.header = header[written:]
    frame.payload = memoryview(frame.payload)[max(0, written - len(header)) :]


def _allocate(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # unlike a bytearray, not paged in until it is used
