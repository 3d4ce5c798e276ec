"""`ringcomm bench`: the flags, the progress bar and the table."""

import asyncio
import dataclasses
import json
import math
import os
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import ringcomm
from ringcomm import limits, system
from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.benchmark.sweep import Point, Sweep
from ringcomm.benchmark.units import format_size, format_time, parse_sizes
from ringcomm.benchmark.workload import DTYPES, find_dtype

_LARGEST = 64 << 30


@click.command()
@click.argument("collective", type=click.Choice(list(ALGORITHMS)), default="all_reduce")
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(1, limits.WORLD_SIZE),
    help="Processes to start here.  [default: the launcher's ranks, or else 2]",
)
@click.option(
    "-s",
    "--sizes",
    type=parse_sizes,
    metavar="SIZES",
    default="1K..128M",
    show_default=True,
    help="Bytes in the whole array: a list such as 64K,1M, or a range that goes up in fours.",
)
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="float32", show_default=True)
@click.option("--backend", type=click.Choice(["auto", "tcp", "cpu"]), help="What carries the data.")
@click.option("--algorithm", help="Force this one, instead of the automatic choice.")
@click.option(
    "--rounds",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="Timed rounds at each size, of which the median is shown.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    default=0.05,
    show_default=True,
    help="The length of a round.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(ranks: int | None, backend: str | None, as_json: bool, **flags: Any) -> None:
    """Time a collective (all_reduce by default) over a range of sizes, and check its results.

    Under a launcher, as in `ringcomm run -n 4 -m ringcomm bench`, it uses that job's ranks,
    which may be on many hosts.
    """
    sweep = _checked(Sweep(**flags))
    config = ringcomm.BackendConfig(backend=backend)
    if "RANK" in os.environ:
        world = ringcomm.WorldInfo.from_env()
        if ranks not in (None, world.world_size):
            raise click.UsageError(f"-n is {ranks}, but the launcher has {world.world_size} ranks")
        with asyncio.Runner(loop_factory=system.new_event_loop) as runner:
            points = runner.run(_join(sweep, config))
        if world.rank == 0:
            _report(sweep, world.world_size, config, points, as_json)
    else:
        ranks = ranks or 2
        try:
            points = ringcomm.spawn(_measure, ranks, sweep, config=config)[0]
        finally:
            Console(stderr=True).show_cursor()  # rank 0 may have been stopped under its bar
        _report(sweep, ranks, config, points, as_json)


def _checked(sweep: Sweep) -> Sweep:
    """Refuse what no rank could run, before any is started."""
    known = ALGORITHMS[sweep.collective]
    if sweep.algorithm not in (None, *known):
        raise click.UsageError(
            f"{sweep.collective} has no algorithm {sweep.algorithm!r}: use {', '.join(known)}"
        )
    if sweep.sizes[-1] > _LARGEST:
        raise click.UsageError(f"--sizes goes up to {format_size(_LARGEST)}")
    if math.isnan(sweep.seconds):
        raise click.UsageError("--seconds must be a number")
    try:
        find_dtype(sweep.dtype)
    except ImportError:
        raise click.UsageError(f"{sweep.dtype} needs a package: pip install ml_dtypes") from None
    return dataclasses.replace(sweep, sizes=[0]) if sweep.collective == "barrier" else sweep


async def _join(sweep: Sweep, config: ringcomm.BackendConfig) -> list[Point]:
    async with ringcomm.connect(config=config) as group:
        return await _measure(group, sweep)


async def _measure(group: ringcomm.ProcessGroup, sweep: Sweep) -> list[Point]:
    console = Console(stderr=True)
    hidden = group.rank != 0 or not console.is_terminal
    points = []
    # Redrawn between sizes only: a refreshing thread would take time from the ranks.
    with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as bar:
        task = bar.add_task(sweep.collective, total=len(sweep.sizes))
        for nbytes in sweep.sizes:
            bar.update(task, description=f"{sweep.collective} {format_size(nbytes)}", refresh=True)
            points.append(await sweep.measure(group, nbytes))
            bar.advance(task)
    return points


def _report(
    sweep: Sweep, ranks: int, config: ringcomm.BackendConfig, points: list[Point], as_json: bool
) -> None:
    backend = str(config.backend)
    if as_json:
        run = {"collective": sweep.collective, "ranks": ranks, "dtype": sweep.dtype}
        results = [dataclasses.asdict(point) for point in points]
        click.echo(json.dumps({**run, "backend": backend, "results": results}, indent=2))
    else:
        title = f"{sweep.collective}, {sweep.dtype}, world size {ranks}, backend {backend}"
        Console().print(_table(title, points))
    if wrong := [format_size(point.bytes) for point in points if point.wrong]:
        raise click.ClickException(f"results differ from numpy's at {', '.join(wrong)}")


def _table(title: str, points: list[Point]) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD)
    for heading in ("size", "algorithm", "time", "algbw GB/s", "busbw GB/s", "wrong"):
        table.add_column(heading, justify="left" if heading == "algorithm" else "right")
    for point in points:
        table.add_row(
            format_size(point.bytes),
            point.algorithm,
            format_time(point.seconds),
            f"{point.algbw:.3f}",
            f"{point.busbw:.3f}",
            str(point.wrong),
            style="red" if point.wrong else None,
        )
    return table
