"""ringcomm beside Open MPI and Gloo on one host, by the median call. Draws the README's plot.

With no filter it measures the published points: all-reduce at five sizes. At 2 ranks it adds the
other operations at 1 KiB and 1 MiB, and the libraries' variants.
"""

import contextlib
from pathlib import Path

import click

from bench import report
from bench.interleave import Budget, Contender, time_all
from bench.peers import Torch
from bench.pool import BASELINES, LIBRARIES, start_pool
from bench.report import Row, Target
from ringcomm.cli.benchmark.units import format_size, format_time, parse_sizes
from ringcomm.cli.benchmark.workload import OPERATIONS

SIZES = parse_sizes("1K,64K,1M,16M,128M")
OTHER_SIZES = parse_sizes("1K,1M")
MAIN_LIBRARIES = ["ringcomm", "gloo", "mpi-shm"]
OTHERS = [name for name in OPERATIONS if name not in ("all_reduce", "scan", "exscan", "barrier")]

# How many times faster than a peer an all-reduce must be, by the number of ranks, at `SIZES`.
ALL_REDUCE_TARGETS = {
    ("ringcomm", "mpi-shm"): {2: (0.3, 1.3, 1.2, 1.2, 2.5), 4: (0.5, 1.1, 1.1, 1, 2)},
    ("ringcomm-empty", "mpi-shm"): {},
    ("ringcomm-tcp", "mpi-tcp"): {2: (0.7, 1, 1, 1.2, 2)},
    ("ringcomm", "gloo"): {2: (50, 25, 8, 4, 3)},
    ("ringcomm-tcp", "gloo"): {},
    ("ringcomm-torch", "gloo"): {2: (15, 12, 8, 4, 3)},
}
# The same for `OTHERS`, at `OTHER_SIZES`.
OTHER_TARGETS = {("ringcomm", "mpi-shm"): {2: (0.2, 0.9)}}


@click.command(help=__doc__)
@report.choices("--collectives", OPERATIONS, optional=True)
@report.sizes(None)
@report.counts("--ranks", "2,4")
@report.choices("--libraries", LIBRARIES, optional=True)
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of ringcomm, to measure beside this one.",
)
@report.rounds(9)
@report.seconds(0.02)
@report.keep
def main(
    collectives: list[str] | None,
    sizes: list[int] | None,
    ranks: list[int],
    libraries: list[str] | None,
    baseline: Path | None,
    rounds: int,
    seconds: float,
    keep: bool,
) -> None:
    if baseline and not (baseline / "ringcomm" / "__init__.py").exists():
        raise click.UsageError(f"{baseline} is not a checkout of ringcomm")
    rows = []
    for count in ranks:
        points = [
            point
            for name in collectives or ["all_reduce", *(OTHERS if count == 2 else ())]
            for point in report.points([name], sizes or _published_sizes(name))
        ]
        chosen = libraries or (list(LIBRARIES) if count == 2 else MAIN_LIBRARIES)
        measured = measure(chosen, baseline, count, points, Budget(rounds, seconds, fewest=5))
        show(measured)
        rows += measured
    if keep:
        from bench import plot

        plot.draw(report.save("compare", rows, ("collective", "ranks", "bytes")))


def _published_sizes(collective: str) -> list[int]:
    return SIZES if collective == "all_reduce" else OTHER_SIZES


def measure(
    libraries: list[str],
    baseline: Path | None,
    ranks: int,
    points: list[tuple[str, int]],
    budget: Budget,
) -> list[Row]:
    rows = []
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(start_pool(name, ranks)) for name in libraries}
        for name in filter(BASELINES.get, libraries if baseline else ()):
            pools[BASELINES[name]] = stack.enter_context(start_pool(name, ranks, checkout=baseline))
        for collective, nbytes in report.progress(points, f"{ranks} ranks"):
            contenders = {
                name: Contender(pool)
                for name, pool in pools.items()
                if not (pool.library in Torch.BACKENDS and collective in Torch.LACKS)
            }
            times = time_all(contenders, budget, collective, nbytes)
            point = {"collective": collective, "ranks": ranks, "bytes": nbytes}
            rows.append(point | {"seconds": times})
    return rows


def show(rows: list[Row]) -> None:
    """One table of times and one of ratios, each with a column for each size."""
    sizes = sorted({row["bytes"] for row in rows})
    times: dict[tuple[str, str], dict[int, str]] = {}
    ratios: dict[tuple[str, str], dict[int, str]] = {}
    for row in rows:
        collective, size, seconds = row["collective"], row["bytes"], row["seconds"]
        for name, each in seconds.items():
            times.setdefault((collective, name), {})[size] = format_time(each)
        for ours, peer in (*ALL_REDUCE_TARGETS, *BASELINES.items()):
            if ours in seconds and peer in seconds:
                ratio, floor = seconds[peer] / seconds[ours], target(row, ours, peer)
                cell = Target(floor).beside(ratio) if floor else report.number(ratio)
                ratios.setdefault((collective, f"{ours} against {peer}"), {})[size] = cell
    for title, table in ("the median call", times), ("times faster (target)", ratios):
        report.table(
            f"{rows[0]['ranks']} ranks, float32: {title}",
            ["operation", "library", *map(format_size, sizes)],
            ([*names, *(cells.get(size, "") for size in sizes)] for names, cells in table.items()),
        )


def target(row: Row, ours: str, peer: str) -> float | None:
    """The least that `ours` must be times faster than `peer` at this point, if there is a bound."""
    if peer in BASELINES.values():
        return 0.9
    name = row["collective"]
    table = ALL_REDUCE_TARGETS if name == "all_reduce" else OTHER_TARGETS if name in OTHERS else {}
    floors = table.get((ours, peer), {}).get(row["ranks"], ())
    return dict(zip(_published_sizes(name), floors, strict=False)).get(row["bytes"])


if __name__ == "__main__":
    main()
