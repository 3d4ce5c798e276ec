"""Every forced algorithm beside the automatic choice. This is how the crossovers are measured."""

import contextlib
from collections.abc import Iterator, Sequence

import click

from bench import crew, report, tasks
from bench.race import Entry, Pace, race
from bench.report import Row, Target
from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.benchmark.units import format_size, format_time
from tests.namespaces import GBIT, Host, network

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
@report.rounds(5)
@report.seconds(0.012)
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
    rows, points, pace = [], report.points(collectives, sizes), Pace(rounds, seconds)
    for library in libraries:
        for count in ranks:
            used = min(hosts or 1, count)
            title = f"{library}, {count} ranks" + (f" on {used} hosts" if hosts else "")
            where = {"library": library, "hosts": used, "ranks": count}
            with _placed(count, used) as places, crew.start(library, places) as team:
                measured = [
                    where | measure(team, pace, *point, spread=1 < used < count)
                    for point in report.progress(points, title)
                ]
            show(title, measured)
            rows += measured
    if keep:
        report.save("algorithms", rows, ("library", "hosts", "ranks", "collective", "bytes"))


@contextlib.contextmanager
def _placed(ranks: int, hosts: int) -> Iterator[int | Sequence[Host]]:
    if hosts == 1:
        yield ranks
        return
    with network(hosts, rate=GBIT) as built:
        yield [built[rank * hosts // ranks] for rank in range(ranks)]


def measure(team: crew.Crew, pace: Pace, collective: str, nbytes: int, *, spread: bool) -> Row:
    """`spread` says that there are several hosts, some of them with several ranks."""
    names = [name for name in ALGORITHMS[collective] if spread or name != "hierarchical"]
    entries = {"auto": Entry(team)} | {name: Entry(team, {"algorithm": name}) for name in names}
    times = race(entries, pace, collective, nbytes)
    chosen = team.ask(tasks.chosen_algorithm)[0]
    return {"collective": collective, "bytes": nbytes, "chosen": chosen, "seconds": times}


def show(title: str, rows: list[Row]) -> None:
    report.table(
        title,
        ["collective", "size", "auto is", "best", "its time", "auto/best", "others/best"],
        map(_cells, rows),
    )


def _cells(row: Row) -> list[str]:
    times = dict(row["seconds"])
    auto = times.pop("auto")
    best, *others = sorted(times, key=times.__getitem__)
    return [
        row["collective"],
        format_size(row["bytes"]),
        row["chosen"],
        best,
        format_time(times[best]),
        TARGET.beside(auto / times[best]),
        ", ".join(f"{name} {times[name] / times[best]:.2f}" for name in others),
    ]


if __name__ == "__main__":
    main()
