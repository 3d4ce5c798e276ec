"""The "ringcomm" backend of `torch.distributed` beside Gloo: python -m bench.torch_backend

The same processes hold a group of each, and time them in alternating turns.
"""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn

from bench import report
from bench.pool import ENVIRONMENT

KIB, MIB = 1 << 10, 1 << 20
TARGETS = {KIB: 8, 64 * KIB: 8, MIB: 4, 16 * MIB: 3, 128 * MIB: 3}
Groups = dict[str, Any]
Steps = dict[str, Callable[[], object]]


def time_all(steps: Steps, rounds: int, seconds: float) -> dict[str, dict[str, float]]:
    """Each step's mean and median time in a turn, on the slower rank: medians over the rounds."""

    def turn(name: str, calls: int) -> list[float]:
        step, times = steps[name], []
        dist.barrier()
        for _ in range(calls):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        figures = torch.tensor([statistics.fmean(times), statistics.median(times)])
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        return figures.tolist()

    calls = {name: max(3, int(seconds / turn(name, 3)[0])) for name in steps}
    turns: dict[str, list[list[float]]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            turns[name].append(turn(name, calls[name]))
    return {
        kind: {name: statistics.median(t[n] for t in each) for name, each in turns.items()}
        for n, kind in enumerate(["mean", "median"])
    }


def checked_zeros(groups: Groups, nbytes: int) -> torch.Tensor:
    """Zeros, which stay zeros however often they are summed, once each group has summed right."""
    pattern, size = torch.arange(nbytes // 4) % 1000.0, dist.get_world_size()
    for group in groups.values():
        dist.all_reduce(x := pattern + dist.get_rank(), group=group)
        assert torch.equal(x, size * pattern + sum(range(size)))
    return pattern.zero_()


def all_reduce(groups: Groups, nbytes: int) -> Steps:
    x = checked_zeros(groups, nbytes)
    return {name: lambda g=group: dist.all_reduce(x, group=g) for name, group in groups.items()}


def busy_caller(groups: Groups) -> Steps:
    """The caller holds the GIL for a fixed amount of work while 16 MiB are in flight."""
    x = checked_zeros(groups, 16 * MIB)

    def step(group: Any) -> None:
        work = dist.all_reduce(x, group=group, async_op=True)
        total = 0
        for number in range(400_000):
            total += number
        work.wait()

    return {name: lambda g=group: step(g) for name, group in groups.items()}


def training(groups: Groups, wrap: Callable[[nn.Module, Any], nn.Module]) -> Steps:
    """Four layers of width 256 (3.2 million weights), on 2 sequences of 32 for each rank."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4))
    original = nn.Sequential(*layers)
    torch.manual_seed(1 + dist.get_rank())
    x, y = torch.randn(2, 2, 32, 256)

    def trainer(model: nn.Module) -> Callable[[], torch.Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), y)).backward()
            optimizer.step()
            return loss

        return step

    steps: Steps = {n: trainer(wrap(copy.deepcopy(original), g)) for n, g in groups.items()}
    torch.testing.assert_close(*([step() for _ in range(3)] for step in steps.values()))
    return steps


def ddp(model: nn.Module, group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def fsdp2(model: nn.Module, group: Any) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.DeviceMesh.from_group(group, "cpu")
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh)
    return model


def _label(nbytes: int) -> str:
    return f"all_reduce {nbytes // MIB} MiB" if nbytes >= MIB else f"all_reduce {nbytes // KIB} KiB"


def _rank(rank: int, store: str, parts: list[str], rounds: int, seconds: float, keep: bool) -> None:
    dist.init_process_group("ringcomm", store, rank=rank, world_size=2)
    groups = {"ringcomm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    cases: dict[str, Callable[[], Steps]] = {
        **{_label(n): lambda n=n: all_reduce(groups, n) for n in TARGETS},
        "ddp step": lambda: training(groups, ddp),
        "fsdp2 step": lambda: training(groups, fsdp2),
        "busy caller": lambda: busy_caller(groups),
    }
    rows = [
        {"case": case, **time_all(prepare(), rounds, seconds)}
        for case, prepare in cases.items()
        if case.split()[0] in parts
    ]
    dist.destroy_process_group()
    if rank == 0:
        _show(rows)
        if keep:
            report.save("torch_backend", rows, ["case"])


def _show(rows: list[report.Row]) -> None:
    floors = {_label(n): floor for n, floor in TARGETS.items()} | {"ddp step": 1, "fsdp2 step": 1}
    lines = []
    for row in rows:
        floor = floors.get(row["case"])
        times = (report.number(1e6 * row["mean"][name]) for name in ("ringcomm", "gloo"))
        ratios = (row[kind]["gloo"] / row[kind]["ringcomm"] for kind in ("mean", "median"))
        verdicts = map(report.Target(floor).beside if floor else report.number, ratios)
        lines.append([row["case"], *times, *verdicts])
    headings = ["Case", "ringcomm, µs", "Gloo, µs", "Times faster", "By the median call"]
    report.table("torch.distributed at 2 ranks", headings, lines)


@click.command(help=__doc__)
@report.choices("--parts", ["all_reduce", "ddp", "fsdp2", "busy"])
@report.rounds(7)
@report.seconds(0.1)
@report.keep
def main(parts: list[str], rounds: int, seconds: float, keep: bool) -> None:
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as directory:
        settings = f"file://{directory}/store", parts, rounds, seconds, keep
        torch.multiprocessing.spawn(_rank, settings, 2)


if __name__ == "__main__":
    main()
