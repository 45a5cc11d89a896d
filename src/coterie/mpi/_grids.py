"""Cartesian grids: their arithmetic, and the collectives among neighbours."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from coterie._arrays.inputs import NDArray
from coterie.mpi import _constants as c
from coterie.mpi._buffers import pack, unpack
from coterie.mpi._context import Context
from coterie.mpi._errors import FAILURES, MpiError
from coterie.mpi._moves import misfit
from coterie.mpi._requests import Request, started


class Grid(NamedTuple):
    """The last axis varies fastest."""

    dims: tuple[int, ...]
    periods: tuple[int, ...]

    @classmethod
    def of(cls, dims: Sequence[int], periods: Any, size: int) -> Grid:
        lengths = tuple(map(operator.index, dims))
        if periods is None or isinstance(periods, bool):
            periods = [periods] * len(lengths)
        if len(periods) != len(lengths):
            raise ValueError(f"expecting {len(lengths)} periods, and got {len(periods)}")
        if min(lengths, default=1) < 1 or math.prod(lengths) > size:
            raise MpiError(c.ERR_DIMS, f"a grid of {list(lengths)} doesn't fit {size} ranks")
        return cls(lengths, tuple(int(bool(each)) for each in periods))

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def coords(self, rank: int) -> list[int]:
        if not 0 <= rank < self.size:
            raise MpiError(c.ERR_RANK, f"a grid of {self.size} has no rank {rank}")
        return [int(rank) // math.prod(self.dims[i + 1 :]) % n for i, n in enumerate(self.dims)]

    def rank(self, coords: Sequence[int]) -> int:
        """PROC_NULL if they are beyond a wall."""
        if len(coords) != len(self.dims):
            raise ValueError(f"expecting {len(self.dims)} coordinates, and got {len(coords)}")
        rank = 0
        for at, length, wraps in zip(coords, self.dims, self.periods, strict=True):
            if not wraps and not 0 <= at < length:
                return c.PROC_NULL
            rank = rank * length + operator.index(at) % length
        return rank

    def shift(self, rank: int, axis: int, by: int) -> tuple[int, int]:
        """The source and the destination."""
        if not 0 <= axis < len(self.dims):
            raise MpiError(c.ERR_DIMS, f"a grid of {len(self.dims)} axes has no direction {axis}")
        source, dest = self.coords(rank), self.coords(rank)
        source[axis] -= by
        dest[axis] += by
        return self.rank(source), self.rank(dest)

    def neighbours(self, rank: int) -> list[int]:
        """Along each axis, the one before and then the one after."""
        return [each for axis in range(len(self.dims)) for each in self.shift(rank, axis, 1)]


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fills in the zeros of `dims` with lengths that are as equal as can be, the longest first."""
    given = [operator.index(each) for each in dims] if isinstance(dims, Iterable) else [0] * dims
    fixed, free = math.prod(filter(None, given)), given.count(0)
    if nnodes < 1 or min(given, default=0) < 0 or nnodes % fixed or (not free and nnodes != fixed):
        raise MpiError(c.ERR_DIMS, f"no grid of {nnodes} ranks has the lengths {given}")
    found = iter(_factors(int(nnodes) // fixed, free) if free else ())
    return [length or next(found) for length in given]


@functools.cache
def _factors(number: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return (number,)
    divisors = (each for each in range(1, math.isqrt(number) + 1) if number % each == 0)
    choices = (sorted([each, *_factors(number // each, count - 1)])[::-1] for each in divisors)
    return tuple(min(choices))


def routes(context: Context) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """For each neighbour, the blocks that go to it and those that come from it, in their order.

    One rank can be a neighbour twice. What it sends backwards is what arrives from ahead.
    """
    going: dict[int, list[int]] = {}
    for index, rank in enumerate(context.grid.neighbours(context.rank)):
        if rank != c.PROC_NULL:
            going.setdefault(rank, []).append(index)
    return going, {rank: sorted(each, key=lambda i: i ^ 1) for rank, each in going.items()}


def exchange(
    context: Context, sent: Sequence[NDArray], rooms: Sequence[NDArray], background: bool
) -> Request | None:
    """Both sequences have a view of bytes for each neighbour."""
    going, coming = routes(context)

    def place(arrived: dict[int, NDArray], _: object) -> None:
        for rank, indices in coming.items():
            views = [rooms[index] for index in indices]
            if (room := sum(view.size for view in views)) != arrived[rank].size:
                raise misfit(context, rank, arrived[rank].size, room)
            unpack(arrived[rank], views)

    blocks = {rank: pack([sent[index] for index in indices]) for rank, indices in going.items()}
    try:
        result = context.group.exchange(blocks, list(coming), async_op=background)
    except FAILURES as error:
        raise context.failure(error) from error
    if background:
        return started(context, result, place)
    place(result, None)
    return None
