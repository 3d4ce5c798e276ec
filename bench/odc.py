"""Step time and idle share of three ways to train on documents of long-tailed length.

    python bench/odc.py                # 2 ranks, the GPT of examples/gpt, one thread each
    python bench/odc.py --simulated    # 8 ranks whose compute is a sleep; the traffic is real

Every scheme gets the same minibatches, one step of each in turn, and their gradients are compared.
Idle share is the part of the ranks' time that they do not spend computing.
"""

import argparse
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import ringcomm
from ringcomm.parallel import plan_batches

EXAMPLE = str(Path(__file__).resolve().parents[1] / "examples" / "gpt")
VOCAB, CONTEXT, WIDTH, DEPTH = 256, 1024, 128, 4
SECONDS_PER_COST = 8e-6  # of one simulated layer's forward pass


def cost(length):
    """Operations of a block, in tokens: attention adds a part that grows with the square."""
    return length + length * length / (12 * WIDTH)


class Replicated:
    """Whole parameters on every rank, and one all-reduce a step."""

    def __init__(self, group, whole):
        self.group, self.gather = group, whole.__getitem__
        sizes = [len(flat) for flat in whole.values()]
        self.flat = next(iter(whole.values())).new_zeros(sum(sizes))
        self.sums = dict(zip(whole, self.flat.split(sizes), strict=True))
        self.accumulated = {n: s.chunk(group.world_size)[group.rank] for n, s in self.sums.items()}

    @contextmanager
    def epoch(self):
        self.flat.zero_()
        yield
        self.group.all_reduce(self.flat)

    def prefetch(self, name):
        pass

    def scatter_accumulate(self, name, x):
        self.sums[name] += x


class Timed:
    """Counts the seconds spent inside a scheme's calls."""

    def __init__(self, scheme):
        self.scheme, self.seconds = scheme, 0.0

    def __getattr__(self, name):
        def call(*args):
            start = time.perf_counter()
            result = getattr(self.scheme, name)(*args)
            self.seconds += time.perf_counter() - start
            return result

        return call


def simulate(gpt, batch, parameters, scale):
    """The calls of `GPT.backpropagate`, with each block's compute replaced by a sleep."""
    names, seconds = list(gpt.shapes), SECONDS_PER_COST * sum(map(cost, batch.lengths))
    visits = [*names[:-1], *reversed(names)]
    for visit, name in enumerate(visits):
        flat, backward = parameters.gather(name), visit >= len(names) - 1
        if visit + 1 < len(visits):
            parameters.prefetch(visits[visit + 1])
        if name.startswith("block"):
            time.sleep(seconds * (3 if backward else 1))
        if backward:
            parameters.scatter_accumulate(name, flat * (scale * sum(batch.lengths)))


def measure(group, args):
    """For each minibatch size and scheme: this rank's seconds in all, and computing."""
    sys.path.insert(0, EXAMPLE)
    import torch
    from collectives import Collectives
    from model import GPT, Batch

    torch.set_num_threads(1)
    n, rng = group.world_size, np.random.default_rng(args.seed)
    gpt = GPT(VOCAB, CONTEXT, 32 if args.simulated else WIDTH, DEPTH)
    run = simulate if args.simulated else GPT.backpropagate
    whole = {name: torch.nn.functional.pad(w, (0, -len(w) % n)) for name, w in gpt.initial()}
    shards = {name: flat.chunk(n)[group.rank].clone() for name, flat in whole.items()}
    schemes = {
        "collectives": (Collectives(group, shards), "aligned"),
        "odc deferred": (group.window(shards, "deferred"), "decoupled"),
        "odc eager": (group.window(shards, "eager"), "decoupled"),
        "replicated": (Replicated(group, whole), "decoupled"),
    }

    def step(scheme, mode, documents):
        lengths = [len(document) - 1 for document in documents]
        plan = plan_batches(lengths, n, CONTEXT, mode=mode, cost=cost)
        batches = [Batch([documents[i] for i in batch]) for batch in plan[group.rank]]
        timed = Timed(scheme)
        group.barrier()
        start = time.perf_counter()
        with scheme.epoch():
            entered = time.perf_counter()
            for batch in batches:
                run(gpt, batch, timed, 1 / sum(lengths))
            computing = time.perf_counter() - entered - timed.seconds
        return time.perf_counter() - start, computing

    def minibatch(size):
        lengths = rng.lognormal(np.log(args.median), 1.0, size * n).clip(8, CONTEXT).astype(int)
        return [rng.integers(VOCAB, size=length + 1) for length in lengths]

    for scheme, mode in schemes.values():
        step(scheme, mode, [np.zeros(CONTEXT, int)] * n)  # connects, and warms the allocator
    times = np.zeros((len(args.samples), len(schemes), 2))
    for row, size in zip(times, args.samples, strict=True):
        for _ in range(args.steps):
            documents = minibatch(size)
            row += [step(scheme, mode, documents) for scheme, mode in schemes.values()]
            first, *others = (dict(scheme.accumulated) for scheme, _ in schemes.values())
            for other in others:
                if not all(torch.allclose(other[k], first[k], 1e-3, 1e-5) for k in first):
                    raise AssertionError("the schemes' gradients differ")
    return list(schemes), times / args.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 2, 4, 8], help="a rank")
    parser.add_argument("--median", type=int, default=200, help="of the lognormal lengths")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ranks = args.ranks or (8 if args.simulated else 2)
    results = ringcomm.spawn(measure, ranks, args)
    names, times = results[0][0], np.array([times for _, times in results])
    steps, computing = times[..., 0].max(axis=0), times[..., 1].mean(axis=0)
    print(f"{ranks} ranks, {'SIMULATED' if args.simulated else 'real'} compute.", end=" ")
    print("Mean step time, idle share, and speed over the collectives.\n")
    print(f"| samples a rank | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for size, step, busy in zip(args.samples, steps, computing, strict=True):
        pairs = zip(step, busy, strict=True)
        cells = (f"{s * 1e3:.0f} ms, {1 - b / s:.0%}, {step[0] / s:.2f}x" for s, b in pairs)
        print(f"| {size} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
