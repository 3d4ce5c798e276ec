"""Results on disk, tables on the terminal, and the flags that the benchmarks share."""

import json
import platform
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.cli.benchmark.units import parse_sizes
from ringcomm.support import system

RESULTS = Path(__file__).parent / "results"
Row = dict[str, Any]
Decorator = Callable[[Callable[..., None]], Callable[..., None]]


@dataclass(frozen=True)
class Target:
    """A bound on a figure: a floor, or with `ceiling` an upper limit."""

    bound: float
    ceiling: bool = False

    def beside(self, figure: float, unit: str = "") -> str:
        met = figure <= self.bound if self.ceiling else figure >= self.bound
        text = f"{number(figure)}{unit} ({'≤' if self.ceiling else '≥'} {self.bound:g}{unit})"
        return text if met else f"**{text} missed**"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, unless it has no rows."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    if lines[1:]:
        print(f"### {title}\n", lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n")


def progress(items: Sequence[Any], description: str) -> Iterable[Any]:
    """A bar that is redrawn only between items, when nothing is being timed."""
    console, hidden = Console(stderr=True), not sys.stderr.isatty()
    return track(
        items, description, console=console, auto_refresh=False, transient=True, disable=hidden
    )


def save(name: str, rows: list[Row], key: Sequence[str]) -> list[Row]:
    """Merge `rows` into the results of the same machine and versions, and return them all.

    A row is replaced whole, so the times in it always come from one interleaved run.
    """
    path, machine = RESULTS / f"{name}.json", _machine()
    old = json.loads(path.read_text()) if path.exists() else {}
    kept = old["rows"] if old.get("machine") == machine else []
    merged = {tuple(row[field] for field in key): row for row in [*kept, *rows]}
    rows = [merged[each] for each in sorted(merged)]
    lines = ",\n".join(json.dumps(_rounded(row)) for row in rows)
    RESULTS.mkdir(exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(machine)},\n"rows": [\n{lines}\n]}}\n')
    return rows


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _machine() -> dict[str, object]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": system.cpu_count(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("numpy", "torch", "mpi4py", "openmpi")},
    }


def choices(flag: str, known: Iterable[str], *, optional: bool = False) -> Decorator:
    """A flag that takes some of `known`, separated by commas. By default it is all, or `None`."""
    known = list(known)

    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    return _listing(flag, parse, None if optional else ",".join(known))


def counts(flag: str, default: str) -> Decorator:
    def parse(text: str) -> list[int]:
        return [click.IntRange(2)(word) for word in text.split(",")]

    return _listing(flag, parse, default)


def sizes(default: str | None) -> Decorator:
    return _listing("--sizes", parse_sizes, default)


def _listing(flag: str, parse: Callable[[str], object], default: str | None) -> Decorator:
    return click.option(flag, type=parse, default=default, metavar="A,B", show_default=True)


def rounds(default: int) -> Decorator:
    return click.option("--rounds", type=click.IntRange(1), default=default, show_default=True)


def seconds(default: float) -> Decorator:
    kind, text = click.FloatRange(0, min_open=True), "The length of one contender's turn."
    return click.option("--seconds", type=kind, default=default, show_default=True, help=text)


collectives = choices("--collectives", ALGORITHMS)
keep = click.option("--save/--no-save", "keep", default=True, help="Merge into bench/results/.")


def points(collectives: list[str], sizes: list[int]) -> list[tuple[str, int]]:
    return [(name, size) for name in collectives for size in ([0] if name == "barrier" else sizes)]
