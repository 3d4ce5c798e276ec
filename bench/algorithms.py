"""Every forced algorithm beside the automatic choice. This is how the crossovers are measured."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import click

from bench import report, tasks
from bench.interleave import Budget, Contender, time_loaded
from bench.namespaces import GBIT, Host, network
from bench.pool import Pool, start_pool
from bench.report import Row, Target
from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.cli.benchmark.units import format_size, format_time

TARGET = Target(1.15, ceiling=True)


@click.command(help=__doc__)
@report.collectives
@report.sizes("1K,16K,128K,1M,16M")
@report.counts("--ranks", "2,4,8")
@report.choices("--libraries", ["ringcomm", "ringcomm-tcp"])
@click.option(
    "--hosts",
    type=click.IntRange(2, 250),
    help="Spread the ranks over this many hosts, with links of 1 Gbit/s. Needs root.",
)
@report.rounds(3)
@report.seconds(0.008)
@report.keep
def main(
    collectives: list[str],
    sizes: list[int],
    ranks: list[int],
    libraries: list[str],
    hosts: int | None,
    rounds: int,
    seconds: float,
    keep: bool,
) -> None:
    rows, points, budget = [], report.points(collectives, sizes), Budget(rounds, seconds)
    for library in libraries:
        for count in ranks:
            used = min(hosts or 1, count)
            title = f"{library}, {count} ranks" + (f" on {used} hosts" if hosts else "")
            where = {"library": library, "hosts": used, "ranks": count}
            with _hosts(count, used) as places, start_pool(library, places) as pool:
                measured = [
                    where | measure(pool, budget, *point, spread=1 < used < count)
                    for point in report.progress(points, title)
                ]
            show(title, measured)
            rows += measured
    if keep:
        report.save("algorithms", rows, ("library", "hosts", "ranks", "collective", "bytes"))


@contextlib.contextmanager
def _hosts(ranks: int, hosts: int) -> Iterator[int | Sequence[Host]]:
    if hosts == 1:
        yield ranks
        return
    with network(hosts, rate=GBIT) as built:
        yield [built[rank * hosts // ranks] for rank in range(ranks)]


def measure(pool: Pool, budget: Budget, collective: str, nbytes: int, *, spread: bool) -> Row:
    """`spread` says that there are several hosts, some of them with several ranks.

    The fastest of many noisy times is usually a lucky one. So a first pass only finds the ones that
    beat the automatic choice, and the figure comes from a longer comparison with those.
    """
    pool.ask(tasks.load, collective=collective, nbytes=nbytes, dtype="float32", bits=0)
    chosen = pool.ask(tasks.chosen_algorithm)[0]
    names = [name for name in ALGORITHMS[collective] if spread or name != "hierarchical"]
    contenders = {name: Contender(pool, {"algorithm": name}) for name in names}
    contenders[chosen] = Contender(pool)
    first = time_loaded(contenders, budget)
    faster = [
        name for name in sorted(first, key=first.__getitem__)[:2] if first[name] < first[chosen]
    ]
    times = first
    if faster:
        longer = dataclasses.replace(budget, rounds=5 * budget.rounds, fewest=5 * budget.fewest)
        times = time_loaded({name: contenders[name] for name in (chosen, *faster)}, longer)
    ratio = times[chosen] / min(times.values())
    point = {"collective": collective, "bytes": nbytes, "chosen": chosen}
    return point | {"best": min(times, key=times.__getitem__), "ratio": ratio, "seconds": first}


def show(title: str, rows: list[Row]) -> None:
    report.table(
        title,
        ["collective", "size", "auto is", "best", "auto/best", "first pass"],
        map(_cells, rows),
    )


def _cells(row: Row) -> list[str]:
    first = sorted(row["seconds"].items(), key=lambda contender: contender[1])
    return [
        row["collective"],
        format_size(row["bytes"]),
        row["chosen"],
        row["best"],
        TARGET.beside(row["ratio"]),
        ", ".join(f"{name} {format_time(seconds)}" for name, seconds in first),
    ]


if __name__ == "__main__":
    main()
