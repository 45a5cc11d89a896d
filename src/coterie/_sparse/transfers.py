"""The rounds that sparse calls are made of. Their recipes don't depend on any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie import _native
from coterie._calls.arrays import NDArray, Spec
from coterie._calls.recipe import Blocks, Draft, Part, Planner, cached
from coterie._plans import cost, pairwise
from coterie._rounds import Rounds
from coterie._sparse.entries import ROW, Entries

# Sent with no values, to say that a rank has too many entries for this round.
WITHHELD = np.array([-1], ROW)


def are_withheld(rows: NDArray) -> bool:
    return len(rows) == 1 and bool(rows[0] < 0)


def refuse_out(out: object) -> None:
    if out is not None:
        raise TypeError(
            "a call on SparseRows takes no out=, as it finds out how many rows it gives"
        )


@cached
def lead(planner: Planner, call: str, arguments: str) -> _native.Recipe:
    return Draft(planner, call, arguments).build()


def to_each(planner: Planner, blocks: Sequence[NDArray], out: NDArray | None = None) -> Part:
    """Block i goes to rank i. The result has the bytes from each rank, and none from this one.

    If there is an `out`, they fill it instead, around this rank's own, which must be in place.
    """
    sent = list(blocks)
    if out is None:
        sent[planner.rank] = sent[planner.rank][:0]
    return _all_to_all(planner), sent, out


def to_all(
    planner: Planner, block: NDArray, root: int | None = None, out: NDArray | None = None
) -> Part:
    """The result has the bytes from each rank, unless they fill `out`, or there is another `root`.

    A block that is in its place in `out` is not copied.
    """
    return gathering(planner, root), [block], out


def swap_rows(planner: Planner, lists: Sequence[NDArray]) -> Rounds[list[NDArray]]:
    """List i goes to rank i, and one comes from each."""
    arrived = yield [to_each(planner, lists)], None
    rows = [data.view(ROW) for data in arrived]
    rows[planner.rank] = lists[planner.rank]
    return rows


def swap_entries(planner: Planner, table: Spec, parts: Sequence[Entries]) -> Rounds[list[Entries]]:
    """The same with values."""
    sent = [to_each(planner, arrays) for arrays in zip(*parts, strict=True)]
    arrived = yield sent, lambda rows, values: zip(rows, values, strict=True)
    received = [_as_entries(table, rows.view(ROW), data) for rows, data in arrived]
    received[planner.rank] = parts[planner.rank]
    return received


def _as_entries(table: Spec, rows: NDArray, data: NDArray) -> Entries:
    count = 0 if are_withheld(rows) else len(rows)
    return Entries(rows, data.view(table.dtype).reshape(count, *table.shape[1:]))


def _blocks(out: NDArray | None, data: NDArray | None, blocks: Blocks, *_: object) -> Any:
    return out if data is None else [data[offset : offset + size] for offset, size in blocks]


@cached
def _all_to_all(planner: Planner) -> _native.Recipe:
    draft = Draft(planner, "all_to_all", plan=planner.plan(pairwise.all_to_all, False))
    draft.in_sizes, draft.learned, draft.settle = [0] * planner.size, planner.size, _blocks
    return draft.build()


@cached
def gathering(planner: Planner, root: int | None, arguments: str = "") -> _native.Recipe:
    draft = Draft(planner, "all_gather" if root is None else "gather", arguments, in_sizes=[0])
    if root is None:
        draft.plan = planner.plan(cost.choose_all_gather(planner.topology))
    else:
        draft.plan = planner.plan(pairwise.gather, root)
    if root in (None, planner.rank):
        draft.learned, draft.settle = planner.size, _blocks
    return draft.build()
