"""A group's way to its library: whether a collective may use it, and in which order.

NCCL hangs or corrupts memory if ranks differ in a call or in the order of two. So before each
collective all ranks report to rank 0 over their own links, which checks the call as any other.
Rank 0 answers with the collective's sequence number on the library, or with the reason why it must
be staged. No kernel ever waits for a rank that has not made the call.
"""

import asyncio
import secrets
from typing import Any

import numpy as np

from ringcomm.config import Backend
from ringcomm.engine import Communicator
from ringcomm.errors import DistributedError
from ringcomm.gpu import hardware
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.point_to_point import Manager
from ringcomm.gpu.worker import Worker
from ringcomm.operations.data_movement import broadcast, gather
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


def excluded(comm: Communicator, generation: Generation) -> str | None:
    """The route in words, if a rank has asked for a backend that rules the library out."""
    for rank, member in enumerate(comm.members):
        if not (backend := Backend(generation.infos[member]["backend"])).supports_gpu:
            return f"staged: rank {rank} asked for Backend.{backend.name}"
    return None


class Bridge:
    def __init__(self, generation: Generation, comm: Communicator) -> None:
        self._comm, self.worker = comm, Worker(generation, comm)
        self.messages = Manager(generation, comm, self.worker)
        self.route = excluded(comm, generation)
        """What the ranks last agreed on, in words."""
        self.excluded = self.route is not None
        self._sequence = 0
        self._gpus: list[int] | None = None
        self._name = secrets.randbits(63)  # all adopt rank 0's, as the prefix of their store keys
        comm.at_end += self.worker.stop, self.messages.stop

    @classmethod
    def of(cls, generation: Generation, comm: Communicator) -> "Bridge":
        """Call this inside the engine."""
        if comm.fault:
            if not comm.message_fault:
                raise DistributedError("after a loss, GPU tensors need `regroup`; send host arrays")
            raise comm.fault.error()
        bridges: dict[int, Any] = generation.bridges
        if comm.id not in bridges:
            for id in [id for id, other in bridges.items() if other._is_finished()]:
                del bridges[id]
            bridges[comm.id] = cls(generation, comm)
        bridge: Bridge = bridges[comm.id]
        return bridge

    @property
    def _workers(self) -> list[Worker]:
        return [self.worker, *self.messages.workers]

    def _is_finished(self) -> bool:
        """Whether its group has been closed, and no thread is left to join."""
        fault = self._comm.fault
        return bool(fault and fault.kind == "closed") and not any(w.alive for w in self._workers)

    def flush(self) -> None:
        self._comm.execute(self.messages.flush)

    async def join(self) -> None:
        await asyncio.gather(*(worker.join() for worker in self._workers))

    async def agree(self, invocation: Invocation) -> int | None:
        """The collective's sequence number, the same on every rank; `None` if it must be staged."""
        comm, call, library = self._comm, invocation.call, hardware.current.library
        locations = await call.perform(gather(comm, False, invocation.location))
        decision = np.zeros(5, np.int64)
        if locations is not None:
            decision[:] = self._decide(*locations.T.tolist())
        await call.perform(broadcast(comm, False, decision))
        sequence, self._name, reason, *ranks = decision.tolist()
        self.route = f"staged: {_REASONS[reason].format(*ranks)}" if reason else library
        return None if reason else int(sequence)

    def _decide(self, libraries: list[int], gpus: list[int]) -> tuple[int, ...]:
        if obstacle := self._obstacle(libraries, gpus):
            return 0, self._name, *obstacle
        self._gpus, self._sequence = gpus, self._sequence + 1
        return self._sequence - 1, self._name, 0, 0, 0

    def _obstacle(self, libraries: list[int], gpus: list[int]) -> tuple[int, int, int] | None:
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
        return None

    def library(self, invocation: Invocation) -> Any:
        """The library's communicator of the whole group. Call this on the worker's thread."""
        return self.worker.connect(self._name, range(self._comm.size), invocation.model.device)
