"""`ringcomm bench`: the flags, the progress bar and the table."""

import asyncio
import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Table

import ringcomm
from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.cli.ancestry import is_rank
from ringcomm.cli.benchmark.sweep import Point, Sweep
from ringcomm.cli.benchmark.units import format_size, format_time, parse_sizes
from ringcomm.cli.benchmark.workload import DTYPES, OPERATIONS, find_dtype
from ringcomm.support import limits, system

_LARGEST = 64 << 30


def _sizes(_: click.Context, __: click.Parameter, text: str) -> list[int]:
    try:
        return parse_sizes(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command(short_help="Time a collective over a range of sizes.")
@click.argument("collective", type=click.Choice(OPERATIONS), default="all_reduce")
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(1, limits.WORLD_SIZE),
    help="Processes to start here.  [default: the launcher's ranks, or else 2]",
)
@click.option(
    "-s",
    "--sizes",
    callback=_sizes,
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
    help="Timed rounds at each size. The time shown is that of the median call.",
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
    if is_rank(wants_own_processes=ranks is not None):
        world = ringcomm.WorldInfo.from_env()
        if ranks not in (None, world.world_size):
            raise click.UsageError(f"-n is {ranks}, but the launcher has {world.world_size} ranks")
        with asyncio.Runner(loop_factory=system.new_event_loop) as runner:
            points = runner.run(_join(sweep, config))
        if world.rank == 0:
            _report(sweep, world.world_size, config, points, as_json)
    else:
        ranks = ranks or 2
        points = _spawn(sweep, config, ranks)
        _report(sweep, ranks, config, points, as_json)


def _checked(sweep: Sweep) -> Sweep:
    """Refuse what no rank could run, before any is started."""
    known = ALGORITHMS.get(sweep.collective, {})
    if sweep.algorithm not in (None, *known):
        hint = f"use {', '.join(known)}" if known else "leave --algorithm out"
        raise click.UsageError(f"{sweep.collective} has no algorithm {sweep.algorithm!r}: {hint}")
    if sweep.sizes[-1] > _LARGEST:
        raise click.UsageError(f"--sizes goes up to {format_size(_LARGEST)}")
    if math.isnan(sweep.seconds):
        raise click.UsageError("--seconds must be a number")
    try:
        find_dtype(sweep.dtype)
    except ImportError:
        raise click.UsageError(f"{sweep.dtype} needs a package: pip install ml_dtypes") from None
    return dataclasses.replace(sweep, sizes=[0]) if sweep.collective == "barrier" else sweep


class _Bar(Progress):
    """Shows on a terminal how many sizes are done. Each time that it is drawn it asks `done`."""

    def __init__(self, sweep: Sweep, done: Callable[[], int], *, show: bool, poll: bool) -> None:
        self._done, console = done, Console(stderr=True)
        super().__init__(
            console=console,
            auto_refresh=poll,
            refresh_per_second=2,
            transient=True,
            disable=not (show and console.is_terminal),
        )
        self.add_task(sweep.collective, total=len(sweep.sizes))

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._done())
        return super().get_renderables()


async def _join(sweep: Sweep, config: ringcomm.BackendConfig) -> list[Point]:
    points: list[Point] = []
    async with ringcomm.connect(config=config) as group:
        # Drawn between sizes only: a polling thread would compete with this rank.
        with _Bar(sweep, points.__len__, show=group.rank == 0, poll=False) as bar:
            for nbytes in sweep.sizes:
                points.append(await sweep.measure(group, nbytes))
                bar.refresh()
    return points


def _spawn(sweep: Sweep, config: ringcomm.BackendConfig, ranks: int) -> list[Point]:
    """The terminal is this process's, so rank 0 reports each size by adding a byte to a file."""
    with tempfile.TemporaryDirectory() as directory:
        counter = Path(directory, "done")
        counter.touch()
        with _Bar(sweep, lambda: counter.stat().st_size, show=True, poll=True):
            points: list[Point] = ringcomm.spawn(_measure, ranks, sweep, counter, config=config)[0]
    return points


async def _measure(group: ringcomm.ProcessGroup, sweep: Sweep, counter: Path) -> list[Point]:
    points = []
    for nbytes in sweep.sizes:
        points.append(await sweep.measure(group, nbytes))
        if group.rank == 0:
            os.truncate(counter, len(points))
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
