import asyncio
import json

import numpy as np
import pytest

import ringcomm
from ringcomm.testing import Simulation
from tests.ranks import on_ranks


def moved(entry):
    return entry["bytes_sent"], entry["bytes_received"]


@pytest.mark.parametrize("backend", ["tcp", "auto"])
@pytest.mark.parametrize("count", [300, 900_000])
async def test_bytes_are_those_of_the_textbook_ring(backend, count):
    async def main(group):
        for _ in range(2):
            await group.all_reduce(np.ones(count, np.float32), algorithm="ring")
        await group.barrier()
        return group.stats()

    each_way = 2 * (2 * 2 * 4 * count // 3)
    for rank, stats in enumerate(await on_ranks(3, main, backend=backend)):
        ring, barrier = stats["operations"]["all_reduce"], stats["operations"]["barrier"]
        assert (ring["calls"], *moved(ring)) == (2, each_way, each_way)
        assert (barrier["calls"], *moved(barrier)) == (1, 0, 0)
        neighbours = [moved(stats["peers"][(rank + step) % 3]) for step in (1, -1)]
        assert sorted(neighbours) == [(0, each_way), (each_way, 0)]
        json.dumps(stats)


@pytest.mark.parametrize("size", [10, 500_000])
def test_messages_count_for_their_operation_and_waits_for_their_peer(size):
    async def main(group):
        if group.rank:
            await asyncio.sleep(2 * group.rank + (group.rank == 2))
            await group.send(np.zeros(size * group.rank, np.uint8), 0)
        else:
            await group.recv(1)
            await group.recv_any()
        return group.stats()

    first, second, _ = Simulation(3).run(main)
    assert {name: moved(each) for name, each in first["operations"].items()} == {
        "recv": (0, size),
        "recv_any": (0, 2 * size),
    }
    assert moved(second["operations"]["send"]) == moved(second["peers"][0]) == (size, 0)
    waits = [first["peers"][rank]["seconds_waited"] for rank in (1, 2)]
    assert waits == pytest.approx([2, 3], abs=0.01)


def test_a_straggler_waits_least_and_subgroups_count_apart_in_their_own_numbering():
    async def main(group):
        backwards = await group.new_group([3, 2, 1, 0])
        await asyncio.sleep(5 if group.rank == 0 else 0)
        await backwards.all_to_all([np.ones(4)] * 4)
        assert list(group.stats()["operations"]) == ["new_group"]
        stats = backwards.stats(reset=True)
        assert backwards.stats() == {"operations": {}, "peers": {}}
        return stats

    results = Simulation(4).run(main)
    seconds = [stats["operations"]["all_to_all"]["seconds"] for stats in results]
    assert seconds == pytest.approx([0, 5, 5, 5], abs=0.01)
    waits = {rank: each["seconds_waited"] for rank, each in results[3]["peers"].items()}
    assert waits == pytest.approx({1: 0, 2: 0, 3: 5}, abs=0.01)


def test_a_window_s_traffic_is_its_own():
    async def main(group):
        window = await group.window({"w": np.ones(100)}, accumulate="eager")
        async with window.epoch():
            if group.rank:
                await window.scatter_accumulate("w", await window.gather("w"))
        named = group.stats()["operations"].items()
        return {name: (each["calls"], *moved(each)) for name, each in named if "window." in name}

    assert Simulation(2).run(main) == [
        {"window.gather": (0, 800, 0), "window.scatter_accumulate": (0, 0, 800)},
        {"window.gather": (1, 0, 800), "window.scatter_accumulate": (1, 800, 0)},
    ]


def test_the_blocking_group_counts_small_calls_between_processes():
    def main(group):
        for _ in range(200):
            group.all_reduce(np.ones(8))
        entry = group.stats()["operations"]["all_reduce"]
        return entry["calls"], entry["bytes_sent"], entry["bytes_received"]

    assert ringcomm.spawn(main, 2) == [(200, 12_800, 12_800)] * 2
