"""What ringcomm costs its caller at 2 ranks: loop time, memory and CPU, and how they scale."""

import statistics
import time
from typing import Any

import click
import numpy as np

import ringcomm
from bench import report, tasks
from bench.interleave import Budget, Contender, time_all, time_loaded
from bench.pool import Pool, start_pool
from bench.report import Row, Target, number
from ringcomm.cli.benchmark.units import format_size, format_time
from ringcomm.support.limits import KIB, MIB

OURS = ("ringcomm", "ringcomm-tcp")
_WAYS = ("in turn", "in flight", "fused")


def _watch(pool: Pool, nbytes: int, calls: int, **options: Any) -> dict[str, float]:
    """The worst figures of any rank in any call. The first call also pays for lasting buffers."""
    pool.ask(tasks.load, collective="all_reduce", nbytes=nbytes, dtype="float32", bits=0)
    seen = [each for _ in range(calls) for each in pool.ask(tasks.watch_call, options=options)]
    return {name: max(each[name] for each in seen) for name in seen[0]}


def loop(budget: Budget) -> Row:
    worst = {}
    for library in OURS:
        with start_pool(library, 2) as pool:
            worst[library] = _watch(pool, 256 * MIB, budget.rounds)
    wait, memory = Target(10, ceiling=True), Target(32, ceiling=True)
    report.table(
        "During a 256 MiB all-reduce",
        ["library", "longest wait of another task (target)", "extra memory a rank (target)"],
        (
            [name, wait.beside(it["wait"] * 1e3, " ms"), memory.beside(it["memory"] / MIB, " MiB")]
            for name, it in worst.items()
        ),
    )
    return worst


def size(budget: Budget) -> Row:
    loads = {format_size(nbytes): (nbytes, {}) for nbytes in (128 * MIB, 1024 * MIB)}
    return _scaling("All-reduce of 8 times the bytes", loads, budget)


def flight(budget: Budget) -> Row:
    loads = {f"{n:,}": (n * KIB, {"pieces": n, "how": "in flight"}) for n in (1000, 10_000)}
    return _scaling("10 times the 1 KiB all-reduces in flight", loads, budget)


def _scaling(title: str, loads: dict[str, tuple[int, Row]], budget: Budget) -> Row:
    """A small load beside a large one. Each has fresh ranks, so that neither inherits memory."""
    results, rows = {}, []
    for library in OURS:
        with start_pool(library, 2) as first, start_pool(library, 2) as second:
            contenders, memory = {}, {}
            for pool, (name, (nbytes, options)) in zip((first, second), loads.items(), strict=True):
                memory[name] = _watch(pool, nbytes, 1, **options)["memory"]
                contenders[name] = Contender(pool, options)
            times = time_loaded(contenders, budget)
        small, large = times.values()
        rows.append(
            [library, format_time(small), format_time(large), number(large / small)]
            + [f"{number(added / MIB)} MiB" for added in memory.values()]
        )
        results[library] = {"seconds": times, "memory": memory}
    headings = ["library", *loads, "ratio", *(f"extra memory, {name}" for name in loads)]
    report.table(title, headings, rows)
    return results


def _idle_while_blocked(group: ringcomm.sync.ProcessGroup, seconds: float) -> float:
    group.barrier()
    start = time.process_time()
    if group.rank == 0:
        time.sleep(seconds)
    group.barrier()
    return (time.process_time() - start) / seconds


def idle(budget: Budget) -> Row:
    shares = {}
    for library in OURS:
        with start_pool(library, 2) as pool:
            shares[library] = max(pool.ask(tasks.idle, seconds=3))
    shares["ringcomm, blocking"] = max(ringcomm.spawn(_idle_while_blocked, 2, 3))
    target = Target(1, ceiling=True)
    rows = ([name, target.beside(100 * share, "%")] for name, share in shares.items())
    report.table("A rank that waits 3 s for another", ["library", "share of a core (target)"], rows)
    return shares


def _cpu_by_layout(group: ringcomm.sync.ProcessGroup, rounds: int) -> dict[str, float]:
    data = np.arange(16 * MIB, dtype="f4").reshape(4096, -1) % 1021
    orders = {"C": "CC", "Fortran": "FF", "one of each": "CF"}
    arrays = {name: data.copy(order[group.rank]) for name, order in orders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in arrays}
    for _ in range(rounds):
        for name, x in arrays.items():
            x[...] = data
            group.barrier()
            start = time.process_time()
            group.all_reduce(x)
            seconds[name].append(time.process_time() - start)
            np.testing.assert_array_equal(x, 2 * data)
    return {name: statistics.median(each) for name, each in seconds.items()}


def layout(budget: Budget) -> Row:
    ranks = ringcomm.spawn(_cpu_by_layout, 2, budget.rounds)
    cpu = {name: statistics.mean(rank[name] for rank in ranks) for name in ranks[0]}
    rows = ([name, format_time(each), number(each / cpu["C"])] for name, each in cpu.items())
    report.table("A 64 MiB all-reduce", ["order", "CPU time a rank", "times that of C"], rows)
    return cpu


def half(budget: Budget) -> Row:
    with (
        start_pool("gloo", 2) as gloo,
        start_pool("ringcomm", 2) as plain,
        start_pool("ringcomm", 2, imports=["torch"]) as with_torch,
    ):
        pools = {"gloo": gloo, "ringcomm": plain, "ringcomm with torch loaded": with_torch}
        contenders = {name: Contender(pool) for name, pool in pools.items()}
        times = {
            f"{dtype}, {format_size(nbytes)}": time_all(
                contenders, budget, "all_reduce", nbytes, dtype
            )
            for dtype in ("float16", "bfloat16")
            for nbytes in (64 * KIB, 16 * MIB)
        }
    _show_gains("16-bit all-reduce: time (times faster than Gloo)", "array", times)
    return times


def fused(budget: Budget) -> Row:
    times = {}
    for library in OURS:
        with start_pool(library, 2) as pool:
            contenders = {how: Contender(pool, {"pieces": 500, "how": how}) for how in _WAYS}
            times[library] = time_all(contenders, budget, "all_reduce", 500 * 4 * KIB)
    _show_gains("500 arrays of 4 KiB: time (times faster than one call each)", "library", times)
    return times


def _show_gains(title: str, corner: str, comparisons: dict[str, dict[str, float]]) -> None:
    """A row for each comparison, whose first contender is the baseline."""
    rows = []
    for name, times in comparisons.items():
        base, *others = times.values()
        gains = (f"{format_time(each)} ({number(base / each)})" for each in others)
        rows.append([name, format_time(base), *gains])
    report.table(title, [corner, *times], rows)


PARTS = {part.__name__: part for part in (loop, size, flight, idle, layout, half, fused)}


@click.command(help=__doc__)
@report.choices("--parts", PARTS)
@report.rounds(5)
@report.seconds(0.05)
@report.keep
def main(parts: list[str], rounds: int, seconds: float, keep: bool) -> None:
    rows = [{"part": name, **PARTS[name](Budget(rounds, seconds))} for name in parts]
    if keep:
        report.save("footprint", rows, ["part"])


if __name__ == "__main__":
    main()
