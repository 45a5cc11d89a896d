"""Sparse rows as the plain arrays that the core takes, and their sums."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coterie._arrays import dtypes
from coterie._arrays.inputs import NDArray, Spec
from coterie._calls import ops
from coterie._native.sparse import Grouping

ROW = np.dtype(np.int64)

# Sent instead of a packed block, to say that a rank has too many entries. No block has one byte.
WITHHELD = np.zeros(1, np.uint8)

Hosts = tuple[tuple[int, ...], ...]


class Entries(NamedTuple):
    """Both arrays are contiguous, aligned and in native byte order."""

    rows: NDArray
    values: NDArray

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.values.nbytes

    def part(self, start: int, stop: int) -> Entries:
        return Entries(self.rows[start:stop], self.values[start:stop])


def in_words(table: Spec) -> str:
    return f"SparseRows of {table}"


def row_size(table: Spec) -> int:
    return table.dtype.itemsize * math.prod(table.shape[1:])


def empty_values(table: Spec, count: int) -> NDArray:
    return np.empty((count, *table.shape[1:]), table.dtype)


class Merger:
    """Merges entries a stretch at a time. `rows` has all the distinct ones, in order."""

    def __init__(self, table: Spec, given: Entries, grouping: Grouping | None = None) -> None:
        self._table, self._given = table, given
        self._grouping = Grouping([given.rows]) if grouping is None else grouping
        self._sum = ops.reduction("sum", table.name, 1)

    @functools.cached_property
    def rows(self) -> NDArray:
        return self._given.rows if self._grouping.was_merged() else self._grouping.rows()

    def packed(self) -> NDArray:
        """All of them as one block of bytes: the values, padding to 8 bytes, and the rows."""
        return self._grouping.packed(self._sum, self._given.values)

    def part(self, start: int, stop: int) -> Entries:
        """Entries that were merged already are not copied."""
        if self._grouping.was_merged():
            return self._given.part(start, stop)
        values = empty_values(self._table, stop - start)
        if values.size:
            first = int(self.rows[start])
            self._grouping.write_sums(self._sum, [self._given.values], [0], None, first, values)
        return Entries(self.rows[start:stop], values)

    def whole(self) -> Entries:
        return self.part(0, len(self.rows))

    def bounds(self, firsts: NDArray) -> list[int]:
        """Those of stretches that each begin at one of these rows, and together reach the end."""
        return [*np.searchsorted(self.rows, firsts).tolist(), len(self.rows)]


def unpacked(table: Spec, block: NDArray) -> Entries:
    """Views of a block from `Merger.packed`."""
    count = len(block) // (ROW.itemsize + row_size(table))
    values = np.ndarray((count, *table.shape[1:]), table.dtype, block)
    return Entries(np.ndarray(count, ROW, block, len(block) - count * ROW.itemsize), values)


def merge(table: Spec, given: Entries) -> Entries:
    return Merger(table, given).whole()


def reduce(
    table: Spec,
    op: str,
    hosts: Hosts,
    parts: Sequence[Entries],
    out: NDArray | None = None,
) -> Entries:
    """The reduction of each rank's merged entries, in the order of a dense one.

    It has the bits that the dense one gives with `zero` for a rank's missing rows.
    """
    ranks, paths = zip(*leaves(hosts), strict=True)
    ordered = [parts[rank] for rank in ranks]
    grouping = Grouping([part.rows for part in ordered])
    values = empty_values(table, len(grouping)) if out is None else out
    reduction = ops.reduction(op, table.name, len(parts))
    padding = zero(table) if len(parts) > 1 else None  # An addition makes all NaNs the same.
    grouping.write_sums(reduction, [part.values for part in ordered], paths, padding, 0, values)
    return Entries(grouping.rows(), values)


@functools.lru_cache(maxsize=64)
def leaves(hosts: Hosts) -> tuple[tuple[int, int], ...]:
    """Each rank, and the path to it in the tree by which reductions add."""
    return tuple((rank, h << 32 | i) for h, host in enumerate(hosts) for i, rank in enumerate(host))


def zero(table: Spec) -> NDArray:
    """The row that changes no sum. For floats that is -0, since -0 + 0 is +0."""
    row = np.zeros((1, *table.shape[1:]), table.dtype)
    if table.name == "bfloat16":
        row.view(dtypes.stand_in(table.name, 2)).fill(0x8000)
        return row
    return -row
