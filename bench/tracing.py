"""What tracing adds to a small all-reduce: `ringcomm run -n 2 -m bench.tracing`.

One pair of processes holds a traced and an untraced group, and times them in turns.
"""

import os
import statistics
import tempfile
import time

import numpy as np

import ringcomm.sync
from ringcomm.tracing import VARIABLE

ROUNDS, CALLS = 100, 300


def microseconds(group):
    x, start = np.ones(256, np.float32), time.perf_counter()
    for _ in range(CALLS):
        group.all_reduce(x, "max")
    return 1e6 * (time.perf_counter() - start) / CALLS


def main():
    with tempfile.TemporaryDirectory() as logs, ringcomm.sync.connect(name="off") as off:
        os.environ[VARIABLE] = logs
        with ringcomm.sync.connect(name="on") as on:
            rounds = [(microseconds(off), microseconds(on)) for _ in range(ROUNDS)]
        assert os.listdir(logs)
        if off.rank == 0:
            untraced, traced = map(statistics.median, zip(*rounds, strict=True))
            print(f"off {untraced:.1f} µs, on {traced:.1f} µs")


if __name__ == "__main__":
    main()
