"""One rank of a pool: joins its library's job, then sleeps on a socket between requests."""

import asyncio
import contextlib
import importlib
import json
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from bench import peers, tasks
from bench.barrier import SpinBarrier
from ringcomm.cli.benchmark.calls import GroupCalls
from ringcomm.cli.benchmark.timing import Library
from ringcomm.support import system


@contextlib.asynccontextmanager
async def _join(job: dict[str, Any], rank: int) -> AsyncIterator[Library]:
    directory, ranks = Path(job["directory"]), job["ranks"]
    async with contextlib.AsyncExitStack() as stack:
        if job["library"].startswith("mpi"):
            yield peers.Mpi()
        elif job["library"] in peers.Torch.BACKENDS:
            library = peers.Torch(job["library"], directory, rank, ranks)
            yield stack.enter_context(contextlib.closing(library))
        else:
            ringcomm = importlib.import_module("ringcomm")
            config, address = ringcomm.BackendConfig(**job["config"]), directory / "address"
            if rank == 0:
                server = ringcomm.RendezvousServer(job["host"], token=config.token)
                await stack.enter_async_context(server)
                address.symlink_to(str(server.address))  # a link appears whole, unlike a file
            while not address.is_symlink():
                await asyncio.sleep(0.02)
            joining = ringcomm.connect(
                os.readlink(address), rank=rank, world_size=ranks, config=config
            )
            async with joining as group:
                yield GroupCalls(group)
            (directory / f"left-{rank}").touch()
            while rank == 0 and len(list(directory.glob("left-*"))) < ranks:
                await asyncio.sleep(0.02)  # the server outlives its ranks


def _switch_to(checkout: str) -> None:
    """Make later imports of ringcomm come from `checkout`. The timing loop stays this one's."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "ringcomm"]:
        del sys.modules[name]
    sys.path.insert(0, checkout)
    if not Path(importlib.import_module("ringcomm").__file__).is_relative_to(checkout):
        raise ImportError(f"ringcomm was not imported from {checkout}")


async def serve(job: dict[str, Any], rank: int) -> None:
    if job["checkout"]:
        _switch_to(job["checkout"])
    for module in job["imports"]:
        importlib.import_module(module)
    reader, writer = await asyncio.open_unix_connection(f"{job['directory']}/socket")
    async with _join(job, rank) as library:
        barrier = SpinBarrier(Path(job["directory"], "barrier"), rank, job["ranks"])
        shared = job["library"] == "ringcomm-empty"
        state = tasks.Rank(library, rank, job["ranks"], barrier.wait, shared)
        writer.write(b"null\n")
        async for line in reader:
            task, arguments = json.loads(line)
            answer = await getattr(tasks, task)(state, **arguments)
            writer.write(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    own_rank = os.environ.get("OMPI_COMM_WORLD_RANK") or sys.argv[1]
    with asyncio.Runner(loop_factory=system.new_event_loop) as runner:
        runner.run(serve(json.loads(os.environ["BENCH_JOB"]), int(own_rank)))
