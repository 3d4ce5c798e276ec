"""The elastic example, a farm that loses a worker, and the soak."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_trains_through_a_kill_and_a_rejoin_to_the_same_weights():
    flags = "-n", "3", "--min-ranks", "2", "--max-restarts", "1"
    output = python("-m", "ringcomm", "run", *flags, "examples/elastic.py").stdout
    assert output.count("at step 30: rank 0 was lost") == 2
    assert output.count("None]") == 2
    endings = re.findall(r"weights (.*), checksum (\w+)", output)
    assert endings == [("[ 2.  -3.   0.5]", endings[0][1])] * 3


def test_the_farm_gives_a_dead_worker_s_task_to_another():
    flags = "-n", "4", "--min-ranks", "2", "examples/farm.py", "--die-at", "30"
    output = python("-m", "ringcomm", "run", *flags).stdout
    assert len(re.findall(r"rank \d was lost, so task 30 goes to another", output)) == 1
    assert "9592 primes below 100000, in 40 tasks" in output


@pytest.mark.parametrize(
    ("flags", "jobs", "more"),
    [(["--simulated"], 8, set()), (["--heartbeat", "4", "--state", "sqlite"], 4, {"fork"})],
)
def test_a_minute_of_the_soak(flags, jobs, more):
    output = python("-m", "bench.soak", "--seeds", "0", str(jobs), *flags).stdout
    total = json.loads(output.splitlines()[-1])
    kinds = {"kill", "join", "reset", "interrupt", "straggle", "mismatch", *more}
    kinds |= {"reconnect", "restart"}
    assert total["faults"].keys() - {"freeze", "cut"} == kinds
    assert sum(total["faults"].values()) == 50 * jobs
    assert total["steps"] >= 10 * jobs
    assert total["exchanges_after_a_loss"] >= jobs
    assert total["subgroups_used_after_a_regroup"] >= jobs
