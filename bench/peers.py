"""torch.distributed and Open MPI as the timing loop sees them, through their fastest calls."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ringcomm.cli.benchmark.workload import ROOT, ROUND_TRIP, Workload
from ringcomm.support.arrays import to_tensor


def _round_trip(
    rank: int, x: Any, out: Any, send: Callable[..., object], recv: Callable[..., object]
) -> Callable[[], None]:
    peer = rank ^ 1

    def ping() -> None:
        send(x, peer)
        recv(out, peer)

    def pong() -> None:
        recv(out, peer)
        send(out, peer)

    return pong if rank % 2 else ping


class Torch:
    """`torch.distributed`, on Gloo or on ringcomm."""

    BACKENDS: ClassVar = {"gloo": "gloo", "ringcomm-torch": "ringcomm"}
    LACKS = ("scan", "exscan")
    is_async = False

    def __init__(self, library: str, directory: Path, rank: int, ranks: int) -> None:
        import torch

        torch.set_num_threads(1)
        self.torch, self.dist = torch, torch.distributed
        store = (directory / "store").as_uri()
        self.dist.init_process_group(self.BACKENDS[library], store, rank=rank, world_size=ranks)

    def bind(self, work: Workload, **options: Any) -> Callable[[], object]:
        x, out, dist = to_tensor(work.x), to_tensor(work.out), self.dist
        is_root = work.rank == ROOT
        calls = {
            "all_reduce": lambda: partial(dist.all_reduce, x),
            "reduce": lambda: partial(dist.reduce, x, ROOT),
            "broadcast": lambda: partial(dist.broadcast, x, ROOT),
            "all_gather": lambda: partial(dist.all_gather_single, out.view(-1), x),
            "reduce_scatter": lambda: partial(dist.reduce_scatter_single, out, x.view(-1)),
            "all_to_all": lambda: partial(dist.all_to_all_single, out, x),
            "gather": lambda: partial(dist.gather, x, list(out) if is_root else None, ROOT),
            "scatter": lambda: partial(dist.scatter, out, list(x) if is_root else None, ROOT),
            "barrier": lambda: dist.barrier,
            ROUND_TRIP: lambda: _round_trip(work.rank, x, out, dist.send, dist.recv),
        }
        return calls[work.collective]()

    async def barrier(self) -> None:
        self.dist.barrier()

    async def maximum(self, value: float) -> float:
        values = self.torch.tensor([value], dtype=self.torch.float64)
        self.dist.all_reduce(values, self.dist.ReduceOp.MAX)
        return float(values)

    def close(self) -> None:
        self.dist.destroy_process_group()


class Mpi:
    is_async = False

    def __init__(self) -> None:
        import mpi4py

        mpi4py.rc.thread_level = "single"  # the default, "multiple", makes it take locks
        from mpi4py import MPI

        self.mpi, self.world = MPI, MPI.COMM_WORLD

    def bind(self, work: Workload, **options: Any) -> Callable[[], object]:
        x, out, world, in_place = work.x, work.out, self.world, self.mpi.IN_PLACE
        if work.collective == "exscan" and work.rank == 0:  # MPI leaves rank 0's result undefined
            return lambda: (world.Exscan(x, out), out.fill(0))
        calls = {
            "all_reduce": partial(world.Allreduce, in_place, x),
            "reduce": partial(world.Reduce, *((in_place, x) if work.rank == ROOT else (x, None))),
            "broadcast": partial(world.Bcast, x),
            "all_gather": partial(world.Allgather, x, out),
            "reduce_scatter": partial(world.Reduce_scatter_block, x, out),
            "all_to_all": partial(world.Alltoall, x, out),
            "gather": partial(world.Gather, x, out),
            "scatter": partial(world.Scatter, x, out),
            "scan": partial(world.Scan, x, out),
            "exscan": partial(world.Exscan, x, out),
            "barrier": world.Barrier,
            ROUND_TRIP: _round_trip(work.rank, x, out, world.Send, world.Recv),
        }
        return calls[work.collective]

    async def barrier(self) -> None:
        self.world.Barrier()

    async def maximum(self, value: float) -> float:
        return float(self.world.allreduce(value, self.mpi.MAX))
