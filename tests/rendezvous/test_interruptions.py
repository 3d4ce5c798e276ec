"""Joining and regrouping are cut short at their most awkward moments, and nothing is left open.

The fixture that looks for leaks after every test makes most of the checks.
"""

import asyncio
import contextlib
import threading

import pytest

from ringcomm import NotInitializedError, RendezvousError, RendezvousServer, connect
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.generation import Generation
from ringcomm.rendezvous.port_mapper import PortMapper
from ringcomm.testing import local_groups
from ringcomm.transport.address import Address
from ringcomm.transport.connector import Connector
from tests.ranks import config


@pytest.fixture
def held_in(monkeypatch):
    """A block that begins once `owner.name` is called, which goes on soon after the block ends."""

    @contextlib.asynccontextmanager
    async def hold(owner, name):
        original, called, released = getattr(owner, name), threading.Event(), threading.Event()

        async def slow(*args):
            called.set()
            while not released.is_set():
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.05)  # for a cancellation to cross from the caller's thread
            return await original(*args)

        monkeypatch.setattr(owner, name, slow)
        try:
            assert await asyncio.to_thread(called.wait, 30)
            yield
        finally:
            released.set()

    return hold


async def cancel(call, moment):
    task = asyncio.ensure_future(call)
    async with moment:
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_regroup_is_cancelled_while_the_old_generation_closes(held_in):
    async with local_groups(1, config=config()) as (group,):
        await group.commit()  # its loop now watches the generation's engine
        await cancel(group.regroup(), held_in(Connector, "stop"))
    assert group._generation.engine.progress._loop is None


async def test_a_group_is_closed_as_its_next_generation_forms(held_in):
    async with local_groups(2, config=config()) as (a, b):
        regrouping = asyncio.create_task(a.regroup())
        await asyncio.sleep(0)
        for _ in range(2):
            await a.store.add("so the server has the request")
        closing = asyncio.create_task(a.close())
        async with held_in(Generation, "leave"):
            b = await b.regroup()
        await closing
        with pytest.raises(NotInitializedError, match="closed while it was regrouping"):
            await regrouping
        await b.close()


async def test_a_refused_join_is_cancelled_while_it_cleans_up(held_in):
    async with RendezvousServer() as server, connect(server.address, world_size=1, rank=0):
        twin = connect(server.address, world_size=1, rank=0)
        await cancel(twin, held_in(Connector, "stop"))


async def test_a_join_is_cancelled_while_it_drops_a_server_that_hung_up(held_in, monkeypatch):
    async def hang_up(*_, **__):
        raise RendezvousError("the server is gone")

    monkeypatch.setattr(Client, "request", hang_up)
    async with RendezvousServer() as server:
        await cancel(connect(server.address, world_size=1), held_in(Client, "close"))


async def test_a_port_mapper_is_cancelled_while_it_looks_for_a_duplicate(held_in):
    publishing = PortMapper("job", "localhost").publish(Address("127.0.0.1", 1))
    await cancel(publishing, held_in(PortMapper, "_refuse_duplicate"))
