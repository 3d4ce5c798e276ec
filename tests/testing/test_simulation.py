import asyncio
import contextlib
import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import ringcomm
from ringcomm import BackendConfig, ConfigurationError, PeerLostError, RendezvousError
from ringcomm.testing import Killed, Simulation


def now():
    return asyncio.get_running_loop().time()


def data(rank, size=1000):
    return np.random.default_rng(rank).integers(-99, 99, size)


async def steps(group, count=3):
    for _ in range(count):
        await group.all_reduce(np.ones(100))
    return now()


async def train(group, last=6):
    """Elastic, and on the right numbers: returns the world size of each committed step."""
    sizes, fresh = [], group.generation > 0
    while len(sizes) < last:
        try:
            if fresh:
                sizes, fresh = max(await group.all_gather_object(sizes), key=len), False
                continue
            x = await group.all_reduce(data(group.rank, 20_000))
            assert (x == sum(data(r, 20_000) for r in range(group.world_size))).all()
            newcomers = await group.all_reduce(np.array(group.waiting), "max")
            await group.commit()
            sizes.append(group.world_size)
            if newcomers:
                group, fresh = await group.regroup(), True
        except PeerLostError:
            group, fresh = await group.regroup(), True
    return sizes


def chaos(seed):
    simulation = Simulation(5, seed=seed, jitter=2)
    first, second = simulation.random.sample(range(5), 2)
    simulation.kill(first, at="all_reduce", nth=3, after=(0, 1e-3))
    simulation.kill(second, at="commit", nth=3, after=(0, 2e-4))
    return simulation, simulation.run(train)


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_simulated_ranks_are_ordinary_groups(ranks):
    async def main(group):
        assert type(group) is ringcomm.ProcessGroup
        big = await group.all_reduce(data(group.rank, 300_000))
        assert (big == sum(data(r, 300_000) for r in range(ranks))).all()
        right, left = (group.rank + 1) % ranks, (group.rank - 1) % ranks
        _, got = await asyncio.gather(group.send(data(group.rank, 10**6), right), group.recv(left))
        assert (got == data(left, 10**6)).all()
        half = await group.split(group.rank % 2)
        assert await half.all_gather_object(group.rank) == list(range(group.rank % 2, ranks, 2))
        await group.commit()
        assert group.local_rank == group.rank % 2
        return await group.store.add("arrivals")

    assert sorted(Simulation(ranks, ranks_per_host=2).run(main)) == list(range(1, ranks + 1))


@pytest.mark.timeout(400)
def test_a_thousand_ranks_complete_an_all_reduce():
    async def main(group):
        return (await group.all_reduce(np.arange(4) + group.rank)).tolist()

    assert Simulation(1024).run(main) == [[1024 * i + 1023 * 512 for i in range(4)]] * 1024


def test_a_job_that_ends_does_not_tell_every_rank_of_every_leaver():
    async def main(group):
        await asyncio.sleep(0.05 if group.rank else 0.25)

    async def stay(group):
        await asyncio.sleep(0.25)

    leaving, staying = Simulation(64), Simulation(64)
    leaving.run(main)
    staying.run(stay)
    assert leaving.server_bytes - staying.server_bytes < 64 * 100


def test_ranks_use_no_thread_and_no_descriptor():
    def resources():
        me = psutil.Process()
        return threading.active_count(), me.num_fds() if os.name == "posix" else 0

    async def main(group):
        await steps(group)
        return await asyncio.to_thread(resources)

    assert set(Simulation(8).run(main)) == set(Simulation(1).run(main))
    assert Simulation(1).run(main)[0][0] == threading.active_count()


@pytest.mark.parametrize("seed", range(12))
def test_survivors_agree_and_the_seed_replays(seed):
    (simulation, results), (again, repeated) = chaos(seed), chaos(seed)
    assert (again.fingerprint, repeated) == (simulation.fingerprint, results)
    survivors = [result for result in results if not isinstance(result, Killed)]
    assert survivors == [survivors[0]] * 3
    assert (survivors[0][0], survivors[0][-1]) == (5, 3)


