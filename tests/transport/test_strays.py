"""Stray clients are dropped, each limit is enforced, and the job goes on."""

import asyncio
import contextlib
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest

import ringcomm
from ringcomm import ProtocolError, RendezvousError
from ringcomm.support import limits, objects
from ringcomm.support.arrays import Layout
from ringcomm.testing import local_groups
from ringcomm.transport import frames, handshake
from ringcomm.transport.channel import Channel
from ringcomm.transport.frames import HEADER
from tests.ranks import config, each
from tests.transport.wiretap import data_address, server_address, stranger, until_dropped

GREETING = struct.pack("<8sH?32s", b"RINGCOMM", handshake.WIRE_VERSION, False, b"n")
OTHER_VERSION = struct.pack("<8sH?32s", b"RINGCOMM", 999, False, b"n")
STRAYS = [
    b"",
    b"GET / HTTP/1.1\r\n\r\n",
    GREETING[:20],
    GREETING,
    GREETING + bytes(32),
    OTHER_VERSION,
]
both_listeners = pytest.mark.parametrize("address_of", [server_address, data_address])


@pytest.fixture
async def groups():
    async with local_groups(2, config=config(backend="tcp", token="secret")) as groups:
        yield groups


async def assert_healthy(groups):
    async def body(group):
        assert (await group.all_reduce(np.ones(1)))[0] == 2
        await group.commit()

    await each(groups, body)


@contextlib.contextmanager
def allocates_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2 * limits.MIB
    finally:
        tracemalloc.stop()


@both_listeners
async def test_a_stray_client_is_dropped_by_the_deadline(groups, address_of, monkeypatch):
    async def stray(data):
        async with stranger(address_of(groups[1])) as (reader, writer):
            writer.write(data)
            assert (await until_dropped(reader))[len(GREETING) :] in (b"", bytes(32))

    with monkeypatch.context() as patch:
        patch.setattr(limits, "HANDSHAKE_SECONDS", 0.3)
        await asyncio.gather(*map(stray, STRAYS))
    await assert_healthy(groups)


@both_listeners
async def test_too_many_silent_clients_lose_their_oldest_and_lock_nobody_out(
    groups, address_of, monkeypatch
):
    monkeypatch.setattr(limits, "PENDING_CONNECTIONS", 4)
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 100)
    async with contextlib.AsyncExitStack() as stack:
        readers = []
        for _ in range(7):
            reader, _ = await stack.enter_async_context(stranger(address_of(groups[1])))
            await reader.readexactly(len(GREETING))
            readers.append(reader)
        await asyncio.gather(*map(until_dropped, readers[:3]))
        assert not any(reader.at_eof() for reader in readers[3:])
        await assert_healthy(groups)
        place = {"name": "another", "world_size": 1, "config": groups[0].config}
        await (await ringcomm.connect(groups[0].address, **place)).close()


@pytest.mark.parametrize(
    ("reply", "why"), [(OTHER_VERSION, "wire version 999"), (b"HTTP/1.1 400 ", "does not speak")]
)
async def test_a_rank_that_dials_something_else_says_so(reply, why):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readexactly(len(GREETING))
            writer.write(reply)

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(RendezvousError, match=why):
            await ringcomm.connect(address, world_size=1, config=config())


@pytest.mark.parametrize("first", [True, False])
async def test_a_control_message_past_the_limit_is_refused_on_its_length(groups, first):
    channel = await Channel.dial(server_address(groups[0]), lambda _: None)
    with contextlib.closing(channel), allocates_little():
        await handshake.Credentials("secret").introduce(channel, "127.0.0.1")
        if not first:
            await channel.send({"do": "hello", "heartbeat_timeout": 1000})
            await channel.receive()
        await channel.write(
            struct.pack("<I", (64 * limits.KIB if first else limits.CONTROL_MESSAGE) + 1)
        )
        if not first:
            assert (await asyncio.wait_for(channel.receive(), 30))["notice"] == "evicted"
        with pytest.raises(ConnectionError):
            await asyncio.wait_for(channel.receive(), 5 if first else 30)
    await assert_healthy(groups)


async def test_a_frame_past_the_limit_is_refused_on_its_header_and_its_sender_named(groups):
    await assert_healthy(groups)
    (link,) = groups[1]._open.peers[0].links
    with allocates_little():
        rest = [0] * (len(HEADER.unpack(bytes(HEADER.size))) - 3)
        link.stream.sendmsg((HEADER.pack(frames.EAGER, 0, limits.FRAME + 1, *rest), b""), (), 0)
        with pytest.raises(ProtocolError, match=f"past the limit of {limits.FRAME}") as caught:
            await groups[0].recv(1)
    assert caught.value.ranks == [1]


async def test_the_store_takes_up_to_its_limits_and_no_more(groups):
    store, key = groups[0].store, "k" * limits.STORE_KEY
    largest = bytes(limits.STORE_VALUE - (len(objects.encode(bytes(limits.MIB))) - limits.MIB))
    await store.set(key, largest)
    assert await store.compare_set(key, largest, b"x" + largest[1:]) == b"x" + largest[1:]
    for arguments in [(key + "k", 1), ("é" * limits.STORE_KEY, 1), (key, largest + b"x")]:
        with pytest.raises(ValueError, match="limit"):
            await store.set(*arguments)
    await assert_healthy(groups)


async def test_an_object_past_the_limits_is_not_sent(groups, monkeypatch):
    nested = []
    for _ in range(limits.NESTING - 1):
        nested = [nested]
    await groups[0].send_object(nested, 1)
    assert await groups[1].recv_object(0) == nested
    with pytest.raises(ValueError, match="nests more than"):
        await groups[0].broadcast_object([nested])
    monkeypatch.setattr(limits, "OBJECT", 1000)
    with pytest.raises(ValueError, match="the limit is 1000"):
        await groups[0].broadcast_object(bytes(1000))
    await assert_healthy(groups)


def test_a_dtype_past_the_limit_is_refused_both_ways():
    fields = [(f"field {number:0200}", "<u1") for number in range(400)]
    with pytest.raises(ValueError, match=str(limits.DTYPE)):
        Layout(np.dtype(fields), (1,)).encode()
    with pytest.raises(ProtocolError, match=str(limits.DTYPE)):
        Layout.decode(msgpack.packb([fields, [1]]))


def test_a_world_past_the_limit_is_refused():
    with pytest.raises(ringcomm.ConfigurationError, match=str(limits.WORLD_SIZE)):
        ringcomm.connect("127.0.0.1:1", world_size=limits.WORLD_SIZE + 1)
