"""From the SIGKILL of rank 0 to the end of the next DDP step on every rank.

With ringcomm the survivors regroup. With Gloo, torchrun starts all the ranks again, and they load a
checkpoint. Either way, the ranks must end with the same weights.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from bench import report
from bench.pool import ENVIRONMENT

RANKS = 4
LAUNCHERS = {
    "ringcomm": ["ringcomm", "run", f"-n{RANKS}", f"--min-ranks={RANKS - 1}"],
    "gloo": [
        *("torch.distributed.run", f"--nproc-per-node={RANKS}", "--max-restarts=1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ],
}


def recover(backend: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *LAUNCHERS[backend], "-m", "bench.recovery_rank"]
        done = subprocess.run(
            [*command, backend, folder],
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        ends = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
        if done.returncode or len(ends) != RANKS - (backend == "ringcomm"):
            raise click.ClickException(f"the job on {backend} failed:\n{done.stderr}")
        if len({weights for _, weights in ends}) != 1:
            raise click.ClickException(f"the ranks on {backend} ended with different weights")
        return float(max(end for end, _ in ends)) - float(Path(folder, "killed").read_text())


@click.command(help=__doc__)
@report.rounds(3)
@report.keep
def main(rounds: int, keep: bool) -> None:
    turns = [{name: recover(name) for name in LAUNCHERS} for _ in range(rounds)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in LAUNCHERS}
    ours = report.Target(1, ceiling=True).beside(seconds["ringcomm"], " s")
    report.table(
        f"DDP at {RANKS} ranks: from SIGKILL to the end of the next step",
        ["ringcomm, regrouping", "Gloo, restarted by torchrun"],
        [[ours, f"{report.number(seconds['gloo'])} s"]],
    )
    if keep:
        report.save("recovery", [{"ranks": RANKS, "seconds": seconds}], ["ranks"])


if __name__ == "__main__":
    main()
