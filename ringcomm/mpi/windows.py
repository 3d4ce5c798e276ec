"""`Win.Allocate_shared`: memory that all the ranks of a host map."""

import os
from contextlib import nullcontext
from itertools import accumulate
from operator import index
from typing import Any, Self

import numpy as np

from ringcomm.mpi.buffers import buffer
from ringcomm.mpi.collectives import run
from ringcomm.mpi.communicators import COMM_SELF, Comm
from ringcomm.mpi.constants import ERR_COMM, ERR_WIN, PROC_NULL
from ringcomm.mpi.handles import Handle, MPIError, constant, lacking
from ringcomm.operations.object_collectives import all_gather_object
from ringcomm.support import memory


@lacking("""Create Allocate Create_dynamic Attach Detach Put Get Accumulate Get_accumulate Lock
    Unlock Fetch_and_op Compare_and_swap Rput Rget Raccumulate Rget_accumulate Start Complete Post
    Wait Test Get_group Get_attr Set_attr Delete_attr Create_keyval Get_name Set_name Get_info
    Call_errhandler Create_errhandler Get_errhandler Free_keyval .attrs .flavor .group .group_rank
    .group_size .info .model .name""")
class Win(Handle[tuple[Comm, list[tuple[buffer, int]]]]):
    """Its state is a communicator, and each rank's memory and unit of displacements."""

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
            raise MPIError(ERR_WIN, f"a window's size is negative: {sizes}")
        starts = [0, *accumulate(sizes)]
        with nullcontext() if own.rank else memory.create_shared_memory(starts[-1] or 1) as made:
            place = made and (memory.path_of(fd := made.fileno()), os.fstat(fd).st_ino)
            path, inode = run(all_gather_object(own, False, place))[0]
            if os.stat(path).st_ino != inode:
                raise OSError("ranks in different containers cannot share a window")
            with made or open(path, "r+b", buffering=0) as file:
                whole: Any = buffer(np.asarray(memory.Mapping(file.fileno(), starts[-1] or 1)))
                comm.Barrier()
        parts = [(whole[at : at + n], unit) for at, (n, unit) in zip(starts, asked, strict=False)]
        return cls._of((comm, parts))

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        comm, parts = self._open
        first = next((part for part in parts if len(part[0])), parts[0])
        return first if rank == PROC_NULL else parts[comm._open.peer(rank)]

    def tomemory(self) -> buffer:
        return self.Shared_query(self._open[0].rank)[0]

    def Fence(self, assertion: int = 0) -> None:
        self._open[0].Barrier()

    def Sync(self, *args: Any, **kwargs: Any) -> None:
        """With no exclusive locks, the shared lock on all ranks only has to order memory."""
        memory.full_barrier()

    Lock_all = Unlock_all = Flush = Flush_all = Flush_local = Flush_local_all = Sync
    Set_errhandler = Set_info = constant(None)


Win._predefine("WIN_NULL")
