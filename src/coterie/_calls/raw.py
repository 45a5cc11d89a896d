"""Blocks of plain bytes, from which other calls are built. No recipe here depends on a length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from coterie import _native
from coterie._arrays.inputs import NDArray
from coterie._calls.recipe import Blocks, Draft, Part, Planner, cached
from coterie._plans import cost, pairwise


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
    return gathering(planner, "all_gather" if root is None else "gather", "", root), [block], out


def gather_plan(planner: Planner, root: int | None) -> _native.Plan:
    """That of a gather, or of an all_gather if there is no `root`."""
    if root is None:
        return planner.plan(cost.choose_all_gather(planner.topology))
    return planner.plan(pairwise.gather, root)


def _cut(out: NDArray | None, data: NDArray | None, blocks: Blocks, *_: object) -> Any:
    return out if data is None else [data[offset : offset + size] for offset, size in blocks]


@cached
def gathering(
    planner: Planner, call: str, arguments: str, root: int | None, settle: Callable[..., Any] = _cut
) -> _native.Recipe:
    """One block from each rank goes to `root`, or to all."""
    draft = Draft(planner, call, arguments, plan=gather_plan(planner, root), in_sizes=[0])
    if root in (None, planner.rank):
        draft.learned, draft.settle = planner.size, settle
    return draft.build()


@cached
def _all_to_all(planner: Planner) -> _native.Recipe:
    draft = Draft(planner, "all_to_all", plan=planner.plan(pairwise.all_to_all, False))
    draft.in_sizes, draft.learned, draft.settle = [0] * planner.size, planner.size, _cut
    return draft.build()
