"""A timeout's `ranks` go to `regroup(exclude=)`, so they hold only ranks that are at fault."""

import asyncio
import ctypes
import random

import numpy as np
import pytest

from ringcomm import CollectiveTimeoutError
from ringcomm.rendezvous import diagnosis
from ringcomm.testing import Simulation
from tests.processes import HAS_GIL, Job, assert_blames, failure, hear, release


def blamed(size, others, members=None):
    """Rank 0's error in an all-reduce, while `others` says what some ranks do instead."""

    async def main(group):
        part = await group.new_group(members) if members else group
        await group.barrier()
        if group.rank in others:
            return await asyncio.wait_for(others[group.rank](group), 60)
        return await part.all_reduce(np.ones(64), algorithm="ring", timeout=5)

    error = Simulation(size).run(main, return_exceptions=True)[0]
    assert type(error) is CollectiveTimeoutError
    return error


async def straggle(group):
    await asyncio.sleep(20)


WAITS = {
    "recv": lambda group: group.recv(3),
    "recv_any": lambda group: group.recv_any(),
    "store": lambda group: group.store.get("set by rank 3"),
    "a rank in the call": lambda group: group.recv(1),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_rank_that_only_waits_is_not_named_beside_the_straggler(wait):
    assert blamed(5, {2: WAITS[wait], 3: straggle}).ranks == [3]


@pytest.mark.parametrize("wait", WAITS)
def test_a_rank_that_waits_in_vain_is_named_if_nobody_straggles(wait):
    assert blamed(5, {2: WAITS[wait]}).ranks == [2]


@pytest.mark.parametrize("seed", range(10))
def test_chains_of_receives_lead_to_the_stragglers(seed):
    rng = random.Random(seed)
    order = rng.sample(range(1, 9), rng.randint(3, 8))
    stragglers = order[: rng.randint(1, 2)]
    others = dict.fromkeys(stragglers, straggle)
    for rank in order[len(stragglers) :]:
        source = rng.choice(list(others))
        others[rank] = lambda group, source=source: group.recv(source)
    assert blamed(9, others).ranks == sorted(stragglers)


@pytest.mark.parametrize("wait", ["recv", "recv_any", "store"])
@pytest.mark.parametrize("source", [None, 1, 2])
def test_receives_that_were_posted_earlier_shift_no_blame(source, wait):
    async def main(group):
        anyone = source in (None, group.rank)
        posted = group.start.recv_any(9) if anyone else group.start.recv(source, 9)
        await group.barrier()
        try:
            if group.rank in (2, 3):
                await asyncio.wait_for((straggle if group.rank == 3 else WAITS[wait])(group), 60)
            await group.all_reduce(np.ones(64), algorithm="ring", timeout=5)
        finally:
            posted.cancel()

    assert Simulation(5).run(main, return_exceptions=True)[0].ranks == [3]


def test_nor_do_tasks_that_listen():
    async def main(group):
        listening = asyncio.create_task(group.recv(1, 9) if group.rank != 1 else group.recv_any(9))
        await group.barrier()
        try:
            if group.rank in (2, 3):
                await (straggle(group) if group.rank == 3 else group.recv(3))
            await group.all_reduce(np.ones(64), algorithm="ring", timeout=5)
        finally:
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)

    assert Simulation(5).run(main, return_exceptions=True)[0].ranks == [3]


def test_a_rank_that_has_done_its_part_is_spared_for_a_receive_posted_from_it():
    job = [{"call": "reduce", "doing": "reduce", "made": True, "awaits": [1]}]
    job.append({"doing": "recv", "seconds": 9, "awaits": [2], "posted": True})
    job.append({"call": "reduce", "made": True})
    assert diagnosis.explain(diagnosis.Survey(job, range(3), 0), [1], "reduce", str)[0] == [1]


def test_of_ranks_that_wait_in_a_circle_only_those_in_it_are_named():
    sources = {1: 2, 2: 3, 3: 2}
    assert blamed(5, dict.fromkeys(sources, lambda g: g.recv(sources[g.rank]))).ranks == [2, 3]


def test_a_straggler_outside_the_group_is_named_in_the_text_alone():
    error = blamed(4, {2: WAITS["recv"], 3: straggle}, members=[0, 1, 2])
    assert error.ranks == []
    assert "waiting for rank 3 of the job, outside this group, in all_reduce(" in str(error)


@pytest.mark.parametrize("fault", ["delay", "kill_server"])
def test_a_neighbour_is_not_named_for_want_of_a_better_answer(fault):
    async def main(group):
        await group.barrier()
        await asyncio.sleep(20 if fault == "kill_server" and group.rank == 2 else 1)
        await group.all_reduce(np.ones(64), algorithm="ring", timeout=5)

    simulation = Simulation(5)
    arguments = (2, 20) if fault == "delay" else ()
    getattr(simulation, fault)(*arguments, after=0.5)
    for error in simulation.run(main, return_exceptions=True):
        assert type(error) is CollectiveTimeoutError
        assert set(error.ranks) <= {2}


def test_a_silent_rank_that_nobody_needs_is_spared():
    inside = {"call": "gather()", "doing": "gather()", "made": True, "awaits": [2]}
    survey = diagnosis.Survey([inside, None, {"made": False}], range(3), 0)
    assert diagnosis.explain(survey, [2], "gather()", str)[0] == [2]


def test_a_late_message_is_traced_to_the_straggler():
    job = [{"doing": "recv", "awaits": [rank + 1]} for rank in range(3)]
    assert diagnosis.blame_for_message(diagnosis.Survey([*job, {}], range(4), 0), 1) == [3]
    job[2]["awaits"] = [0]
    assert diagnosis.blame_for_message(diagnosis.Survey(job, range(3), 0), 1) == [1]


@pytest.mark.skipif(not HAS_GIL, reason="there is no GIL to hold")
def test_the_server_s_host_is_named_if_it_holds_the_gil():
    async def body(group, line):
        await group.all_reduce(np.ones(64), algorithm="ring")
        line.say()
        if group.rank == 0:
            return ctypes.PyDLL(None).read(line.pipe.fileno(), ctypes.create_string_buffer(1), 1)
        line.hear()
        return line.say(await failure(group.all_reduce, np.ones(64), algorithm="ring", timeout=0.2))

    with Job(hosted=True) as job:
        ranks = job.ranks(4, body)
        hear(ranks)
        release(ranks[1:])
        assert_blames(hear(ranks[1:]), CollectiveTimeoutError, [0], "hosts the rendezvous")
