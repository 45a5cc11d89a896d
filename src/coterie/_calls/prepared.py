"""Calls that Python has prepared, for a native method or a round to make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coterie._arrays.inputs import Input, NDArray
from coterie._native import Prepared as Prepared
from coterie._native import prepare as prepare
from coterie._plans.planner import Planner

NOTHING = np.empty(0, np.uint8)


class Words(NamedTuple):
    """What a call is to the other ranks and in errors, if that is not what it is made of."""

    call: str
    arguments: str
    agreed: str | None = None  # What all ranks must pass alike, if that is less than `arguments`.


def to_each(planner: Planner, blocks: Sequence[NDArray], out: NDArray | None = None) -> Prepared:
    """Block i goes to rank i. The result has the bytes from each rank, and none from this one.

    If there is an `out`, they fill it instead, around this rank's own, which must be in place.
    """
    sent = list(blocks)
    if out is None:
        sent[planner.rank] = NOTHING
    return prepare(planner, "all_to_all_object", objs=sent, out=out, raw=True)


def to_all(
    planner: Planner, block: NDArray, root: int | None = None, out: NDArray | None = None
) -> Prepared:
    """The result has the bytes from each rank, unless they fill `out`, or there is another `root`.

    A block that is in its place in `out` is not copied.
    """
    call = "all_gather_object" if root is None else "gather_object"
    return prepare(planner, call, obj=block, root=root or 0, out=out, raw=True)


def reduction(
    planner: Planner, x: Input, op: str, root: int | None = None, out: Input | None = None
) -> Prepared:
    """A reduce, or an all_reduce if there is no `root`."""
    call = "all_reduce" if root is None else "reduce"
    return prepare(planner, call, x=x, op=op, root=root or 0, out=out)
