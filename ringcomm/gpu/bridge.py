"""A group's way to its library: whether a collective may take it, and in which order.

NCCL hangs or corrupts memory if ranks differ in a call or in the order of two. So before each
collective all ranks report to rank 0 over their own links, which checks the call as any other.
Rank 0 answers with one verdict: a ticket, which is the collective's place in the communicator's
order, or the reason why it must be staged. No kernel ever waits for a rank that has not come.
"""

import asyncio
import secrets
from typing import Any, cast

import numpy as np

from ringcomm.config import Backend
from ringcomm.engine.context import Context
from ringcomm.gpu import hardware
from ringcomm.gpu.courier import Courier
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Worker
from ringcomm.operations import moving
from ringcomm.rendezvous.generation import Generation

_REASONS = (
    "",
    "the torch of rank {0} has neither NCCL nor RCCL",
    "ranks {0} and {1} have different libraries",
    "the arrays of rank {0} are not all on one GPU",
    "ranks {0} and {1} share a GPU",
    "rank {0} is not using the GPU that it began with",
)
_NO_LIBRARY, _MIXED, _SCATTERED, _SHARED, _MOVED = range(1, 6)


class Bridge:
    def __init__(self, context: Context) -> None:
        self._context, self._generation = context, cast(Generation, context.engine.observer)
        self.worker = Worker(context)
        self.courier = Courier(context, self.worker)
        self.route: str | None = None
        """The latest verdict, in words."""
        self.closed = False
        """Whether a rank has asked for a backend that rules the library out."""
        for rank, peer in enumerate(context.peers):
            backend = Backend(self._generation.cards[peer.rank]["backend"])
            if not (backend.supports_gpu or self.closed):
                self.closed, self.route = (
                    True,
                    f"staged: rank {rank} asked for Backend.{backend.name}",
                )
        self._tickets = 0
        self._gpus: list[int] | None = None
        self._name = secrets.randbits(63)  # rank 0's holds: it sets this communicator's keys apart

    @classmethod
    def of(cls, context: Context) -> "Bridge":
        bridges = cast(dict[int, Bridge], cast(Generation, context.engine.observer).bridges)
        with context.engine.lock:
            if context.fault:
                raise context.fault.error()
            if context.id not in bridges:
                for spent in [id for id, other in bridges.items() if other._spent()]:
                    del bridges[spent]
                bridges[context.id] = bridge = cls(context)
                context.at_end += bridge.worker.stop, bridge.courier.stop
            return bridges[context.id]

    @property
    def _workers(self) -> list[Worker]:
        return [self.worker, *self.courier.workers]

    def _spent(self) -> bool:
        """Whether its group has been closed, and no thread is left to join."""
        fault = self._context.fault
        return bool(fault and fault.kind == "closed") and not any(w.alive for w in self._workers)

    def flush(self) -> None:
        self.courier.flush()

    async def join(self) -> None:
        await asyncio.gather(*(worker.join() for worker in self._workers))

    async def ticket(self, request: Request) -> int | None:
        """The same on every rank; `None` if the collective must be staged."""
        library = hardware.current.library
        reports = await moving.gather(request.call, request.whereabouts())
        verdict = np.zeros(5, np.int64)
        if reports is not None:
            with self._context.engine.lock:
                objection = self._objection(*reports.T.tolist())
                verdict[:] = self._tickets, self._name, *(objection or (0, 0, 0))
                self._tickets += not objection
        ticket, self._name, reason, *ranks = (
            await moving.broadcast(request.call, verdict)
        ).tolist()
        self.route = f"staged: {_REASONS[reason].format(*ranks)}" if reason else library
        return None if reason else int(ticket)

    def _objection(self, libraries: list[int], gpus: list[int]) -> tuple[int, int, int] | None:
        users: dict[int, int] = {}
        for rank, (library, gpu) in enumerate(zip(libraries, gpus, strict=True)):
            if not library:
                return _NO_LIBRARY, rank, 0
            if library != libraries[0]:
                return _MIXED, 0, rank
            if not gpu:
                return _SCATTERED, rank, 0
            if users.setdefault(gpu, rank) != rank:
                return _SHARED, users[gpu], rank
            if self._gpus and gpu != self._gpus[rank]:
                return _MOVED, rank, 0
        self._gpus = gpus
        return None

    def communicator(self, request: Request) -> Any:
        """For the worker, which makes it in the job that holds the first ticket."""
        return self.worker.connect(self._name, range(self._context.size), request.model.device)
