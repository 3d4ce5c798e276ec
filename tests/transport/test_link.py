"""The frame parser and writer, over a stream that the test controls."""

import socket
from unittest.mock import Mock

import numpy as np
import pytest

from ringcomm.errors import ProtocolError
from ringcomm.support import memory
from ringcomm.transport.link import Link
from ringcomm.transport.ring import RING_SIZE, RingStream
from ringcomm.transport.shared import SharedLink

LENGTHS = [0, 1, 63, 64, 65, 0, 300, 5000, 2]
FRAMES = [(1, 2**64 - 1, n, 2**50 + n, 7, np.random.default_rng(n).bytes(n)) for n in LENGTHS]


class Pipe:
    """Moves at most `step` bytes a call."""

    def __init__(self, step, data=b""):
        self.step, self.data, self.ended = step, bytearray(data), False

    def sendmsg(self, buffers, *_):
        taken = b"".join(buffers)[: self.step]
        self.data += taken
        return len(taken)

    def recv_into(self, buffer):
        if not (self.data or self.ended):
            raise BlockingIOError
        count = min(self.step, len(buffer), len(self.data))
        buffer[:count] = self.data[:count]
        del self.data[:count]
        return count

    def close(self):
        pass


class Sink:
    def __init__(self, places=False):
        self.places, self.rooms, self.frames, self.ends = places, [], [], []

    def place(self, header):
        if self.places:
            self.rooms.append(bytearray(header[2]))
            return memoryview(self.rooms[-1])
        return None

    def deliver(self, link, header, payload, atomic):
        payload = bytes(self.rooms[-1] if link.placed else payload)
        self.frames.append((header[0], *header[3:7], payload))
        return True

    def disconnected(self, link, error):
        self.ends.append(error)


def opened(pipe, sink, buffer_size=256):
    link = Link(pipe, buffer_size)
    link.open(sink, Mock())
    return link


def encode(frames, step=10**6):
    pipe, on_sent, waiting = Pipe(step), Mock(), 0
    link = opened(pipe, Sink())
    for *numbers, payload in frames:
        if frame := link.send((*numbers, 0), payload):
            frame.on_sent, waiting = on_sent, waiting + 1
    while on_sent.call_count < waiting:
        link.writable()
    return bytes(pipe.data)


def drain(link):
    while link.stream.data:
        link.readable()


@pytest.mark.parametrize("step", [1, 7, 64, 100])
def test_partial_writes_give_the_same_bytes(step):
    assert encode(FRAMES, step) == encode(FRAMES)


@pytest.mark.parametrize("step", [1, 7, 65, 10**6])
@pytest.mark.parametrize("buffer_size", [1, 256, 65536])
@pytest.mark.parametrize("places", [False, True])
def test_frames_are_parsed_however_the_bytes_arrive(step, buffer_size, places):
    last = encode(FRAMES[-3:-2])
    for cut in 0, 5, 100:
        pipe, sink = Pipe(step, encode(FRAMES) + last[:cut]), Sink(places)
        drain(link := opened(pipe, sink, buffer_size))
        assert sink.frames == FRAMES
        pipe.data += last[cut:]
        drain(link)
        assert sink.frames == [*FRAMES, FRAMES[-3]]


def test_a_frame_under_way_can_be_taken_out_of_the_sinks_memory():
    data, sink = encode(FRAMES[-2:]), Sink(places=True)
    drain(link := opened(Pipe(10**6, data[:2000]), sink))
    link.unplace()
    sink.places = False
    sink.rooms[0][:] = bytes(5000)
    link.stream.data += data[2000:]
    drain(link)
    assert sink.frames == FRAMES[-2:]
    assert not any(sink.rooms[0])


def test_a_frame_under_way_moves_to_the_sinks_memory_once_there_is_some():
    data, sink = encode(FRAMES[-2:]), Sink()
    drain(link := opened(Pipe(500, data[:2000]), sink))
    sink.places = True
    link.stream.data += data[2000:]
    drain(link)
    assert sink.frames == FRAMES[-2:]
    assert sink.rooms[0] == FRAMES[-2][-1]


@pytest.mark.parametrize("cut", [10, 2000])
def test_a_truncated_frame_is_not_delivered(cut):
    sink = Sink()
    drain(link := opened(Pipe(10**6, encode(FRAMES[-2:])[:cut]), sink))
    link.stream.ended = True
    link.readable()
    assert (sink.frames, sink.ends, link.closed) == ([], [None], True)


def test_a_watchdogs_error_is_not_taken_for_the_sockets():
    link = opened(stream := Mock(spec=["sendmsg", "recv_into"]), Sink())
    stream.sendmsg.side_effect = stream.recv_into.side_effect = TimeoutError("watchdog")
    with pytest.raises(TimeoutError, match="watchdog"):
        link.send((*FRAMES[1][:-1], 0), b"data")
    with pytest.raises(TimeoutError, match="watchdog"):
        link.poll()


@pytest.fixture
def rings():
    """A link in shared memory that has read one frame, its sink, and the link that writes to it."""
    if not memory.HAS_MEMFD:
        pytest.skip("shared memory needs Linux")
    (ours, theirs), sink = socket.socketpair(), Sink()
    mine, other = (memoryview(bytearray(RING_SIZE)) for _ in range(2))
    with ours, theirs:
        reader = SharedLink(RingStream(ours, mine, other), Mock(), memoryview(b""), 0)
        writer = SharedLink(RingStream(theirs, other, mine), Mock(), memoryview(b""), 0)
        reader.open(sink, Mock())
        writer.send((1, 0, 0, 0, 0, 0), b"first")
        reader.poll()
        yield reader, sink, writer


def test_a_frame_that_comes_just_after_the_ring_was_found_empty_is_no_fault(rings):
    (reader, sink, writer), unread = rings, rings[0].stream.unread
    reader.stream.unread = lambda: writer.send((1, 0, 0, 0, 0, 0), b"") or unread()
    reader.receive()
    reader.poll()
    assert ([frame[-1] for frame in sink.frames], sink.ends) == ([b"first", b""], [])


@pytest.mark.parametrize("length", [1, 64, 122])
def test_part_of_a_header_in_a_ring_is_a_fault_however_it_is_aligned(rings, length):
    reader, sink, writer = rings
    writer.stream.sendmsg((b"", bytes(length)))
    reader.poll()
    assert [type(error) for error in sink.ends] == [ProtocolError]
