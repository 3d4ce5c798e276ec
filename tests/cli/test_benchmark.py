import asyncio
import types

import pytest

from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.cli.benchmark import timing
from ringcomm.cli.benchmark.calls import GroupCalls
from ringcomm.cli.benchmark.sweep import Point, Sweep
from ringcomm.cli.benchmark.timing import Trial
from ringcomm.cli.benchmark.units import format_size, parse_sizes
from ringcomm.cli.benchmark.workload import DTYPES, PERIOD, Workload
from ringcomm.testing import local_groups

MOVERS = [name for name in ALGORITHMS if name != "barrier"]


@pytest.mark.parametrize(
    ("collective", "ranks", "busbw"),
    [
        ("all_reduce", 2, 2.0),
        ("all_reduce", 4, 3.0),
        ("all_reduce", 8, 3.5),
        ("all_gather", 4, 1.5),
        ("reduce_scatter", 8, 1.75),
        ("all_to_all", 2, 1.0),
        ("gather", 4, 1.5),
        ("scatter", 4, 1.5),
        ("broadcast", 8, 2.0),
        ("reduce", 8, 2.0),
    ],
)
def test_bandwidths_of_four_megabytes_in_two_milliseconds(collective, ranks, busbw):
    point = Point.of(Workload(collective, 4_000_000, "float32", 0, ranks), "ring", 0.002, 0)
    assert (point.bytes, point.algbw, point.busbw) == pytest.approx((4_000_000, 2.0, busbw))


def test_size_is_that_of_the_whole_array_in_equal_chunks():
    work = Workload("all_gather", 1024, "float32", 1, 3)
    assert (work.x.shape, work.out.shape, work.nbytes) == ((85,), (3, 85), 1020)


def test_sizes():
    assert parse_sizes("1K..32k") == [1024, 4096, 16384, 32768]
    assert parse_sizes("1 MiB,12,2GB,12B") == [12, 1 << 20, 2 << 30]
    assert [format_size(n) for n in (0, 1020, 3072, 1 << 27)] == [
        "0 B",
        "1020 B",
        "3 KiB",
        "128 MiB",
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", [2, 7, 300])
def test_sums_are_exact(dtype, ranks):
    works = [Workload("all_reduce", 4096, dtype, rank, ranks) for rank in range(ranks)]
    for work in works:
        work.clear()
    work = works[0]
    for other in works[1:]:
        work.x += other.x
    assert work.count_wrong() == 0
    assert work.x.any()


def test_one_wrong_element_or_a_misplaced_segment_is_counted():
    work = Workload("broadcast", 4 * (3 * PERIOD + 5), "float32", 0, 2)
    work.clear()
    assert work.count_wrong() == 0
    work.x[[7, PERIOD, -1]] += 1
    assert work.count_wrong() == 3
    work.reset()
    work.x[65536:131072] = work.x[:65536]
    assert work.count_wrong() > 65000


@pytest.mark.parametrize("nbytes", [1, 1000, 1_000_000])
async def test_every_collective_is_right_and_takes_time(nbytes):
    async with local_groups(3) as groups:
        for collective, known in ALGORITHMS.items():
            sweep = Sweep(collective, [nbytes], "float32", None, 1, 0.001)
            points = await asyncio.gather(*(sweep.measure(group, nbytes) for group in groups))
            assert len(set(points)) == 1
            assert points[0].wrong == 0
            assert points[0].seconds > 0
            assert points[0].algorithm in (*known, "slots")


class DoesNothingOnRank(GroupCalls):
    """Takes part in the call, but one rank's result goes to other arrays."""

    def __init__(self, group, rank):
        super().__init__(group)
        self.faulty = group.rank == rank

    def bind(self, work):
        if not self.faulty:
            return super().bind(work)
        decoy = Workload(work.collective, work.nbytes, "float32", work.rank, work.ranks)
        decoy.clear()
        call = super().bind(decoy)

        async def without_result():
            await call()

        return without_result


@pytest.mark.parametrize("collective", [*MOVERS, "send_recv"])
async def test_every_rank_hears_of_one_rank_that_lacks_its_result(collective):
    faulty = 0 if collective in ("reduce", "gather") else 1
    async with local_groups(2) as groups:
        trials = [
            Trial(DoesNothingOnRank(group, faulty), Workload(collective, 64, "float32", rank, 2))
            for rank, group in enumerate(groups)
        ]
        await asyncio.gather(*(trial.warm_up(0) for trial in trials))
    assert trials[0].wrong == trials[1].wrong >= 8


async def test_every_timed_call_gets_the_input_anew_and_the_median_is_reported(monkeypatch):
    work, seen, now = Workload("all_reduce", 64, "float32", 0, 1), [], [0.0]
    durations = iter([1, 1, 2, 90, 2, 3])

    class Slow:
        is_async = False

        def bind(self, work):
            def call():
                seen.append(work.x.copy())
                work.x += 1
                now[0] += next(durations)

            return call

        async def barrier(self):
            now[0] += 1000

        async def maximum(self, value):
            return value

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    trial = Trial(Slow(), work)
    await trial.warm_up(0)
    assert await trial.time(5 * 2001) == 2
    assert len(seen) == 6
    assert all((x == seen[0]).all() for x in seen)
    assert trial.wrong == 16


async def test_a_round_trip_is_checked_on_both_ranks():
    sweep = Sweep("send_recv", [1000], "int32", None, 1, 0.001)
    async with local_groups(4) as groups:
        points = await asyncio.gather(*(sweep.measure(group, 1000) for group in groups))
    assert [(point.wrong, point.algorithm) for point in points] == [(0, "round trip")] * 4
    with pytest.raises(ValueError, match="even number of ranks, not 3"):
        Workload("send_recv", 8, "int32", 0, 3)
