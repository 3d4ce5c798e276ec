"""The time for a job to start, all-reduce once and exit, beside torchrun with Gloo."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import click

from bench import report
from bench.pool import ENVIRONMENT, PROGRAMS
from bench.report import Row, Target
from ringcomm.cli.benchmark.units import format_time

_RINGCOMM = """
import asyncio, numpy as np, ringcomm

async def main():
    async with ringcomm.connect() as group:
        x = np.arange(256, dtype=np.float32) + group.rank
        await group.all_reduce(x)
        assert (x == sum(np.arange(256) + rank for rank in range({ranks}))).all()

asyncio.run(main())
"""
_GLOO = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
x = torch.arange(256, dtype=torch.float32) + dist.get_rank()
dist.all_reduce(x)
assert (x == sum(torch.arange(256) + rank for rank in range({ranks}))).all()
dist.destroy_process_group()
"""
_TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
LAUNCHERS = {
    "ringcomm": (["ringcomm", "run", "-n"], _RINGCOMM),
    "torchrun": ([*_TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node"], _GLOO),
}


def launch(launcher: str, ranks: int) -> float:
    (program, *flags), source = LAUNCHERS[launcher]
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "job.py")
        script.write_text(source.format(ranks=ranks))
        command = [str(PROGRAMS / program), *flags, str(ranks), str(script)]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
        return time.perf_counter() - start


def measure(launchers: list[str], ranks: int, rounds: int) -> Row:
    runs = [{name: launch(name, ranks) for name in launchers} for _ in range(rounds)]
    times = {name: statistics.median(run[name] for run in runs) for name in launchers}
    return {"ranks": ranks, "seconds": times}


def _cells(row: Row) -> list[object]:
    ours, peer = (row["seconds"].get(name) for name in LAUNCHERS)
    if peer is None:
        return [row["ranks"], format_time(ours), "", ""]
    ratio = Target(5).beside(peer / ours) if row["ranks"] == 16 else report.number(peer / ours)
    return [row["ranks"], format_time(ours), format_time(peer), ratio]


@click.command(help=__doc__)
@report.counts("--ranks", "16,64")
@click.option(
    "--torchrun-up-to",
    default=16,
    show_default=True,
    help="Larger jobs skip torchrun, whose ranks take over 200 MB each.",
)
@report.rounds(3)
@report.keep
def main(ranks: list[int], torchrun_up_to: int, rounds: int, keep: bool) -> None:
    rows = [
        measure(list(LAUNCHERS) if count <= torchrun_up_to else ["ringcomm"], count, rounds)
        for count in ranks
    ]
    headings = ["ranks", "ringcomm run", "torchrun with Gloo", "times faster (target)"]
    report.table("Start, all-reduce and exit", headings, map(_cells, rows))
    if keep:
        report.save("startup", rows, ["ranks"])


if __name__ == "__main__":
    main()
