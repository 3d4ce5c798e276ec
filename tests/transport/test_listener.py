"""Listeners, which the rendezvous server and every rank have."""

import asyncio
import contextlib
import socket

import pytest

from ringcomm.config import Backend, TcpConfig
from ringcomm.support import system
from ringcomm.transport.connector import Connector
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


@pytest.mark.skipif(not system.HAS_LOCAL_ADDRESSES, reason="needs shared memory")
async def test_a_rank_that_stops_never_sends_a_dialler_from_its_local_socket_to_tcp():
    """The dialler would get through, and warn that shared memory is out of reach."""
    connector = Connector(Backend.AUTO, TcpConfig(), Credentials(), "127.0.0.1")
    with contextlib.closing(connector), system.local_socket() as local:
        local.connect(system.local_address(connector.contact.local))
        local.setblocking(False)
        await asyncio.get_running_loop().sock_recv(local, 1000)
        stopping = asyncio.create_task(connector.stop())
        while True:
            with contextlib.suppress(BlockingIOError):
                assert local.recv(1) == b""
                break
            await asyncio.sleep(0)
        with socket.socket() as tcp:
            is_refused = tcp.connect_ex(("127.0.0.1", connector.contact.port))
        await stopping
    assert is_refused
