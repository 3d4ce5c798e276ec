"""Looking at a job's connections from outside."""

import asyncio
import contextlib

from ringcomm.transport.address import Address


def data_address(group):
    """Where a rank listens for its peers."""
    _, ip, port, _ = group._generation.roster.contacts[group.rank]
    return Address(ip, port)


def server_address(group):
    return Address.parse(group.address, 0)


@contextlib.asynccontextmanager
async def stranger(address):
    reader, writer = await asyncio.open_connection(*address)
    try:
        yield reader, writer
    finally:
        writer.close()
        with contextlib.suppress(ConnectionError):
            await writer.wait_closed()


async def until_dropped(reader):
    """All that the other end says before it hangs up."""
    heard = b""
    with contextlib.suppress(ConnectionError):
        async with asyncio.timeout(30):
            while part := await reader.read(1 << 16):
                heard += part
    return heard


@contextlib.asynccontextmanager
async def tap(address):
    """A proxy for `address`. Yields its own address, and what each connection carried each way."""
    recordings, relays = [], []

    async def copy(reader, writer):
        recordings.append(recording := bytearray())
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while part := await reader.read(1 << 16):
                recording += part
                writer.write(part)

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        async with stranger(address) as (their_reader, their_writer):
            await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1") as server:
        yield Address(*server.sockets[0].getsockname()), recordings
        await asyncio.gather(*relays)
