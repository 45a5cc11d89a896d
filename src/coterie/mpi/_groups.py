"""MPI.Group: some ranks of the world, in an order. It is local, and makes no calls."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

from coterie.mpi import _constants as c
from coterie.mpi._errors import MpiError, refuse_methods
from coterie.mpi._handles import PREDEFINED, Handle, Null, predefine


class _Members:
    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = tuple(ranks)  # As `coterie.Group.ranks` has them.


_NOBODY = _Members(())


def _world() -> Any:
    return PREDEFINED["COMM_WORLD"]


class Group(Handle):
    _null = Null("MPI_GROUP_NULL", c.ERR_GROUP)
    _state: Any

    @classmethod
    def _with(cls, ranks: Iterable[int]) -> Self:
        members = _Members(ranks)
        return cls._of(members if members.ranks else _NOBODY)

    @property
    def _ranks(self) -> tuple[int, ...]:
        ranks: tuple[int, ...] = self._state.ranks
        return ranks

    def Get_size(self) -> int:
        return len(self._ranks)

    def Get_rank(self) -> int:
        world = _world()
        return Group.Translate_ranks(world.Get_group(), [world.Get_rank()], self)[0]

    size, rank = property(Get_size), property(Get_rank)

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: Group | None = None
    ) -> list[int]:
        other = _world().Get_group() if group is None else group
        places = {rank: place for place, rank in enumerate(other._ranks)}
        return [
            rank if rank == c.PROC_NULL else places.get(self._member(rank), c.UNDEFINED)
            for rank in (range(self.size) if ranks is None else ranks)
        ]

    def _member(self, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise MpiError(c.ERR_RANK, f"a group of {self.size} has no rank {rank}")
        return self._ranks[rank]

    def Compare(self, group: Group) -> int:
        if self._ranks == group._ranks:
            return c.IDENT
        return c.SIMILAR if set(self._ranks) == set(group._ranks) else c.UNEQUAL

    def Dup(self) -> Self:
        return self._with(self._ranks)

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Self:
        return cls._with(dict.fromkeys(group1._ranks + group2._ranks))

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Self:
        return cls._with(filter(set(group2._ranks).__contains__, group1._ranks))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Self:
        left_out = set(group2._ranks)
        return cls._with(rank for rank in group1._ranks if rank not in left_out)

    def Incl(self, ranks: Sequence[int]) -> Self:
        members = [self._member(rank) for rank in ranks]
        if len(set(members)) < len(members):
            raise MpiError(c.ERR_RANK, f"a rank occurs twice in {ranks}")
        return self._with(members)

    def Excl(self, ranks: Sequence[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Sequence[tuple[int, int, int]]) -> Self:
        """Each range is (first, last, stride), and has its last."""
        ranges = [range(first, last + (1 if by > 0 else -1), by) for first, last, by in ranks]
        return self.Incl([rank for each in ranges for rank in each])

    def Range_excl(self, ranks: Sequence[tuple[int, int, int]]) -> Self:
        return self.Difference(self, self.Range_incl(ranks))

    def Free(self) -> None:
        """An empty result equals GROUP_EMPTY, and is freed like any other."""
        if not self:
            super().Free()
        if self is not GROUP_EMPTY:
            self._state = self._null

    def free(self) -> None:
        if self:
            self.Free()


refuse_methods(Group, "Create_from_session_pset", "use MPI.COMM_WORLD.Get_group()")
GROUP_NULL = predefine("GROUP_NULL", Group())
GROUP_EMPTY = predefine("GROUP_EMPTY", Group._of(_NOBODY))
