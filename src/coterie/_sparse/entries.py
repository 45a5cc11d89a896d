"""Sparse rows as the plain arrays that the core takes, and their sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coterie._calls import dtypes, ops
from coterie._calls.arrays import NDArray, Spec
from coterie._native.sparse import Grouping

ROW = np.dtype(np.int64)


class Entries(NamedTuple):
    """Both arrays are contiguous, aligned and in native byte order."""

    rows: NDArray
    values: NDArray

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.values.nbytes

    def part(self, start: int, stop: int) -> Entries:
        return Entries(self.rows[start:stop], self.values[start:stop])

    def cut(self, firsts: NDArray) -> list[Entries]:
        """Merged entries in parts, of which all but the first begin at one of these rows."""
        bounds = [0, *np.searchsorted(self.rows, firsts).tolist(), len(self.rows)]
        return list(map(self.part, bounds[:-1], bounds[1:]))


def in_words(table: Spec) -> str:
    return f"SparseRows of {table}"


def empty_values(table: Spec, count: int) -> NDArray:
    return np.empty((count, *table.shape[1:]), table.dtype)


def merge(table: Spec, entries: Entries) -> Entries:
    """Sorted and distinct. Entries that are so already are not copied."""
    grouping = Grouping([entries.rows])
    if grouping.was_merged():
        return entries
    values = empty_values(table, len(grouping))
    merge_into(table, grouping, entries, values)
    return Entries(grouping.rows(), values)


def merge_into(table: Spec, grouping: Grouping, entries: Entries, out: NDArray) -> None:
    grouping.write_sums(ops.reduction("sum", table.name, 1), [entries.values], [0], None, out)


def fold(
    table: Spec,
    op: str,
    hosts: Sequence[Sequence[int]],
    parts: Sequence[Entries],
    out: NDArray | None = None,
) -> Entries:
    """The reduction of each rank's merged entries, in the order of a dense one.

    It has the bits that the dense one gives with `zero` for a rank's missing rows.
    """
    ordered = [parts[rank] for host in hosts for rank in host]
    paths = [number << 32 | i for number, host in enumerate(hosts) for i in range(len(host))]
    grouping = Grouping([part.rows for part in ordered])
    values = empty_values(table, len(grouping)) if out is None else out
    reduction = ops.reduction(op, table.name, len(parts))
    padding = zero(table) if len(parts) > 1 else None  # An addition makes all NaNs the same.
    grouping.write_sums(reduction, [part.values for part in ordered], paths, padding, values)
    return Entries(grouping.rows(), values)


def zero(table: Spec) -> NDArray:
    """The row that changes no sum. For floats that is -0, since -0 + 0 is +0."""
    row = np.zeros((1, *table.shape[1:]), table.dtype)
    if table.name == "bfloat16":
        row.view(dtypes.stand_in(table.name, 2)).fill(0x8000)
        return row
    return -row
