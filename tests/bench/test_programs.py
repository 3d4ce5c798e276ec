"""The elastic example, and a short soak."""

import json
import re
import subprocess
import sys
from pathlib import Path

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


def test_a_short_soak():
    summary = json.loads(python("-m", "bench.soak", "--faults", "24", "--ranks", "6").stdout)
    assert sum(summary["faults"].values()) == 24
    assert summary["faults"].keys() == {"kill", "freeze", "join"}
    assert summary["steps"] >= 8
