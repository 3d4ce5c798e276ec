"""Groups: lists of ranks of the job, on which nothing communicates."""

from collections.abc import Iterable
from itertools import filterfalse
from operator import index
from typing import Any, Self

from ringcomm.mpi import constants, job
from ringcomm.mpi.constants import ERR_RANK, IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from ringcomm.mpi.handles import Handle, MPIError, getter, lacking


@lacking("Create_from_session_pset")
class Group(Handle[list[int]]):
    _ERROR = constants.ERR_GROUP
    Get_size, size = getter(lambda self: len(self._open))
    Get_rank, rank = getter(lambda self: self._places().get(job.world().rank, UNDEFINED))

    @classmethod
    def _with(cls, members: Iterable[int]) -> Self:
        return cls._of(list(members) or GROUP_EMPTY._state)

    def _places(self) -> dict[int, int]:
        return {member: rank for rank, member in enumerate(self._open)}

    def _member(self, rank: int) -> int:
        if not 0 <= index(rank) < len(self._open):
            raise MPIError(ERR_RANK, f"there is no rank {rank} among {len(self._open)}")
        return self._open[rank]

    def Translate_ranks(self, ranks: Any = None, group: "Group | None" = None) -> list[int]:
        places = (self._with(job.world().members) if group is None else group)._places()
        ranks = range(self.size) if ranks is None else ranks
        return [n if n == PROC_NULL else places.get(self._member(n), UNDEFINED) for n in ranks]

    def Compare(self, group: "Group") -> int:
        mine, theirs = self._open, group._open
        return IDENT if mine == theirs else SIMILAR if {*mine} == {*theirs} else UNEQUAL

    def Union(self, other: "Group") -> Self:
        return self._with(self._places() | other._places())

    def Intersection(self, other: "Group") -> Self:
        return self._with(filter(other._places().__contains__, self._open))

    def Difference(self, other: "Group") -> Self:
        return self._with(filterfalse(other._places().__contains__, self._open))

    def Incl(self, ranks: Iterable[int]) -> Self:
        if len(members := [*map(self._member, ranks)]) != len({*members}):
            raise MPIError(ERR_RANK, "a rank is named twice")
        return self._with(members)

    def Excl(self, ranks: Iterable[int]) -> Self:
        return self.Difference(self.Incl(ranks))

    def Range_incl(self, ranks: Iterable[Any]) -> Self:
        runs = (range(first, last + (1 if step > 0 else -1), step) for first, last, step in ranks)
        return self.Incl(rank for run in runs for rank in run)

    def Range_excl(self, ranks: Iterable[Any]) -> Self:
        return self.Difference(self.Range_incl(ranks))

    Dup, Intersect = lambda self: self._with(self._open), Intersection


Group._predefine("GROUP_NULL")
GROUP_EMPTY: Group = Group._predefine("GROUP_EMPTY", [])