def test_a_seed_replays_in_another_process_and_other_seeds_differ():
    code = f"from {__name__} import chaos; print(chaos(3)[0].fingerprint)"
    environment = os.environ | {"PYTHONHASHSEED": "1234", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == chaos(3)[0].fingerprint != chaos(4)[0].fingerprint


@pytest.mark.parametrize(("latency", "bandwidth"), [(1e-3, 1e9), (1e-5, 1e7)])
def test_time_follows_latency_and_bandwidth(latency, bandwidth):
    async def main(group):
        await group.barrier()
        await asyncio.sleep(1 - now())
        if group.rank:
            await group.send(np.zeros(10**6, np.uint8), 0)
        else:
            await asyncio.gather(group.recv(1), group.recv(2))
        return now() - 1

    seconds = Simulation(3, latency=latency, jitter=0, bandwidth=bandwidth).run(main)[0]
    assert seconds == pytest.approx(latency + 2e6 / bandwidth, rel=0.01)


def test_a_rank_is_killed_at_the_very_call():
    reached = []

    async def main(group):
        for step in range(5):
            if group.rank == 2:
                await group.send(np.ones(1), 0)  # never suspends
                reached.append(step)
        await group.barrier()

    simulation = Simulation(4)
    simulation.kill(2, at="send", nth=3)
    results = simulation.run(main, return_exceptions=True)
    assert reached == [0, 1]
    assert isinstance(results.pop(2), Killed)
    assert [(type(error), list(error.ranks)) for error in results] == [(PeerLostError, [2])] * 3
    with pytest.raises(PeerLostError) as raised:
        simulation.run(main)
    assert "Simulation(seed=0) replays this" in raised.value.__notes__


def test_only_the_server_s_side_of_a_partition_goes_on():
    simulation = Simulation(5, config=BackendConfig(heartbeat_timeout=2))
    simulation.partition([1, 3], at="all_reduce", nth=5)
    results = simulation.run(train, return_exceptions=True)
    assert results[::2] == [[5, 5, 3, 3, 3, 3]] * 3
    assert [type(error) for error in results[1::2]] == [RendezvousError] * 2


def test_a_short_partition_only_costs_its_time():
    simulation = Simulation(4)
    simulation.partition([1], 5, at="all_reduce", nth=2)
    assert simulation.run(steps) == pytest.approx([5] * 4, abs=0.01)


def test_a_straggler_is_waited_for_past_the_heartbeat_timeout():
    simulation = Simulation(3, config=BackendConfig(heartbeat_timeout=2))
    simulation.delay(1, 20, at="all_reduce", nth=2)
    assert simulation.run(steps) == pytest.approx([20] * 3, abs=0.01)


def test_a_throttled_host_slows_the_collective():
    async def main(group):
        await group.broadcast(np.zeros(10**6, np.uint8))
        return now()

    simulation = Simulation(2)
    simulation.throttle(1, 1e6, at="broadcast")
    simulation.delay(1, 1e-3)
    assert simulation.run(main)[1] == pytest.approx(1, abs=0.15)


def test_a_late_joiner_replaces_a_killed_rank():
    simulation = Simulation(3)
    simulation.kill(0, at="all_reduce", nth=3)
    assert simulation.join(rank=1, at="commit", nth=2) == 3
    killed, *results = simulation.run(train)
    assert isinstance(killed, Killed)
    assert results == [[3, 2, 2, 3, 3, 3]] * 3


def test_collectives_outlive_the_server():
    async def main(group):
        await steps(group)
        with pytest.raises(RendezvousError):
            await group.store.set("k", 1)
        return "done"

    simulation = Simulation(3)
    simulation.kill_server(at="all_reduce", nth=2)
    assert simulation.run(main) == ["done"] * 3


def test_a_timeout_of_minutes_names_the_absent_rank():
    async def main(group):
        await (asyncio.sleep(700) if group.rank == 1 else group.barrier())

    with pytest.raises(ringcomm.CollectiveTimeoutError) as raised:
        Simulation(3).run(main)
    assert list(raised.value.ranks) == [1]


def test_a_fault_that_never_happens_fails_the_run():
    simulation = Simulation(2)
    simulation.kill(1, at="all_reduce", nth=4)
    with pytest.raises(AssertionError, match="kill, 0 s after rank 1 starts all_reduce number 4"):
        simulation.run(steps)


def test_a_run_that_never_ends_is_stopped():
    async def main(group):
        await group.barrier()
        if group.rank:
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError, match="rank 1, whose last call was barrier"):
        Simulation(2, time_limit=10).run(main)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: Simulation(0), "ranks"),
        (lambda: Simulation(2, bandwidth=0), "bandwidth"),
        (lambda: Simulation(2, latency=float("nan")), "latency"),
        (lambda: Simulation(2).kill(2), "rank"),
        (lambda: Simulation(2).kill(1, after=-1), "after"),
        (lambda: Simulation(2).partition([]), "partition"),
    ],
)
def test_nonsense_is_refused(mistake, named):
    with pytest.raises(ConfigurationError, match=named):
        mistake()


@pytest.mark.parametrize("operation", ["window", "regroup"])
def test_a_kill_can_be_scripted_at(operation):
    async def program(group):
        with contextlib.suppress(PeerLostError):
            await group.window({"w": np.zeros(2)})
        return (await group.regroup()).previous_ranks

    simulation = Simulation(3, seed=0)
    simulation.kill(1, at=operation)
    first, killed, last = simulation.run(program, return_exceptions=True)
    assert (first, type(killed), last) == ([0, 2], Killed, [0, 2])


def test_ranks_share_one_small_roster_and_know_only_the_peers_that_they_use():
    async def body(group):
        await group.all_reduce(np.array(1), algorithm="recursive_doubling")
        return group._generation.roster, len(group._generation.engine.connections)

    simulation = Simulation(128)
    rosters, peers = zip(*simulation.run(body), strict=True)
    assert all(roster is rosters[0] for roster in rosters)
    assert max(peers) <= 8  # one for each doubling, and itself
    assert simulation.server_bytes < 16 * 128**2
