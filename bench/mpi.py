"""The stand-in for mpi4py at 2 ranks: whole programs beside Open MPI, and calls beside our own API.

All run in the same two processes, in turns, and every result is checked.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np

from bench import pool, report
from bench.report import Target
from bench.solvers import ConjugateGradient, Stencil
from ringcomm import mpi as stand_in
from ringcomm.cli.benchmark.units import format_time

Run = Callable[[], tuple[int, bool]]
"""Returns how many steps it took, and whether its result is right."""
CALLS = 300


class SampleSort:
    """Each rank ends with a sorted share of all the numbers, after one uneven all-to-all."""

    def __init__(self, rank: int, n: int) -> None:
        parts = [np.random.default_rng(r).exponential(1 + r, n) for r in range(2)]
        self.numbers, self.expected = parts[rank], np.sort(np.concatenate(parts))

    def on_mpi4py(self, mpi: Any) -> tuple[int, bool]:
        world, x, samples = mpi.COMM_WORLD, np.sort(self.numbers), np.empty(64)
        world.Allgather(x[np.linspace(0, len(x) - 1, 32).astype(int)], samples)
        sent = np.diff([0, np.searchsorted(x, np.median(samples)), len(x)])
        world.Alltoall(sent, received := np.empty_like(sent))
        world.Alltoallv([x, sent], [y := np.empty(received.sum()), received])
        y.sort()
        first = world.exscan(len(y)) or 0
        return 1, np.array_equal(y, self.expected[first : first + len(y)])


class Consensus:
    """Gradient descent on a long vector, of which each rank has its own noisy measurement."""

    def __init__(self, rank: int, n: int) -> None:
        both = np.random.default_rng(0).random((2, n))
        self.measured, self.expected = both[rank], both.mean(axis=0)

    def on_mpi4py(self, mpi: Any) -> tuple[int, bool]:
        x, gradient = np.zeros_like(self.measured), np.empty_like(self.measured)
        for _ in range(20):
            np.subtract(x, self.measured, out=gradient)
            mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, gradient)
            gradient *= 0.4
            x -= gradient
        return 20, np.allclose(x[::100], self.expected[::100])


PROGRAMS = {
    "stencil, 64 x 64": (Stencil, 64),
    "stencil, 256 x 256": (Stencil, 256),
    "conjugate gradient, 203 rows": (ConjugateGradient, 203),
    "conjugate gradient, 800 rows": (ConjugateGradient, 800),
    "sample sort, 400,000 numbers": (SampleSort, 200_000),
    "gradient descent, 4 MiB": (Consensus, 1 << 19),
}


def _calls(group: Any) -> dict[str, tuple[Run, Run]]:
    """Each call on the stand-in and on our own API. It sends `x`, and must leave that in `y`.

    A receive of MPI's takes any tag by default, so ours is told to do the same.
    """
    comm, rank, other = stand_in.COMM_WORLD, group.rank, 1 - group.rank
    x, y, both, big = np.zeros(8), np.zeros(8), np.zeros((2, 8)), np.zeros((2, 1 << 17))
    pair, waitall, largest = np.zeros((2, 8)), stand_in.Request.Waitall, stand_in.MAX
    ours, theirs, halves = [*pair], [*both], [*big]

    def timed(call: Callable[[int], Any], given: Any = x, result: Any = y) -> Run:
        def run() -> tuple[int, bool]:
            for number in range(1, CALLS + 1):
                given[...] = number
                returned = call(number)
            return CALLS, np.all((returned if result is None else result) == np.float64(CALLS))

        return run

    def turns(send: Callable[[int], Any], receive: Callable[[], Any]) -> Callable[[int], Any]:
        return (lambda n: send(n) or receive()) if rank else (lambda n: [receive(), send(n)][0])

    def own_nonblocking(_: int) -> None:
        for request in group.start.recv(other, None, out=y), group.start.send(x, other):
            request.wait()

    root, typed = y if rank else x, [[each, stand_in.DOUBLE] for each in (x, y)]
    calls = {
        "Send, Recv": (
            turns(lambda _: comm.Send(x, other), lambda: comm.Recv(y, other)),
            turns(lambda _: group.send(x, other), lambda: group.recv(other, None, out=y)),
        ),
        "Send, Recv, with a datatype": (
            turns(lambda _: comm.Send(typed[0], other), lambda: comm.Recv(typed[1], other)),
            turns(lambda _: group.send(x, other), lambda: group.recv(other, None, out=y)),
        ),
        "Isend, Irecv, Waitall": (
            lambda _: waitall([comm.Irecv(y, other), comm.Isend(x, other)]),
            own_nonblocking,
        ),
        "Sendrecv": (
            lambda _: comm.Sendrecv(x, other, 0, y, other),
            lambda _: group.sendrecv(x, other, other, out=y),
        ),
        "Bcast": (lambda _: comm.Bcast(root), lambda _: group.broadcast(root), x, root),
        "Allreduce": (
            lambda _: comm.Allreduce(x, y, largest),
            lambda _: group.all_reduce(x, "max", out=y),
        ),
        "Allreduce, 1 MiB": (
            lambda _: comm.Allreduce(*halves, largest),
            lambda _: group.all_reduce(halves[0], "max", out=halves[1]),
            *halves,
        ),
        "Allgather": (
            lambda _: comm.Allgather(x, both),
            lambda _: group.all_gather(x, out=both),
            *(x, both),
        ),
        "Alltoall": (
            lambda _: comm.Alltoall(pair, both),
            lambda _: group.all_to_all(ours, out=theirs),
            *(pair, both),
        ),
        "Barrier": (lambda _: comm.Barrier(), lambda _: group.barrier(), x, x),
        "send, recv": (
            turns(lambda n: comm.send(n, other), lambda: comm.recv(None, other)),
            turns(lambda n: group.send_object(n, other), lambda: group.recv_object(other, None)),
            *(x, None),
        ),
        "bcast": (lambda n: comm.bcast(n), lambda n: group.broadcast_object(n), x, None),
        "allreduce, of an object": (
            lambda n: comm.allreduce(n / 2),
            lambda n: group.all_reduce_object(n / 2),
            *(x, None),
        ),
        "allreduce, beside that of a number": (
            lambda n: comm.allreduce(n / 2),
            lambda n: group.all_reduce(n / 2),
            *(x, None),
        ),
    }
    return {name: (timed(a, *rest), timed(b, *rest)) for name, (a, b, *rest) in calls.items()}


def _be_a_rank(rounds: int) -> None:
    """Rank 0 prints each case's median seconds a step, on the stand-in and on its peer."""
    with pool.beside_mpi() as (mpi, group):
        world, cases, medians = mpi.COMM_WORLD, _calls(group), {}
        for name, (kind, size) in PROGRAMS.items():
            program = kind(world.rank, size).on_mpi4py
            cases[name] = partial(program, stand_in), partial(program, mpi)
        for name, runs in cases.items():
            seconds: tuple[list[float], list[float]] = [], []
            for _ in range(1 + rounds):
                for run, times in zip(runs, seconds, strict=True):
                    world.Barrier()
                    start = time.perf_counter()
                    steps, is_right = run()
                    times.append((time.perf_counter() - start) / steps)
                    if not is_right:
                        print(f"{name} gave a wrong result", file=sys.stderr)
                        world.Abort(1)
            medians[name] = [statistics.median(times[1:]) for times in seconds]
    if world.rank == 0:
        print(json.dumps(medians))


@click.command(help=__doc__)
@report.rounds(15)
@report.keep
def main(rounds: int, keep: bool) -> None:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        _be_a_rank(rounds)
        return
    times = pool.under_mpirun("bench.mpi", "--rounds", str(rounds))
    report.table(
        "A step of an mpi4py program",
        ["program", "stand-in", "Open MPI", "times faster (target)"],
        (
            [name, *map(format_time, it), Target(0.8).beside(it[1] / it[0])]
            for name, it in times.items()
            if name in PROGRAMS
        ),
    )
    report.table(
        "A call of 64 bytes, or a round trip",
        ["call", "stand-in", "own API", "times the cost (target)"],
        (
            [name, *map(format_time, it), Target(1.3, ceiling=True).beside(it[0] / it[1])]
            for name, it in times.items()
            if name not in PROGRAMS
        ),
    )
    if keep:
        rows = [{"case": name, "stand-in": it[0], "peer": it[1]} for name, it in times.items()]
        report.save("mpi", rows, ["case"])


if __name__ == "__main__":
    main()
