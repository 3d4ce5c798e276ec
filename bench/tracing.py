"""What tracing adds to a small all-reduce: `ringcomm run -n 2 -m bench.tracing`.

One pair of processes holds a traced and an untraced group, and times them in turns. The checks that
remain when tracing is off, and the counters, are too small to find that way, so copies of those
statements are timed on their own.
"""

import os
import statistics
import tempfile
import time
import timeit

import numpy as np

import ringcomm.sync
from ringcomm.tracing import VARIABLE

ROUNDS, CALLS = 100, 300
CHECKS = "if call.engine.tap: pass\n" * 2
COUNTERS = """
call.tally, call.heard = call.context.ledger[call.spec.text], call.started
call.tally.sent[1] += 1024
call.tally.received[1] += 1024
call.tally.calls += 1
call.tally.seconds += call.engine.clock() - call.started
"""


def alone(code, call):
    return 10 * min(timeit.repeat(code, globals={"call": call}, number=10**5))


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
        call = off._context.history[-1]
        checks, counters = (alone(code, call) for code in (CHECKS, COUNTERS))
        if off.rank == 0:
            untraced, traced = map(statistics.median, zip(*rounds, strict=True))
            print(f"off {untraced:.1f} µs, on {traced:.1f} µs")
            print(f"in both: checks {checks:.2f} µs, counters {counters:.2f} µs")


if __name__ == "__main__":
    main()
