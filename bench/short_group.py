"""What a test suite pays for ringcomm in Gloo's place: short-lived groups, and loading.

The part "suites" runs only if asked for. It needs the `frameworks` extra, and takes minutes.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import click
import torch
import torch.distributed as dist

from bench import report
from bench.pool import ENVIRONMENT
from bench.report import Row, Target
from ringcomm.cli.benchmark.units import format_time
from ringcomm.support import system

BACKENDS = "ringcomm", "gloo"
SUITES = "torchmetrics", "tensordict", "lightning_strategies"
_PROGRAMS = Path(__file__).parents[1] / "tests" / "torch" / "programs"
_CYCLES = 5
_STAGES = (
    "`import torch`, with the variable set",
    "the engine, with the first group",
    "uvloop, with the first group of several ranks, and on its rank 0 the server",
)
_LOAD = """
import time, torch
times = [time.process_time()]
import ringcomm.torch
ringcomm.torch.replace_gloo()
times.append(time.process_time())
ringcomm.torch.serves()
times.append(time.process_time())
ringcomm.torch.factory.preload()
times.append(time.process_time())
print(*(end - start for start, end in zip(times, times[1:])), times[-1] - times[0])
"""


def _cycles(rank: int, urls: list[str], times: torch.Tensor) -> None:
    """The backends take turns in the same processes. `times` is by cycle, then rank, then clock."""
    for number, url in enumerate(urls):
        cpu, wall = time.process_time(), time.perf_counter()
        dist.init_process_group(BACKENDS[number // _CYCLES % 2], url, rank=rank, world_size=2)
        dist.all_reduce(x := torch.full([4], float(number + rank)))
        dist.destroy_process_group()
        spent = time.process_time() - cpu, time.perf_counter() - wall
        times[number, rank] = torch.tensor(spent)
        assert x.tolist() == [2 * number + 1] * 4


def cycles(rounds: int) -> Iterator[Row]:
    """Gloo cannot be relied on to join again at once on one port, so each group has its own."""
    count = 2 * _CYCLES * rounds
    for store in "file", "tcp":
        times = torch.zeros(count, 2, 2).share_memory_()
        with tempfile.TemporaryDirectory() as folder, ExitStack() as ports:
            urls = [
                f"file://{folder}/{number}"
                if store == "file"
                else f"tcp://127.0.0.1:{ports.enter_context(system.reserved_port())}"
                for number in range(count)
            ]
            torch.multiprocessing.spawn(_cycles, (urls, times), 2)
        medians = times.mean(1).view(rounds, 2, _CYCLES, 2).transpose(0, 1).flatten(1, 2).median(1)
        cpu, wall = (dict(zip(BACKENDS, each, strict=True)) for each in medians.values.T.tolist())
        yield {"case": f"a group of two, {store} store", "cpu": cpu, "wall": wall}


def _run_suite(name: str, backend: str) -> tuple[float, float]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        env = {"RESULTS": folder, "RINGCOMM_REPLACE_GLOO": str(int(backend == "ringcomm"))}
        command = [sys.executable, str(_PROGRAMS / f"with_{name}.py")]
        before = cpu(), time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | env, check=True, capture_output=True)
        return cpu() - before[0], time.perf_counter() - before[1]


def suites(rounds: int) -> Iterator[Row]:
    for name in SUITES:
        runs: dict[str, list[tuple[float, float]]] = {backend: [] for backend in BACKENDS}
        for number in range(rounds):
            for backend in BACKENDS[:: -1 if number % 2 else 1]:
                runs[backend].append(_run_suite(name, backend))
        cpu, wall = (
            {backend: statistics.median(run[n] for run in runs[backend]) for backend in BACKENDS}
            for n in range(2)
        )
        yield {"case": name, "cpu": cpu, "wall": wall}


def loading(rounds: int) -> None:
    runs = [subprocess.check_output([sys.executable, "-c", _LOAD]).split() for _ in range(rounds)]
    *parts, total = (1e3 * statistics.median(map(float, each)) for each in zip(*runs, strict=True))
    rows = [[name, f"{report.number(ms)} ms"] for name, ms in zip(_STAGES, parts, strict=True)]
    rows.append(["in all", Target(40, True).beside(total, " ms")])
    report.table("Loading ringcomm", ["when", "CPU time (target)"], rows)


def _cells(row: Row, targets: dict[str, Target]) -> list[object]:
    cells = [row["case"]]
    for clock in "cpu", "wall":
        ours, gloo = map(row[clock].get, BACKENDS)
        show = targets[clock].beside if clock in targets else report.number
        cells += [format_time(ours), format_time(gloo), show(ours / gloo)]
    return cells


def compare(measure: Callable[[int], Iterator[Row]], rounds: int, **targets: Target) -> list[Row]:
    rows = list(measure(rounds))
    headings = ["case", "CPU", "Gloo's", "ratio (target)", "wall", "Gloo's", "ratio (target)"]
    report.table(
        f"Beside Gloo: {measure.__name__}", headings, [_cells(row, targets) for row in rows]
    )
    return rows


@click.command(help=__doc__)
@report.choices("--parts", ["cycles", "loading", "suites"], optional=True)
@report.rounds(5)
@report.keep
def main(parts: list[str] | None, rounds: int, keep: bool) -> None:
    os.environ.update(ENVIRONMENT)
    parts, rows = parts or ["cycles", "loading"], []
    if "cycles" in parts:
        rows += compare(cycles, rounds, cpu=Target(1.5, True))
    if "loading" in parts:
        loading(rounds)
    if "suites" in parts:
        rows += compare(suites, rounds, wall=Target(1, True))
    if keep and rows:
        report.save("short_group", rows, ["case"])


if __name__ == "__main__":
    main()
