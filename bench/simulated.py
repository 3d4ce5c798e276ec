"""How the algorithms and the rendezvous scale, in simulated time: `python -m bench.simulated`.

One rank a host, 50 µs of latency with no jitter, 10 Gbit/s. Code takes no time, so the figures are
those of the network alone, and the same on every machine.
"""

import argparse
import asyncio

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[4, 16, 64, 256, 1024])
    sizes = parser.parse_args().ranks
    report.table("Algorithms", ["all-reduce, ms", *ALGORITHMS, "chosen"], algorithm_rows(sizes))
    headings = ["ranks", "join, ms", "commit, ms", "kill to next result, ms", "server sent, MB"]
    report.table("Rendezvous", headings, rendezvous_rows(sizes))


if __name__ == "__main__":
    main()
