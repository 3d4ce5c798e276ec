"""Two ranks that reach the server, but not each other."""

import asyncio
import ctypes
import sys
import time

import numpy as np
import pytest

from bench.soak_rank import drop_incoming
from ringcomm import BackendConfig, ConfigurationError, PeerLostError
from ringcomm.testing import Simulation, local_groups
from tests.processes import Job, hear
from tests.ranks import config, each

CONFIG = BackendConfig(heartbeat_timeout=5)


async def until_lost(group):
    """The ranks that the error names and the time, and then the size of the job without them."""
    try:
        while True:
            await group.all_to_all([np.ones(3)] * group.world_size)
            await asyncio.sleep(0.1)
    except PeerLostError as error:
        named, seconds = error.ranks, asyncio.get_running_loop().time()
    assert 4 < seconds < 9
    if group.rank in named:
        return named, None
    group = await group.regroup(exclude=named)
    return named, await group.all_reduce(1)


@pytest.mark.parametrize("nth", [1, 5], ids=["before they link up", "later"])
@pytest.mark.parametrize("seed", range(4))
def test_all_name_the_same_one_of_the_two(seed, nth):
    simulation = Simulation(4, seed=seed, config=CONFIG, time_limit=60)
    ends = simulation.random.sample(range(4), 2)
    simulation.cut(*ends, **{"at": "all_to_all", "nth": nth} if nth > 1 else {})
    guilty = max(ends)
    assert simulation.run(until_lost) == [([guilty], None if r == guilty else 3) for r in range(4)]


def test_a_rank_that_is_cut_off_from_several_is_named_in_their_place():
    simulation = Simulation(4, config=CONFIG, time_limit=60)
    for other in 1, 2, 3:
        simulation.cut(0, other, at="all_to_all", nth=3)
    assert simulation.run(until_lost) == [([0], None), *[([0], 3)] * 3]


@pytest.mark.parametrize("seed", range(6))
def test_an_idle_link_of_an_earlier_generation_is_watched_too(seed):
    async def body(group):
        own = await group.new_group([1, 2])
        if not own:
            return await group.close()
        await own.barrier()
        await group.changed()
        group = await group.regroup()
        await asyncio.wait_for(asyncio.gather(group.changed(), own.changed()), 10)
        return group.rank or (group.accept_losses(), own.accept_losses())

    simulation = Simulation(3, config=CONFIG, seed=seed)
    simulation.cut(1, 2, at="regroup", after=1)
    assert simulation.run(body) == [None, ([1], [1]), 1]


def test_closing_does_not_wait_for_ever_on_a_dead_link():
    async def body(group):
        await group.barrier()
        await asyncio.sleep(0.2)
        await group.close()

    simulation = Simulation(2, config=CONFIG, time_limit=10)
    simulation.cut(0, 1, after=0.1)
    assert simulation.run(body) == [None, None]


@pytest.mark.parametrize(
    "script",
    [
        lambda simulation: simulation.cut(0, 1, 3, at="all_reduce"),
        lambda simulation: simulation.delay(1, 60, at="all_reduce"),
    ],
    ids=["a short cut", "a straggler"],
)
def test_what_is_only_slow_is_not_dead(script):
    async def body(group):
        await group.barrier()
        return (await group.all_reduce(np.ones(100_000))).sum()

    simulation = Simulation(2, config=CONFIG)
    script(simulation)
    assert simulation.run(body) == [200_000] * 2
    assert simulation.elapsed >= 3


def test_a_cut_needs_two_ranks():
    with pytest.raises(ConfigurationError, match="two ranks"):
        Simulation(2).cut(1, 1)


def links(group, rank):
    return group._generation.engine.connections[rank].links


@pytest.mark.skipif(sys.platform != "linux", reason="needs socket filters")
async def test_one_dead_stream_of_two_is_found_on_real_sockets():
    settings = config(backend="tcp", heartbeat_timeout=1, parameters={"tcp_streams": "2"})
    async with local_groups(3, config=settings) as groups:
        await each(groups, lambda group: group.all_to_all([np.ones(1)] * 3))
        while len(links(groups[1], 2)) < 2:
            await asyncio.sleep(0.01)
        drop_incoming(links(groups[1], 2)[1].stream)
        errors = await each(groups, lambda group: group.recv_any(), errors=True)
    assert [(type(error), error.ranks) for error in errors] == [(PeerLostError, [2])] * 3
    assert "its link to rank 1 of the job has carried nothing for 1 s" in str(errors[0])


class Trickle:
    """A socket that lets 200 kB be read in a second."""

    def __init__(self, sock):
        self.sendmsg, self.fileno, self.close = sock.sendmsg, sock.fileno, sock.close
        self._sock = sock

    def recv_into(self, buffer):
        time.sleep(0.005)
        return self._sock.recv_into(buffer[:1000])


async def test_one_frame_that_takes_far_longer_than_the_timeout_is_no_dead_link():
    settings = config(backend="tcp", heartbeat_timeout=0.6, segment_size=1 << 20)
    async with local_groups(2, config=settings) as (a, b):
        await asyncio.gather(a.barrier(), b.barrier())
        links(b, 0)[0].stream = Trickle(links(b, 0)[0].stream)
        _, got = await asyncio.gather(a.send(np.ones(50_000), 1), b.recv(0))
        assert got.sum() == 50_000
        await asyncio.gather(a.barrier(), b.barrier())


@pytest.mark.skipif(sys.platform != "linux", reason="needs the C library's usleep")
def test_a_rank_that_holds_the_gil_has_no_dead_link():
    async def body(group, line):
        await group.barrier()
        if group.rank:
            ctypes.PyDLL(None).usleep(2_000_000)
        line.say(await group.all_reduce(1))

    with Job(heartbeat_timeout=0.8) as job:
        assert hear(job.ranks(2, body)) == [2, 2]
