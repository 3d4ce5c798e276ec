"""A session outlasts its connection, and each request takes effect exactly once."""

import asyncio
import contextlib
import random

import pytest

from ringcomm import PeerLostError, RendezvousError, RendezvousServer, connect
from ringcomm.rendezvous import presence
from ringcomm.testing import Simulation
from ringcomm.transport.address import Address
from tests.processes import Job, assert_blames, done, failure, hear, opposite_modes, release
from tests.ranks import config, each


class Proxy:
    """Passes connections on to `target`, until it is told otherwise."""

    def __init__(self, target):
        self.target, self.writers, self.relays = target, [], []
        self.dead = set()
        """Connections that stay open, and carry nothing."""
        self.port, self.on_data = 0, lambda: None

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.relay, "127.0.0.1", self.port)
        self.port = self.server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self.server.close()
        while not all(relay.done() for relay in self.relays):
            self.reset()
            await asyncio.wait(self.relays, timeout=0.01)

    def reset(self):
        while self.writers:
            self.writers.pop().transport.abort()

    async def copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while part := await reader.read(1 << 16):
                self.on_data()
                if not (writer in self.dead or writer.is_closing()):
                    writer.write(part)

    async def relay(self, reader, writer):
        self.relays.append(asyncio.current_task())
        with contextlib.suppress(OSError), contextlib.closing(writer):
            theirs = await asyncio.open_connection(*Address.parse(self.target, 0))
            self.writers += writer, theirs[1]
            await asyncio.gather(self.copy(reader, theirs[1]), self.copy(theirs[0], writer))


@contextlib.asynccontextmanager
async def behind_a_proxy(size, **settings):
    async with RendezvousServer() as server, Proxy(server.address) as proxy:
        joins = [
            connect(proxy.address, rank=rank, world_size=size, config=config(**settings))
            for rank in range(size)
        ]
        groups = await asyncio.gather(*joins)
        try:
            yield proxy, groups
        finally:
            await each(groups, lambda group: group.close())


async def count_commit_and_regroup(group, steps=12):
    """The sums that this rank got, and its last generation."""
    sums = []
    for step in range(steps):
        sums.append(await group.store.add("n"))
        await group.store.set(f"{step} {group.rank}", bytes([step]))
        assert await group.store.get(f"{step} {(group.rank + 1) % 3}") == bytes([step])
        await group.commit()
        assert await group.store.delete(f"{step} {group.rank}")
        if step % 4 == 0:
            group = await group.regroup(min_size=3)
    await group.commit()
    await group.close()
    return sums, group.generation


def assert_exactly_once(results):
    assert sorted(n for sums, _ in results for n in sums) == list(range(1, 37))
    assert [generation for _, generation in results] == [3] * 3


async def test_resets_in_the_middle_of_requests_and_of_answers():
    rng, resets = random.Random(0), []
    async with behind_a_proxy(3) as (proxy, groups):
        proxy.on_data = lambda: rng.random() < 0.015 and resets.append(proxy.reset())
        assert_exactly_once(await each(groups, count_commit_and_regroup))
        proxy.on_data = lambda: None
    assert len(resets) >= 3


@pytest.mark.parametrize("fault", ["reset", "restart"])
def test_a_fault_at_any_moment_of_a_simulation(fault):
    for seed in range(12):
        simulation = Simulation(3, seed=seed)
        for nth in 1, 4, 5, 9:
            moment = {"at": "commit", "nth": nth, "after": (0, 0.0006)}
            if fault == "reset":
                simulation.reset(simulation.random.randrange(3), **moment)
            else:
                simulation.restart_server((0, 0.01), **moment)
        assert_exactly_once(simulation.run(count_commit_and_regroup))


def test_an_addition_that_was_stored_but_not_answered_counts_once():
    async def body(group):
        return [await group.store.add("n") for _ in range(3)]

    for microseconds in range(0, 400, 20):
        simulation = Simulation(1, jitter=0)
        simulation.restart_server(0.001, after=microseconds * 1e-6)
        assert simulation.run(body) == [[1, 2, 3]]


def test_a_commit_is_not_split_by_a_kill_and_a_restart_together():
    async def body(group):
        await group.barrier()
        try:
            await group.commit()
        except PeerLostError:
            return False
        return True

    outcomes = set()
    for seed in range(40):
        simulation = Simulation(4, seed=seed)
        simulation.restart_server(0.01, at="commit", after=(0, 0.0002))
        simulation.kill(3, at="commit", after=(0, 0.0001))
        (outcome,) = set(simulation.run(body)[:3])
        outcomes.add(outcome)
    assert outcomes == {True, False}


async def test_an_outage_shorter_than_the_heartbeat_timeout_loses_nobody():
    async with behind_a_proxy(2) as (proxy, groups):
        await proxy.__aexit__()
        calls = asyncio.create_task(each(groups, lambda group: group.store.add("n")))
        assert await each(groups, lambda group: group.all_reduce(1)) == [2, 2]
        await asyncio.sleep(0.3)
        assert not calls.done()
        await proxy.__aenter__()
        assert sorted(await calls) == [1, 2]
        await each(groups, lambda group: group.commit())


async def test_a_rank_whose_firewall_refuses_the_server_is_not_taken_for_dead(monkeypatch):
    async def refuse(contact):
        raise ConnectionRefusedError

    monkeypatch.setattr(presence, "is_here", lambda contact: False)
    monkeypatch.setattr(presence, "_dial", refuse)
    async with behind_a_proxy(2) as (proxy, groups):
        await each(groups, lambda group: group.commit())
        await proxy.__aexit__()
        await asyncio.sleep(0.1)
        await proxy.__aenter__()
        await each(groups, lambda group: group.commit())


async def test_a_connection_that_falls_silent_is_replaced():
    async with behind_a_proxy(1, heartbeat_timeout=3) as (proxy, [group]):
        proxy.dead |= set(proxy.writers[:2])  # not the watchdog's
        assert [await group.store.add("n") for _ in range(2)] == [1, 2]


def test_each_of_several_silent_connections_in_a_row_is_replaced_as_soon():
    async def body(group):
        loop, waits = asyncio.get_running_loop(), []
        for count in 1, 2, 3:
            group._backend._member.client._connection.pipe.receiver = lambda _: None
            start = loop.time()
            assert await group.store.add("n") == count
            waits.append(loop.time() - start)
        return max(waits)

    assert Simulation(1).run(body)[0] < 6


async def test_a_server_that_has_no_such_job_says_so():
    async with behind_a_proxy(1) as (proxy, [group]), RendezvousServer() as other:
        await group.store.set("k", 1)
        async with connect(other.address, world_size=1):  # which has the same session id
            proxy.target = other.address
            proxy.reset()
            with pytest.raises(RendezvousError, match="restarted without its state"):
                await group.store.add("k")


@opposite_modes
def test_a_killed_rank_that_has_no_links_is_named_with_no_timeout(mode):
    async def body(group, line):
        line.say()
        line.hear()
        return await failure(group.commit), (await done(group.regroup())).world_size

    with Job(mode, heartbeat_timeout=1000) as job:
        ranks = job.ranks(2, body)
        hear(ranks)
        ranks[1].kill()
        release(ranks[:1])
        error, size = ranks[0].hear()
    assert_blames([error], PeerLostError, [1], "has died")
    assert size == 1
