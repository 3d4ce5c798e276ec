"""Listeners, which the rendezvous server and every rank have."""

import asyncio
import socket

import pytest

from ringcomm.transport.handshake import Credentials
from ringcomm.transport.listener import Listener, bind_first_free


@pytest.mark.both_loops
@pytest.mark.parametrize("turns", range(6))
async def test_a_connection_that_arrives_as_the_listener_closes_is_closed_too(turns):
    accepted = []

    class Socket(socket.socket):
        def accept(self):
            accepted.append(super().accept())
            return accepted[-1]

    sock = Socket(fileno=bind_first_free("127.0.0.1", [0]).detach())
    listener = Listener(sock, Credentials(None), serve=None)
    await asyncio.sleep(0.01)
    with socket.create_connection(sock.getsockname()):
        for _ in range(turns):
            await asyncio.sleep(0)
        await listener.close()
    assert [each.fileno() for each, _ in accepted] == [-1] * len(accepted)
