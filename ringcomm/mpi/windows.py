"""`Win.Allocate_shared`: memory that all the ranks of a host map."""

import os
from itertools import accumulate
from operator import index
from typing import Any, NamedTuple, Self

import numpy as np

from ringcomm.mpi import constants
from ringcomm.mpi.collectives import run
from ringcomm.mpi.communicators import COMM_SELF, Comm
from ringcomm.mpi.constants import ERR_COMM, ERR_WIN, LOCK_EXCLUSIVE, LOCK_SHARED, PROC_NULL
from ringcomm.mpi.errors import MPIError, lacking
from ringcomm.mpi.handles import Handle
from ringcomm.mpi.memory import buffer
from ringcomm.operations.object_collectives import all_gather_object
from ringcomm.support import memory


class _Shared(NamedTuple):
    comm: Comm
    parts: list[tuple[buffer, int]]
    """Each rank's memory, and its unit of displacements."""
    file: Any
    """Rank `n`'s lock is the system's lock on byte `n` of it."""


@lacking("""Create Allocate Create_dynamic Attach Detach Put Get Accumulate Get_accumulate
    Fetch_and_op Compare_and_swap Rput Rget Raccumulate Rget_accumulate Start Complete Post Wait
    Test""")
class Win(Handle[_Shared]):
    _ERROR = ERR_WIN

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Any = None, comm: Comm = COMM_SELF
    ) -> Self:
        """The ranks' parts lie one after the other, in a file with no name that rank 0 makes."""
        own = (comm := Comm._of(comm._open.duplicate(comm._agree("Allocate_shared"))))._own
        if len({*own.topology.hosts}) > 1:
            raise MPIError(ERR_COMM, "only the ranks of one host share memory: use Split_type")
        asked = run(all_gather_object(own, False, (index(size), index(disp_unit))))
        if min(sizes := [size for size, _ in asked]) < 0:
            raise MPIError(constants.ERR_ARG, f"a window's size is negative: {sizes}")
        starts, place = [0, *accumulate(sizes)], None
        if not own.rank:
            file = os.fdopen(memory.create_shared_memory(starts[-1] or 1), "r+b", 0)
            place = f"/proc/{os.getpid()}/fd/{file.fileno()}", os.fstat(file.fileno()).st_ino
        path, inode = run(all_gather_object(own, False, place))[0]
        if own.rank:
            if os.stat(path).st_ino != inode:
                raise OSError("the ranks cannot share a window: their process ids are apart")
            file = os.fdopen(os.open(path, os.O_RDWR), "r+b", 0)
        whole = buffer(np.asarray(memory.Mapping(file.fileno(), starts[-1] or 1)))
        comm.Barrier()
        parts = [(whole[at : at + n], unit) for at, (n, unit) in zip(starts, asked, strict=False)]
        return cls._of(_Shared(comm, parts, file))  # type: ignore[arg-type]

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        comm, parts, _ = self._open
        if rank == PROC_NULL:
            return next((part for part in parts if part[0]), parts[0])
        return parts[comm._open.peer(rank)]

    def tomemory(self) -> buffer:
        return self.Shared_query(self._open.comm.rank)[0]

    def Get_attr(self, keyval: int) -> Any:
        mine, unit = self.Shared_query(self._open.comm.rank)
        known = {constants.WIN_BASE: mine.address, constants.WIN_SIZE: len(mine)}
        return unit if keyval == constants.WIN_DISP_UNIT else known.get(keyval)

    def Get_group(self) -> Any:
        return self._open.comm.group

    def Fence(self, assertion: int = 0) -> None:
        self._open.comm.Barrier()

    def Sync(self, rank: int = 0) -> None:
        memory.full_barrier()

    Flush = Flush_all = Flush_local = Flush_local_all = Sync

    def _lock(self, how: str, first: int = 0, count: int = 0) -> None:
        import fcntl  # Windows has none

        fcntl.lockf(self._open.file, getattr(fcntl, how), count, first)

    def Lock(self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        self._lock("LOCK_SH" if lock_type == LOCK_SHARED else "LOCK_EX", rank, 1)

    def Unlock(self, rank: int) -> None:
        self._lock("LOCK_UN", rank, 1)

    def Lock_all(self, assertion: int = 0) -> None:
        self._lock("LOCK_SH")

    def Unlock_all(self) -> None:
        self._lock("LOCK_UN")

    def Free(self) -> None:
        """The memory stays valid for as long as an array refers to it."""
        self.Fence()
        self._open.file.close()
        super().Free()


Win._predefine("WIN_NULL")
