"""The forms that a small call takes in real programs, on the blocking group and on mpi4py.

Both libraries run in the same two processes, in turns. Inputs are rewritten before each call, and
the last result of each turn is checked.
"""

import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import numpy as np

import ringcomm
from bench import pool, report
from ringcomm.cli.benchmark.units import format_time

_RECORD = {"step": 3, "loss": 0.25, "name": "abc", "ids": list(range(10))}
_PENDING_TAG = 1 << 20


class Form(NamedTuple):
    target: float
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    expected: Any


def _collectives(group: ringcomm.sync.ProcessGroup, mpi: Any, x: Any, y: Any) -> dict[str, Form]:
    world, rank = mpi.COMM_WORLD, group.rank
    pieces = [np.full(100 + each, rank + 1, x.dtype) for each in range(2)]

    def in_place(comm: Any = world) -> None:
        comm.Allreduce(mpi.IN_PLACE, x)

    def in_subgroup() -> Any:
        with group.split(0) as subgroup:
            return subgroup.all_reduce(x)

    def in_their_subgroup() -> None:
        in_place(subgroup := world.Split(0, rank))
        subgroup.Free()

    return {
        "`all_reduce`": Form(0.35, lambda: group.all_reduce(x), in_place, 3),
        "with `out=`": Form(
            0.3, lambda: group.all_reduce(x, out=y), lambda: world.Allreduce(x, y), 3
        ),
        "with `key=`": Form(0.18, lambda: group.all_reduce(x, key="k"), in_place, 3),
        "started, then waited for": Form(
            0.3,
            lambda: group.start.all_reduce(x).wait(),
            lambda: world.Iallreduce(mpi.IN_PLACE, x).Wait(),
            3,
        ),
        "while a receive is pending": Form(0.33, lambda: group.all_reduce(x), in_place, 3),
        "of a float": Form(0.9, lambda: group.all_reduce(1.5), lambda: world.allreduce(1.5), 3),
        "of a dict of two numbers": Form(
            0.6,
            lambda: group.all_reduce({"a": 1.5, "b": 2}),
            lambda: {"a": world.allreduce(1.5), "b": world.allreduce(2)},
            {"a": 3, "b": 4},
        ),
        "in a new subgroup, then closed": Form(0.05, in_subgroup, in_their_subgroup, 3),
        "`broadcast`": Form(0.3, lambda: group.broadcast(x), lambda: world.Bcast(x), 1),
        "`all_gather`": Form(
            0.3,
            lambda: group.all_gather(x),
            lambda: world.Allgather(x, np.empty((2, len(x)), x.dtype)),
            [[1], [2]],
        ),
        "`all_to_all` of uneven pieces": Form(
            0.9, lambda: group.all_to_all(pieces)[1], lambda: world.alltoall(pieces), 2
        ),
        "`broadcast_object`": Form(
            0.3, lambda: group.broadcast_object(_RECORD), lambda: world.bcast(_RECORD), _RECORD
        ),
        "`all_gather_object`": Form(
            0.3,
            lambda: group.all_gather_object(_RECORD)[1],
            lambda: world.allgather(_RECORD),
            _RECORD,
        ),
    }


