"""The rounds in which ranks swap rows and entries."""

from __future__ import annotations

from collections.abc import Sequence

from coterie._arrays.inputs import NDArray, Spec
from coterie._calls import prepared
from coterie._calls.rounds import Rounds
from coterie._plans.planner import Planner
from coterie._sparse.entries import ROW, Entries


def swap_rows(planner: Planner, lists: Sequence[NDArray]) -> Rounds[list[NDArray]]:
    """List i goes to rank i, and one comes from each."""
    arrived = yield prepared.to_each(planner, lists)
    rows = [data.view(ROW) for data in arrived]
    rows[planner.rank] = lists[planner.rank]
    return rows


def swap_entries(planner: Planner, table: Spec, parts: Sequence[Entries]) -> Rounds[list[Entries]]:
    """The same with values."""
    arrived = []
    for arrays in zip(*parts, strict=True):
        arrived.append((yield prepared.to_each(planner, arrays)))
    pairs = zip(*arrived, strict=True)
    received = [_as_entries(table, rows.view(ROW), data) for rows, data in pairs]
    received[planner.rank] = parts[planner.rank]
    return received


def _as_entries(table: Spec, rows: NDArray, data: NDArray) -> Entries:
    return Entries(rows, data.view(table.dtype).reshape(len(rows), *table.shape[1:]))
