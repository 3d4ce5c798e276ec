"""Training steps on the "ringcomm" backend of `torch.distributed`, beside Gloo.

The same processes hold a group of each, and time them in alternating turns. Single collectives
are in `bench.compare`, as the library "ringcomm-torch".
"""

import copy
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn

from bench import report
from bench.pool import ENVIRONMENT
from ringcomm.cli.benchmark.units import format_time
from ringcomm.support.limits import MIB

Groups = dict[str, Any]
Steps = dict[str, Callable[[], object]]
_case_ended = threading.Event()


def time_steps(steps: Steps, rounds: int, seconds: float) -> dict[str, float]:
    """Each step's median time in a turn, on the slowest rank, as the median over the rounds."""

    def turn(name: str, calls: int) -> float:
        step, times = steps[name], []
        dist.barrier()
        for _ in range(calls):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        median = torch.tensor(statistics.median(times))
        dist.all_reduce(median, dist.ReduceOp.MAX)
        return float(median)

    calls = {name: max(3, int(seconds / turn(name, 1))) for name in steps}
    turns: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            turns[name].append(turn(name, calls[name]))
    return {name: statistics.median(each) for name, each in turns.items()}


def run_ranks(function: Callable[[Groups], None], ranks: int) -> None:
    """Call `function` in processes of one thread each, with a group of each backend."""
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(_rank, (ranks, f"file://{directory}/store", function), ranks)


def _rank(rank: int, ranks: int, store: str, function: Callable[[Groups], None]) -> None:
    dist.init_process_group("ringcomm", store, rank=rank, world_size=ranks)
    function({"ringcomm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")})
    dist.destroy_process_group()


def checked_zeros(groups: Groups, nbytes: int) -> torch.Tensor:
    """Zeros, which stay zeros however often they are summed, once each group has summed right."""
    pattern, size = torch.arange(nbytes // 4) % 1000.0, dist.get_world_size()
    for group in groups.values():
        dist.all_reduce(x := pattern + dist.get_rank(), group=group)
        assert torch.equal(x, size * pattern + sum(range(size)))
    return pattern.zero_()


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


def busy_thread(groups: Groups) -> Steps:
    """25 MB, a bucket of DDP's, while another thread runs plain Python as a data loader does."""
    x = checked_zeros(groups, 25_000_000)

    def prepare_batches() -> None:
        while not _case_ended.is_set():
            sum(len(str(number)) for number in range(1000))

    threading.Thread(target=prepare_batches).start()
    return {name: partial(dist.all_reduce, x, group=group) for name, group in groups.items()}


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


CASES: dict[str, Callable[[Groups], Steps]] = {
    "ddp": partial(training, wrap=ddp),
    "fsdp2": partial(training, wrap=fsdp2),
    "busy": busy_caller,
    "thread": busy_thread,
}


def measure(groups: Groups, parts: list[str], rounds: int, seconds: float, keep: bool) -> None:
    times = {}
    for case in parts:
        _case_ended.clear()
        try:
            times[case] = time_steps(CASES[case](groups), rounds, seconds)
        finally:
            _case_ended.set()
    if dist.get_rank() != 0:
        return
    lines = []
    for case, pair in times.items():
        ours, peer = pair.values()
        verdict = report.number if case == "busy" else report.Target(1).beside
        lines.append([case, format_time(ours), format_time(peer), verdict(peer / ours)])
    headings = ["case", "ringcomm", "Gloo", "times faster (target)"]
    report.table("torch.distributed at 2 ranks: the median step", headings, lines)
    if keep:
        rows = [{"case": case, "seconds": pair} for case, pair in times.items()]
        report.save("torch_backend", rows, ["case"])


@click.command(help=__doc__)
@report.choices("--parts", CASES)
@report.rounds(7)
@report.seconds(0.1)
@report.keep
def main(**flags: Any) -> None:
    run_ranks(partial(measure, **flags), 2)


if __name__ == "__main__":
    main()