def _messages(group: ringcomm.sync.ProcessGroup, mpi: Any, x: Any, y: Any) -> dict[str, Form]:
    world, peer = mpi.COMM_WORLD, 1 - group.rank
    plate, tags = np.full((66, 66), group.rank + 1.0), itertools.cycle(range(1, 30_000))
    column, cells = mpi.DOUBLE.Create_vector(66, 1, 66).Commit(), plate.ravel()

    def round_trip(send: Callable[[], Any], receive: Callable[[], Any]) -> Callable[[], Any]:
        return (lambda: (send(), receive())[1]) if peer else (lambda: (receive(), send())[0])

    def exchange(tag: int = 0) -> None:
        world.Sendrecv(x, peer, tag, y, peer, tag)

    def both_started() -> Any:
        receiving = group.start.recv(peer, out=y)
        group.start.send(x, peer).wait()
        return receiving.wait()

    def send() -> None:
        group.send(x, peer)

    their_trip = round_trip(lambda: world.Send(x, peer), lambda: world.Recv(y, peer))
    return {
        "A round trip into `out=`": Form(
            0.22, round_trip(send, lambda: group.recv(peer, out=y)), their_trip, peer + 1
        ),
        "into a new array": Form(
            0.2, round_trip(send, lambda: group.recv(peer)), their_trip, peer + 1
        ),
        "of an object, from any rank": Form(
            0.3,
            round_trip(
                lambda: group.send_object(_RECORD, peer), lambda: group.recv_any_object()[1]
            ),
            round_trip(lambda: world.send(_RECORD, peer), world.recv),
            _RECORD,
        ),
        "`sendrecv`": Form(0.25, lambda: group.sendrecv(x, peer, peer, out=y), exchange, peer + 1),
        "with a new tag each time": Form(
            0.25,
            lambda: group.sendrecv(x, peer, peer, next(tags), out=y),
            lambda: exchange(next(tags)),
            peer + 1,
        ),
        "of a column": Form(
            0.28,
            lambda: group.sendrecv(plate[:, 1], peer, peer, out=plate[:, 0]),
            lambda: world.Sendrecv([cells[1:], 1, column], peer, 0, [cells, 1, column], peer),
            peer + 1,
        ),
        "`start.recv` and `start.send`": Form(
            0.25,
            both_started,
            lambda: mpi.Request.Waitall([world.Irecv(y, peer), world.Isend(x, peer)]),
            peer + 1,
        ),
    }


def _be_a_rank(elements: int, dtype: str, rounds: int) -> None:
    """Rank 0 prints each form's target, its two median times, and the median of their ratios."""
    x, y, rows = np.empty(elements, dtype), np.empty(elements, dtype), []
    with pool.beside_mpi() as (mpi, group):
        world = mpi.COMM_WORLD

        def turn(call: Callable[[], Any], expected: Any = None) -> float:
            seconds = []
            for _ in range(200):
                x[:], y[:] = group.rank + 1, 0
                world.Barrier()
                start = time.perf_counter()
                result = call()
                seconds.append(time.perf_counter() - start)
            if expected is not None and not np.all(result == expected):
                raise click.ClickException(f"rank {group.rank} got {result}, not {expected}")
            return world.allreduce(statistics.median(seconds), mpi.MAX)

        for name, form in (_collectives(group, mpi, x, y) | _messages(group, mpi, x, y)).items():
            pending = group.start.recv(1 - group.rank, _PENDING_TAG) if "pending" in name else None
            pairs = [(turn(form.ours, form.expected), turn(form.theirs)) for _ in range(rounds)]
            if pending:
                pending.cancel()
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(theirs / ours for ours, theirs in pairs)
            rows.append(
                {
                    "form": name,
                    "target": form.target,
                    "ringcomm": ours,
                    "mpi4py": theirs,
                    "ratio": ratio,
                }
            )
    if world.rank == 0:
        print(json.dumps(rows))


@click.command(help=__doc__)
@click.option("--elements", type=click.IntRange(1), default=256, show_default=True)
@click.option("--dtype", default="float32", show_default=True)
@report.rounds(21)
@report.keep
def main(elements: int, dtype: str, rounds: int, keep: bool) -> None:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        _be_a_rank(elements, dtype, rounds)
        return
    rows = pool.under_mpirun(
        "bench.forms", f"--elements={elements}", f"--dtype={dtype}", f"--rounds={rounds}"
    )
    report.table(
        f"{elements} elements of {dtype} at 2 ranks",
        ["form", "ringcomm", "mpi4py", "times faster (target)"],
        (
            [
                row["form"],
                format_time(row["ringcomm"]),
                format_time(row["mpi4py"]),
                report.Target(row["target"]).beside(row["ratio"]),
            ]
            for row in rows
        ),
    )
    if keep:
        arrays = {"elements": elements, "dtype": dtype}
        report.save("forms", [arrays | row for row in rows], [*arrays, "form"])


if __name__ == "__main__":
    main()
