"""Merged SparseRows as bytes: their number, the rows, and the values."""

from __future__ import annotations

import numpy as np

from coterie._arrays.inputs import Kind, NDArray, Spec
from coterie._sparse.entries import ROW, Entries, Merger, row_size
from coterie._sparse.rows import SparseRows, assemble

# Of the values and of the end, so that parcels can be used where they arrive, end to end.
_ALIGNMENT = 64


def pack(table: Spec, given: Entries) -> NDArray:
    merger = Merger(table, given)
    start, end = _extent(table, len(merger.rows))
    parcel = np.empty(_aligned(end), np.uint8)
    parcel[start - _ALIGNMENT : start] = parcel[end:] = 0
    parcel[: ROW.itemsize].view(ROW)[0] = len(merger.rows)
    rows, values = _entries(table, parcel)
    rows[:] = merger.rows
    merger.write(0, values)
    return parcel


def unpack(table: Spec, kind: Kind, parcel: NDArray) -> SparseRows:
    return assemble(table, kind, _entries(table, parcel))


def _entries(table: Spec, parcel: NDArray) -> Entries:
    count = int(parcel[: ROW.itemsize].view(np.uint64)[0])
    values = np.ndarray((count, *table.shape[1:]), table.dtype, parcel, _extent(table, count)[0])
    return Entries(np.ndarray(count, ROW, parcel, ROW.itemsize), values)


def _extent(table: Spec, count: int) -> tuple[int, int]:
    """Where the values start and end."""
    start = _aligned((count + 1) * ROW.itemsize)
    return start, start + count * row_size(table)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
