"""A link ends with no last words. Whose fault that is, the rendezvous server may know better."""

import asyncio
import threading

import numpy as np
import pytest

from ringcomm import PeerLostError
from ringcomm.engine import Fault
from ringcomm.engine.connection import ConnectionEvent
from ringcomm.rendezvous.job import Job
from ringcomm.testing import Simulation, local_groups
from tests.processes import assert_blames, failure
from tests.ranks import config, each

backends = pytest.mark.parametrize("backend", ["tcp", "cpu"])
FROZEN = Fault("lost", (0,), "was lost: it is frozen")


async def link_up(groups):
    await each(groups, lambda group: group.all_to_all([np.ones(1)] * len(groups)))
    await each(groups, lambda group: group.commit())


def delay_verdicts(monkeypatch):
    """No probe is answered, as if the rank that it asks about had yet to read the ping."""
    monkeypatch.setattr(Job, "probe", lambda *_: ())


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@backends
async def test_a_rank_that_is_cut_off_before_it_is_told_why_names_itself(backend, monkeypatch):
    """As when the news is queued behind data that the rank, being frozen, does not read."""
    delay_verdicts(monkeypatch)
    async with local_groups(2, config=config(backend=backend)) as (a, b):
        await link_up([a, b])
        waiting = asyncio.create_task(failure(a.recv, 1))
        ours, theirs = a._generation.engine, b._generation.engine
        with theirs.progress.lock:
            theirs.connection(0).change(ConnectionEvent.CLOSE)
        await until(lambda: not ours.connection(1).links)
        with theirs.progress.lock:
            theirs.lose(FROZEN)
        assert_blames([await waiting], PeerLostError, [0], "frozen")


@backends
async def test_a_lost_rank_accuses_nobody(backend):
    async with local_groups(3, config=config(backend=backend)) as groups:
        pair = (await each(groups, lambda group: group.new_group([1, 2])))[1:]
        await link_up(groups)
        engine = groups[0]._generation.engine
        with engine.progress.lock:
            engine.lose(FROZEN)
            engine.lose(Fault("lost", (1,), "was lost: it hung up"))
        await groups[0].store.set("so the server has heard all", b"")
        await each(pair, lambda group: group.commit())
        assert await each(pair, lambda group: group.all_reduce(np.array(1))) == [2, 2]


async def test_no_message_overtakes_those_that_a_broken_stream_swallowed(monkeypatch):
    delay_verdicts(monkeypatch)
    striped = config(backend="tcp", parameters={"tcp_streams": 2})
    async with local_groups(2, config=striped) as (a, b):
        await link_up([a, b])
        ours, theirs = a._generation.engine, b._generation.engine
        await until(lambda: len(ours.connection(1).links) == len(theirs.connection(0).links) == 2)
        waiting = asyncio.create_task(failure(b.recv, 0))
        with ours.progress.lock:
            ours.connection(1).links[0]._fail(ConnectionResetError())
        sending = asyncio.create_task(a.send(np.ones(1), 1))
        await until(lambda: not theirs.connection(0).links)
        with ours.progress.lock:
            ours.lose(Fault("lost", (1,), "was lost: its link broke"))
        assert_blames([await waiting], PeerLostError, [1])
        await asyncio.gather(sending, return_exceptions=True)


@pytest.mark.parametrize("leaves", [True, False])
async def test_a_rank_that_hangs_up_on_answering_is_only_lost_if_it_has_not_left(
    leaves, monkeypatch
):
    if leaves:
        delay_verdicts(monkeypatch)
    async with local_groups(2, config=config(backend="tcp")) as (a, b):
        hung_up = threading.Event()
        b._generation.attach = lambda _, link: (link.stream.close(), hung_up.set())
        waiting = asyncio.create_task(failure(a.recv, 1))
        await until(hung_up.is_set)
        if leaves:
            await b.close()
        assert_blames([await waiting], PeerLostError, [1], "has left" if leaves else "was lost")


@backends
@pytest.mark.parametrize("server_first", [False, True])
async def test_a_rank_that_leaves_as_its_link_breaks_is_lost_all_the_same(backend, server_first):
    """Its last messages may have gone with the link, so the others cannot just carry on."""
    async with local_groups(3, config=config(backend=backend)) as groups:
        await link_up(groups)
        waiting = asyncio.create_task(failure(groups[1].recv_any))
        if server_first:
            groups[1]._generation.notified({"notice": "left", "ranks": [0], "wrote": []})
        engine = groups[0]._generation.engine
        with engine.progress.lock:
            engine.connection(1).change(ConnectionEvent.CLOSE)
        await groups[0].close()
        assert_blames([await waiting], PeerLostError, [0], "was lost")


@backends
@pytest.mark.parametrize("attached", [True, False])
async def test_so_is_one_whose_very_first_message_went_with_the_link(
    backend, attached, monkeypatch
):
    delay_verdicts(monkeypatch)
    async with local_groups(3, config=config(backend=backend)) as (a, b, _):
        unread, engine = [], b._generation.engine
        b._generation.attach = lambda _, link: unread.append(link)
        waiting = asyncio.create_task(failure(b.recv_any))
        await a.send(np.ones(1), 1)
        await until(lambda: unread)
        with engine.progress.lock:
            if attached:
                engine.attach(0, unread[0])
                unread[0]._fail(ConnectionResetError())
            else:
                unread[0].stream.close()
        await a.close()
        assert_blames([await waiting], PeerLostError, [0], "last messages")


@backends
async def test_a_link_that_breaks_unread_after_the_server_s_word_is_a_loss_too(backend):
    async with local_groups(3, config=config(backend=backend)) as (a, b, _):
        unread, engine = [], b._generation.engine
        b._generation.attach = lambda _, link: unread.append(link)
        a._generation.suspect = lambda _: None
        waiting = asyncio.create_task(failure(b.recv_any))
        await a.send(np.ones(1), 1)
        await until(lambda: unread)
        with engine.progress.lock:
            engine.attach(0, unread[0])
            engine.peer_left(0, wrote=True)
            unread[0]._fail(ConnectionResetError())
        assert_blames([await waiting], PeerLostError, [0], "was lost")


async def test_a_rank_is_given_up_if_the_server_goes_before_it_answers(monkeypatch):
    probed = threading.Event()
    monkeypatch.setattr(Job, "probe", lambda *_: probed.set() or ())
    async with local_groups(2, config=config(backend="tcp")) as (a, b):
        b._generation.attach = lambda _, link: link.stream.close()
        waiting = asyncio.create_task(failure(a.recv, 1))
        await until(probed.is_set)
        a._generation._loop.call_soon_threadsafe(a._generation._client.server_gone, "is gone")
        assert_blames([await waiting], PeerLostError, [1], "was lost")


def test_a_rank_that_has_left_is_not_called_unreachable_on_a_slow_network():
    async def body(group):
        await asyncio.sleep(simulation.random.uniform(0, 1.6))
        return await failure(group.recv, group.rank - 1) if group.rank % 2 else None

    for seed in range(20):
        simulation = Simulation(8, seed=seed, latency=0.2, jitter=4)
        results = simulation.run(body)
        for rank in range(1, 8, 2):
            assert_blames([results[rank]], PeerLostError, [rank - 1], "has left")
