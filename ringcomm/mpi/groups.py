"""Groups: lists of ranks of the job, on which nothing communicates."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Self

from ringcomm.mpi import job
from ringcomm.mpi.constants import (
    ERR_GROUP,
    ERR_RANK,
    IDENT,
    PROC_NULL,
    SIMILAR,
    UNDEFINED,
    UNEQUAL,
)
from ringcomm.mpi.errors import MPIError, lacking
from ringcomm.mpi.handles import Handle

Ranges = Iterable[tuple[int, int, int]]
"""Each has a first rank, a last one and a stride."""


@lacking("Create_from_session_pset")
class Group(Handle[tuple[int, ...]]):
    _ERROR = ERR_GROUP

    @classmethod
    def _with(cls, members: Iterable[int]) -> Self:
        return cls._of(tuple([*members]))

    def Get_size(self) -> int:
        return len(self._open)

    def Get_rank(self) -> int:
        mine = job.world().rank
        return self._open.index(mine) if mine in self._open else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def _member(self, rank: int) -> int:
        if not 0 <= index(rank) < len(self._open):
            raise MPIError(ERR_RANK, f"there is no rank {rank} among {len(self._open)}")
        return self._open[rank]

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        members = job.world().members if group is None else group._open
        places = {member: rank for rank, member in enumerate(members)}
        ranks = range(self.size) if ranks is None else ranks
        return [n if n == PROC_NULL else places.get(self._member(n), UNDEFINED) for n in ranks]

    def Compare(self, group: "Group") -> int:
        mine, theirs = self._open, group._open
        return IDENT if mine == theirs else SIMILAR if {*mine} == {*theirs} else UNEQUAL

    def Dup(self) -> Self:
        return self._with(self._open)

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        return cls._with(dict.fromkeys(group1._open + group2._open))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        return cls._with(filter({*group2._open}.__contains__, group1._open))

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        unwanted = {*group2._open}
        return cls._with(member for member in group1._open if member not in unwanted)

    def Incl(self, ranks: Iterable[int]) -> Self:
        if len(members := [*map(self._member, ranks)]) != len({*members}):
            raise MPIError(ERR_RANK, "a rank is named twice")
        return self._with(members)

    def Excl(self, ranks: Iterable[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Ranges) -> Self:
        runs = (range(first, last + (1 if step > 0 else -1), step) for first, last, step in ranks)
        return self.Incl(rank for run in runs for rank in run)

    def Range_excl(self, ranks: Ranges) -> Self:
        return self.Difference(self, self.Range_incl(ranks))


Group._predefine("GROUP_NULL")
Group._predefine("GROUP_EMPTY", ())
