"""A heat stencil and a conjugate gradient at 2 ranks, on ringcomm and on mpi4py.

Both libraries run in the same two processes, in turns, and every run's result is checked.
"""

import json
import os
import statistics
import sys
import time
from typing import Any

import click
import numpy as np

import ringcomm
from bench import pool, report
from bench.report import Target
from ringcomm.cli.benchmark.units import format_time
from ringcomm.parallel import Grid

STEPS = 300


def _step(u: Any) -> None:
    u[1:-1, 1:-1] += 0.2 * (
        u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    )


class Stencil:
    """Each rank has a band of rows. It has no neighbours at its sides, but makes those calls."""

    def __init__(self, rank: int, n: int) -> None:
        plate, rows = np.pad(np.random.default_rng(0).random((n, n)), 1), n // 2
        mine = plate[rank * rows : (rank + 1) * rows + 2]
        self.start = mine.copy()
        for _ in range(STEPS):
            _step(plate)
        self.expected = mine[1:-1]

    def on_ringcomm(self, group: ringcomm.sync.ProcessGroup) -> tuple[int, bool]:
        u, grid = self.start.copy(), Grid.balanced(2, "y", "x")
        (up, down), (left, right) = grid.shift(group.rank, "y"), grid.shift(group.rank, "x")
        for _ in range(STEPS):
            group.sendrecv(u[1, 1:-1], up, down, out=u[-1, 1:-1])
            group.sendrecv(u[-2, 1:-1], down, up, out=u[0, 1:-1])
            group.sendrecv(u[1:-1, 1], left, right, out=u[1:-1, -1])
            group.sendrecv(u[1:-1, -2], right, left, out=u[1:-1, 0])
            _step(u)
        return STEPS, np.array_equal(u[1:-1], self.expected)

    def on_mpi4py(self, mpi: Any) -> tuple[int, bool]:
        u, cart = self.start.copy(), mpi.COMM_WORLD.Create_cart([2, 1])
        (up, down), (left, right), width = cart.Shift(0, 1), cart.Shift(1, 1), u.shape[1]
        column, flat = mpi.DOUBLE.Create_vector(len(u) - 2, 1, width).Commit(), u.ravel()[width:]
        for _ in range(STEPS):
            cart.Sendrecv(u[1, 1:-1], up, recvbuf=u[-1, 1:-1], source=down)
            cart.Sendrecv(u[-2, 1:-1], down, recvbuf=u[0, 1:-1], source=up)
            cart.Sendrecv([flat[1:], 1, column], left, 0, [flat[width - 1 :], 1, column], right)
            cart.Sendrecv([flat[width - 2 :], 1, column], right, 0, [flat, 1, column], left)
            _step(u)
        column.Free()
        cart.Free()
        return STEPS, np.array_equal(u[1:-1], self.expected)


class ConjugateGradient:
    """Each rank has about half the rows of a dense matrix, and gathers the whole direction."""

    def __init__(self, rank: int, n: int) -> None:
        matrix = 2.01 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
        b, parts = np.random.default_rng(0).random(n), np.array_split(np.arange(n), 2)
        self.counts, rows = [len(part) for part in parts], parts[rank]
        self.matrix, self.b, self.expected = matrix[rows], b[rows], np.linalg.solve(matrix, b)[rows]

    def _solve(self, gather: Any, total: Any, agree: Any) -> tuple[int, bool]:
        x, r, p = np.zeros_like(self.b), self.b.copy(), self.b.copy()
        old, steps = total(r @ r), 0
        while (steps := steps + 1) < 1000:
            product = self.matrix @ gather(p)
            alpha = old / total(p @ product)
            x += alpha * p
            r -= alpha * product
            new = total(r @ r)
            if agree(bool(new < 1e-20)):
                break
            p, old = r + new / old * p, new
        return steps, np.allclose(x, self.expected)

    def on_ringcomm(self, group: ringcomm.sync.ProcessGroup) -> tuple[int, bool]:
        return self._solve(
            lambda p: np.concatenate(group.all_gather_v(p)),
            group.all_reduce,
            lambda flag: group.all_reduce(flag, "min"),
        )

    def on_mpi4py(self, mpi: Any) -> tuple[int, bool]:
        world, whole = mpi.COMM_WORLD, np.empty(sum(self.counts))
        return self._solve(
            lambda p: world.Allgatherv(p, [whole, self.counts]) or whole,
            world.allreduce,
            lambda flag: world.allreduce(flag, op=mpi.LAND),
        )


CASES = {
    "stencil, 64 x 64": (Stencil, 64),
    "stencil, 256 x 256": (Stencil, 256),
    "conjugate gradient, 203 rows": (ConjugateGradient, 203),
}


def _be_a_rank(rounds: int) -> None:
    """Rank 0 prints each case's median seconds a step, by library."""
    medians = {}
    with pool.beside_mpi() as (mpi, group):
        world = mpi.COMM_WORLD
        for name, (kind, size) in CASES.items():
            problem = kind(world.rank, size)
            runs = {"ringcomm": (problem.on_ringcomm, group), "mpi4py": (problem.on_mpi4py, mpi)}
            seconds: dict[str, list[float]] = {library: [] for library in runs}
            for _ in range(1 + rounds):
                for library, (run, handle) in runs.items():
                    world.Barrier()
                    start = time.perf_counter()
                    steps, is_right = run(handle)
                    seconds[library].append((time.perf_counter() - start) / steps)
                    if not is_right:
                        print(f"{name} on {library} differs from numpy's answer", file=sys.stderr)
                        world.Abort(1)
            medians[name] = {each: statistics.median(seconds[each][1:]) for each in runs}
    if world.rank == 0:
        print(json.dumps(medians))


@click.command(help=__doc__)
@report.rounds(15)
@report.keep
def main(rounds: int, keep: bool) -> None:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        _be_a_rank(rounds)
        return
    times = pool.under_mpirun("bench.solvers", "--rounds", str(rounds))
    report.table(
        "A step at 2 ranks",
        ["program", "ringcomm", "mpi4py", "times faster (target)"],
        (
            [
                name,
                *map(format_time, it.values()),
                Target(0.9 if "256" in name else 0.7).beside(it["mpi4py"] / it["ringcomm"]),
            ]
            for name, it in times.items()
        ),
    )
    if keep:
        report.save("solvers", [{"program": name, **it} for name, it in times.items()], ["program"])


if __name__ == "__main__":
    main()
