"""The data connections, as the kernel sees them."""

import asyncio
import socket
import tracemalloc

import numpy as np
import pytest

from ringcomm import TcpConfig
from ringcomm.support import system
from ringcomm.testing import local_groups
from tests.ranks import config, each, on_ranks

MIB = 1 << 20


def links(group):
    return {
        rank: peer.links
        for rank, peer in group._generation.engine.connections.items()
        if peer.links
    }


@pytest.mark.parametrize("on", [True, False])
async def test_options_are_set_on_both_ends(on):
    settings = TcpConfig(nodelay=on, keepalive=on, socket_buffer_size=50_000 if on else None)
    async with local_groups(2, config=settings) as groups:
        await each(groups, lambda group: group.barrier())
        for group in groups:
            (link,) = links(group)[1 - group.rank]
            option = link.stream.getsockopt
            assert bool(option(socket.IPPROTO_TCP, socket.TCP_NODELAY)) is on
            assert bool(option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)) is on
            assert not link.stream.getblocking()
            for buffer in socket.SO_SNDBUF, socket.SO_RCVBUF:
                assert (option(socket.SOL_SOCKET, buffer) in (50_000, 100_000)) is on


def congestion_control(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


async def congestion_controls(group):
    await group.barrier()
    return congestion_control(links(group)[1 - group.rank][0].stream)


async def test_reno_is_for_loopback_alone(monkeypatch):
    assert await on_ranks(2, congestion_controls, backend="tcp") == [b"reno"] * 2
    monkeypatch.setattr("ringcomm.transport.connector.is_loopback", lambda ip: False)
    with socket.socket() as plain:
        expected = [congestion_control(plain)] * 2
    assert await on_ranks(2, congestion_controls, backend="tcp") == expected


async def test_an_advertised_address_may_be_a_name():
    named = config(backend="tcp", parameters={"tcp_advertise": "localhost"})
    async with local_groups(2, config=named) as groups:
        assert await each(groups, lambda group: group.all_reduce(np.array(1))) == [2, 2]


def test_a_refused_congestion_control_is_no_error():
    one, other = socket.socketpair()  # which have no such option
    with one, other:
        with pytest.raises(OSError, match="not supported"):
            congestion_control(one)
        system.disable_pacing(one)


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_peers_are_dialled_on_first_use_and_once(backend):
    async with local_groups(6, config=config(backend=backend)) as groups:
        assert not any(map(links, groups))
        await each(groups, lambda group: group.all_reduce(np.ones(60), algorithm="ring"))
        for rank, group in enumerate(groups):
            counts = {peer: len(each) for peer, each in links(group).items()}
            assert counts == {(rank - 1) % 6: 1, (rank + 1) % 6: 1}


async def test_streams_share_a_large_transfer():
    async with local_groups(2, config=TcpConfig(streams=4)) as groups:
        while any(len(links(group).get(1 - group.rank, ())) < 4 for group in groups):
            await each(groups, lambda group: group.barrier())
        x = np.arange(2 * MIB)
        _, got = await asyncio.gather(groups[0].send(x, 1), groups[1].recv(0))
        assert np.array_equal(got, x)
        for link in links(groups[1])[0]:
            info = link.stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            assert int.from_bytes(info[128:], "little") >= x.nbytes // 4  # tcpi_bytes_received
        for total in await each(groups, lambda group: group.all_reduce(x + group.rank)):
            assert np.array_equal(total, 2 * x + 1)


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_contiguous_arrays_are_not_copied(backend):
    xs = [np.arange(8 * MIB) + rank for rank in range(2)]
    async with local_groups(2, config=config(backend=backend, early_limit=4 * MIB)) as (a, b):
        tracemalloc.start()
        try:
            await asyncio.gather(b.recv(0, out=xs[1]), a.send(xs[0], 1))
            await each([a, b], lambda group: group.all_reduce(xs[group.rank]))
            await each([a, b], lambda group: group.broadcast(xs[group.rank]))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < xs[0].nbytes // 4
    assert np.array_equal(xs[1], 2 * np.arange(8 * MIB))


async def test_tiny_buffers():
    async def body(group):
        total = await group.all_reduce(np.arange(20_000) + group.rank)
        assert np.array_equal(total, 3 * np.arange(20_000) + 3)

    await on_ranks(3, body, backend="tcp", parameters={"tcp_buffer_size": 1})


@pytest.mark.both_loops
async def test_a_system_without_epoll_or_sendmsg(monkeypatch):
    monkeypatch.setattr(system, "HAS_EPOLL", False)
    monkeypatch.setattr(system, "HAS_SENDMSG", False)
    for total in await on_ranks(3, lambda g: g.all_reduce(np.arange(MIB) + g.rank), backend="tcp"):
        assert np.array_equal(total, 3 * np.arange(MIB) + 3)


async def test_an_array_past_two_gib():
    count = (1 << 28) + 3
    marks = np.append(np.arange(0, count, 1_000_003), count - 1)

    async def body(group):
        x = np.zeros(count)  # pages that are only read cost nothing
        x[marks] = marks + group.rank + 1
        if await group.reduce(x) is not None:
            assert np.array_equal(x[marks], 2 * marks + 3)
            assert x.sum() == (2 * marks + 3).sum()

    await on_ranks(2, body, timeout=100)
