"""Merged SparseRows as bytes: their number, the rows, and the values."""

from __future__ import annotations

import math

import numpy as np

from coterie._calls.arrays import Kind, NDArray, Spec
from coterie._native.sparse import Grouping
from coterie._sparse.entries import ROW, Entries, merge_into
from coterie._sparse.rows import SparseRows, assemble

# Of the values and of the end, so that parcels can be used where they arrive, end to end.
_ALIGNMENT = 64


def pack(table: Spec, given: Entries) -> NDArray:
    grouping = Grouping([given.rows])
    start, end = _extent(table, len(grouping))
    parcel = np.empty(_aligned(end), np.uint8)
    parcel[start - _ALIGNMENT : start] = parcel[end:] = 0
    parcel[: ROW.itemsize].view(ROW)[0] = len(grouping)
    rows, values = _entries(table, parcel)
    rows[:] = grouping.rows()
    merge_into(table, grouping, given, values)
    return parcel


def unpack(table: Spec, kind: Kind, parcel: NDArray) -> SparseRows:
    return assemble(table, kind, _entries(table, parcel))


def _entries(table: Spec, parcel: NDArray) -> Entries:
    count = int(parcel[: ROW.itemsize].view(ROW)[0])
    values = np.ndarray((count, *table.shape[1:]), table.dtype, parcel, _extent(table, count)[0])
    return Entries(np.ndarray(count, ROW, parcel, ROW.itemsize), values)


def _extent(table: Spec, count: int) -> tuple[int, int]:
    """Where the values start and end."""
    start = _aligned((count + 1) * ROW.itemsize)
    return start, start + count * math.prod(table.shape[1:]) * table.dtype.itemsize


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
