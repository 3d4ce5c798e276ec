"""Short frames that a call writes to a link, and reads from it, with no `Frame`."""

import socket
from unittest.mock import Mock

import pytest

from ringcomm.engine.connection import OVERHEAD, Connection
from ringcomm.transport.frames import EAGER, Frame
from ringcomm.transport.link import Link

WANTED = EAGER, 0, 4, 1, 2, 3, 4


@pytest.fixture
def ends():
    """A connection with credit for one short frame, its sink, and the socket of its peer."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        connection, link, sink = Connection(1, 2 * OVERHEAD, Mock()), Link(ours, 256), Mock()
        link.open(sink, Mock())
        connection.attach(link)
        yield connection, sink, theirs


@pytest.mark.parametrize("blocked", [False, True])
def test_credit_that_a_message_waits_for_is_not_taken_in_silence(ends, blocked):
    connection, sink, theirs = ends
    assert connection.send_direct(EAGER, 1, 1, 0, 0, bytes(8))
    if blocked:
        connection.request_to_send(Frame(EAGER, 1, 9, 0, 0, memoryview(b"waits")), 0)
    frame = Frame(EAGER, 1, 2, 3, 4, memoryview(b"data"), credit=OVERHEAD + 8)
    theirs.sendall(frame.pack() + b"data")
    assert connection.pull_direct(WANTED, b"", 0) == (None if blocked else b"data")
    delivered = [call.args[1].credit for call in sink.deliver.call_args_list]
    assert delivered == [OVERHEAD + 8] * blocked


def test_a_watchdogs_error_is_not_taken_for_the_sockets(ends):
    connection, _, _ = ends
    stream = connection.links[0].stream = Mock()
    stream.sendmsg.side_effect = [TimeoutError("watchdog"), BlockingIOError]
    stream.recv_into.side_effect = [TimeoutError("watchdog"), BlockingIOError]
    with pytest.raises(TimeoutError, match="watchdog"):
        connection.send_direct(EAGER, 1, 1, 0, 0, bytes(8))
    with pytest.raises(TimeoutError, match="watchdog"):
        connection.pull_direct(WANTED, b"", 0)
