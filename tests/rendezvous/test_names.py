"""One name is one job."""

import asyncio

import pytest

from ringcomm import ConfigurationError, RendezvousError, RendezvousServer, connect
from tests.ranks import config, each


@pytest.fixture
def server():
    with RendezvousServer() as running:
        yield running


@pytest.fixture
def join(server):
    def start(timeout=30, **arguments):
        settings = config(timeout=timeout)
        return asyncio.ensure_future(connect(server.address, config=settings, **arguments))

    return start


async def until_joining(server, count):
    members = server._running[1].state.members
    while sum(member.pending is not None for member in list(members.values())) != count:
        await asyncio.sleep(0.005)


async def test_a_restarted_founder_founds_no_second_job_and_takes_no_late_joiner(server, join):
    founder, worker = await join(world_size=1), join(late=True)
    founder, worker = await asyncio.gather(founder.regroup(2), worker)
    await founder.store.set("owner", "the first")
    await founder.close()
    worker = await worker.regroup()
    with pytest.raises(RendezvousError, match="running with its full world size"):
        await join(world_size=1)
    late = join(late="auto", world_size=1)
    groups = await asyncio.gather(worker.regroup(2), late)
    assert await groups[1].store.get("owner") == "the first"
    await each(groups, lambda group: group.close())


async def test_the_next_job_of_a_name_begins_when_the_last_has_ended(server, join):
    first, second = await asyncio.gather(*(join(rank=r, world_size=2) for r in (0, 1)))
    await first.store.set("k", 1)
    await first.close()
    with pytest.raises(RendezvousError, match=r'running job .* to end.* late="auto"'):
        await join(timeout=0.5, world_size=1)
    following, late = join(world_size=1), join(late=True)
    await until_joining(server, 2)
    groups = await asyncio.gather(second.regroup(2), late)
    assert not following.done()
    await each(groups, lambda group: group.close())
    async with await following as group:
        assert (group.generation, await group.store.add("k")) == (0, 1)


async def test_auto_founds_a_job_with_the_first_callers_and_the_rest_join_it_late(server, join):
    joins = [join(late="auto", world_size=2) for _ in range(3)]
    while sum(each.done() for each in joins) < 2:
        await asyncio.sleep(0.005)
    founders = [each.result() for each in joins if each.done()]
    assert [(group.generation, group.world_size) for group in founders] == [(0, 2)] * 2
    (late,) = (each for each in joins if not each.done())
    groups = [*await each(founders, lambda group: group.regroup(3)), await late]
    assert await each(groups, lambda group: group.all_reduce(1)) == [3] * 3
    await each(groups, lambda group: group.close())


async def test_auto_founds_the_job_anew_if_that_ends_without_a_regroup(server, join):
    first = await join(late="auto", world_size=1)
    second = join(late="auto", world_size=1)
    await until_joining(server, 1)
    await first.close()
    async with await second as group:
        assert (group.generation, group.world_size) == (0, 1)


def test_refusals():
    for arguments, words in [
        ({"late": "auto"}, "give world_size"),
        ({"late": "maybe"}, 'True, False or "auto"'),
        ({"serve": True, "world_size": 1}, "one address"),
    ]:
        with pytest.raises(ConfigurationError, match=words):
            connect("127.0.0.1:1,127.0.0.1:2", **arguments)
