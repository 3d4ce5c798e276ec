"""ringcomm beside Gloo and Open MPI on one host, for every collective. Draws the README's plot."""

import contextlib

import click

from bench import report
from bench.interleave import Budget, Contender, time_all
from bench.peers import Gloo
from bench.pool import LIBRARIES, start_pool
from bench.report import Row, Target
from ringcomm.cli.benchmark.units import format_size, format_time, parse_sizes

SIZES = "1K,64K,1M,16M,128M"
# What each ratio must reach: for all-reduce at 2 ranks, by size, and then everywhere else.
RATIOS = {
    ("ringcomm", "gloo"): ((20, 15, 5, 3, 3), 1),
    ("ringcomm", "mpi-shm"): ((None, None, 1, 1.1, 2), None),
    ("ringcomm-tcp", "gloo"): ((10, 6, 1.3, 1, 1), 0.9),
    ("ringcomm-tcp", "mpi-tcp"): ((None,) * 5, None),
}


@click.command(help=__doc__)
@report.collectives
@report.sizes(SIZES)
@report.counts("--ranks", "2,4,8")
@report.choices("--libraries", LIBRARIES)
@report.rounds(9)
@report.seconds(0.012)
@click.option("--typical", is_flag=True, help="Take each turn's median call, not its mean.")
@report.keep
def main(
    collectives: list[str],
    sizes: list[int],
    ranks: list[int],
    libraries: list[str],
    rounds: int,
    seconds: float,
    typical: bool,
    keep: bool,
) -> None:
    rows = []
    for count in ranks:
        points = report.points(collectives, sizes)
        measured = measure(libraries, count, points, Budget(rounds, seconds, typical, fewest=5))
        show(count, libraries, measured)
        rows += measured
    if keep:
        from bench import plot

        saved = report.save("compare", rows, ("typical", "collective", "ranks", "bytes"))
        plot.draw([row for row in saved if row["typical"] == typical])


def measure(
    libraries: list[str], ranks: int, points: list[tuple[str, int]], budget: Budget
) -> list[Row]:
    rows = []
    with contextlib.ExitStack() as stack:
        contenders = {
            name: Contender(stack.enter_context(start_pool(name, ranks))) for name in libraries
        }
        for collective, nbytes in report.progress(points, f"{ranks} ranks"):
            able = dict(contenders)
            if collective in Gloo.LACKS:
                able.pop("gloo", None)
            times = time_all(able, budget, collective, nbytes)
            point = {"collective": collective, "ranks": ranks, "bytes": nbytes}
            rows.append(point | {"typical": budget.typical, "seconds": times})
    return rows


def show(ranks: int, libraries: list[str], rows: list[Row]) -> None:
    pairs = [pair for pair in RATIOS if set(pair) <= set(libraries)]
    statistic = "median" if rows[0]["typical"] else "mean"
    report.table(
        f"{ranks} ranks, float32: the {statistic} call, and times faster (target)",
        ["collective", "size", *libraries, *(" vs ".join(pair) for pair in pairs)],
        (
            [row["collective"], format_size(row["bytes"])]
            + [format_time(t) if (t := row["seconds"].get(name)) else "" for name in libraries]
            + [_ratio(row, *pair) for pair in pairs]
            for row in rows
        ),
    )


def _ratio(row: Row, ours: str, peer: str) -> str:
    if peer not in row["seconds"]:
        return ""
    ratio = row["seconds"][peer] / row["seconds"][ours]
    headline, floor = RATIOS[ours, peer]
    if (row["collective"], row["ranks"]) == ("all_reduce", 2):
        floor = dict(zip(parse_sizes(SIZES), headline, strict=True)).get(row["bytes"], floor)
    return Target(floor).beside(ratio) if floor else report.number(ratio)


if __name__ == "__main__":
    main()
