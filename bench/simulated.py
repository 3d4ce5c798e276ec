"""How the algorithms and the rendezvous scale, in simulated time: `python -m bench.simulated`.

One rank a host, 50 µs of latency with no jitter, 10 Gbit/s. Code takes no time, so the figures are
those of the network alone, and the same on every machine. The exception is the table of costs:
what it takes this machine to simulate a job of one all-reduce.
"""

import argparse
import asyncio
import multiprocessing
import resource
import sys
import time

import numpy as np

from bench import report
from ringcomm import PeerLostError
from ringcomm.testing import Killed, Simulation

KIB = 1024
ALGORITHMS = ["recursive_doubling", "halving_doubling", "tree", "double_tree", "ring"]
RING_UP_TO = 256  # it takes 2 * ranks**2 messages, which is slow to simulate
LARGE_UP_TO = 64


def now():
    return asyncio.get_running_loop().time()


async def together(group):
    """Return on all ranks at one instant."""
    latest = await group.all_reduce(np.array(now()), "max")
    await asyncio.sleep(float(latest) + 0.01 - now())
    return now()


async def time_all_reduce(group, nbytes, algorithm):
    for _ in range(2):  # the first makes the links
        x = np.full(nbytes // 4, group.rank, np.int32)
        start = await together(group)
        await group.all_reduce(x, algorithm=algorithm)
        seconds = now() - start
        assert (x == sum(range(group.world_size))).all()
    return seconds


async def algorithms(group):
    size, times = group.world_size, {}
    for nbytes in (KIB, 4096 * KIB) if size <= LARGE_UP_TO else (KIB,):
        for name in ALGORITHMS:
            if name != "ring" or size <= RING_UP_TO:
                times[nbytes, name] = await time_all_reduce(group, nbytes, name)
    return times, {nbytes: group.algorithm_for("all_reduce", nbytes) for nbytes, _ in times}


async def rendezvous(group):
    joined = now()
    start = await together(group)
    await group.commit()
    committed = now() - start
    try:
        await group.barrier()
    except PeerLostError:
        group = await group.regroup()
    assert await group.all_reduce(np.array(1)) == group.world_size
    return joined, committed, now()


def milliseconds(seconds):
    return f"{1000 * seconds:.3g}"


def algorithm_rows(sizes):
    for size in sizes:
        results = Simulation(size, jitter=0).run(algorithms)
        for nbytes, chosen in results[0][1].items():
            cells = [
                milliseconds(max(times[nbytes, name] for times, _ in results))
                if (nbytes, name) in results[0][0]
                else "not run"
                for name in ALGORITHMS
            ]
            yield f"{size} ranks, {nbytes // KIB} KiB", *cells, chosen


def rendezvous_rows(sizes):
    for size in sizes:
        simulation = Simulation(size, jitter=0)
        simulation.kill(size - 1, at="barrier")
        *survivors, killed = simulation.run(rendezvous)
        assert isinstance(killed, Killed)
        joined, committed, recovered = np.max(survivors, axis=0)
        times = map(milliseconds, (joined, committed, recovered - killed.time))
        yield size, *times, f"{simulation.server_bytes / 1e6:.3g}"


async def one_all_reduce(group):
    assert await group.all_reduce(np.array(group.rank)) == sum(range(group.world_size))


def cost_of_one_all_reduce(size):
    """This process's CPU seconds for the job, and its peak memory in bytes."""
    start = time.process_time()
    Simulation(size).run(one_all_reduce)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak if sys.platform == "darwin" else peak * KIB


def cost_rows(sizes):
    for size in sizes:
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            seconds, peak = fresh_process.apply(cost_of_one_all_reduce, [size])
        yield size, f"{seconds:.1f}", round(peak / 1e6)


TABLES = {
    "costs": (["ranks", "real CPU, s", "real peak memory, MB"], cost_rows),
    "algorithms": (["all-reduce, ms", *ALGORITHMS, "chosen"], algorithm_rows),
    "rendezvous": (
        ["ranks", "join, ms", "commit, ms", "kill to next result, ms", "server sent, MB"],
        rendezvous_rows,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[4, 16, 64, 256, 1024])
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args()
    for name in arguments.only:
        headings, rows = TABLES[name]
        report.table(name.capitalize(), headings, rows(arguments.ranks))


if __name__ == "__main__":
    main()
