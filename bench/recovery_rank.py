"""A rank of `bench.recovery`. Its model has 0.26 million weights."""

import json
import os
import signal
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ringcomm.torch

FATAL_STEP = 5


def die(folder: Path) -> None:
    (folder / "killed").write_text(str(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


def train(model: nn.Module, folder: Path, first: int) -> None:
    """Up to and including the step in which rank 0 is killed the first time."""
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(first, FATAL_STEP + 1):
        loss = wrapped(torch.randn(16, 256)).square().mean()
        if (first, step, dist.get_rank()) == (0, FATAL_STEP, 0):
            torch.save(model.state_dict(), folder / "checkpoint")
            next(model.parameters()).register_hook(lambda _: die(folder))
        optimizer.zero_grad()
        loss.backward()
        if isinstance(world := dist.group.WORLD, ringcomm.torch.ProcessGroupRingcomm):
            world.commit()
        optimizer.step()


def main(backend: str, folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    if backend == "gloo":
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        # torchrun's store outlives the ranks, and Gloo would read the addresses of the dead ones.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"attempt {restarts}", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        if restarts:
            model.load_state_dict(torch.load(folder / "checkpoint"))
        train(model, folder, FATAL_STEP * restarts)
    else:
        dist.init_process_group(backend)
        try:
            train(model, folder, 0)
        except RuntimeError as error:
            if "rank 0 was lost" not in str(error):
                raise
        ringcomm.torch.regroup()
        train(model, folder, FATAL_STEP)
    end, weights = time.monotonic(), nn.utils.parameters_to_vector(model.parameters())
    result = end, zlib.crc32(weights.detach().numpy())
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
