"""all_gather, gather, broadcast and send of SparseRows: one round, which carries packed entries."""

from __future__ import annotations

from typing import Any

from coterie._arrays import checks, descriptors
from coterie._arrays.inputs import NDArray
from coterie._calls.prepared import Prepared, Words, prepare
from coterie._plans.planner import Planner
from coterie._sparse.entries import Merger, in_words
from coterie._sparse.rows import SparseRows, refuse_out, take_apart, unpack


def all_gather(
    planner: Planner, x: SparseRows, axis: object, out: object, counted: object
) -> Prepared:
    return _gather(planner, x, None, axis, out, counted)


def gather(
    planner: Planner, x: SparseRows, root: object, axis: object, out: object, counted: object
) -> Prepared:
    return _gather(planner, x, checks.rank(root, "root", planner.size), axis, out, counted)


def broadcast(planner: Planner, x: SparseRows, root: object, out: object) -> Prepared:
    refuse_out(out)
    top = checks.rank(root, "root", planner.size)
    table, kind, given = take_apart(x)
    block = Merger(table, given).packed() if planner.rank == top else None
    return prepare(
        planner,
        "broadcast",
        x=block,
        root=top,
        out=block,
        descriptor=descriptors.encode(table, int(kind), sparse=True),
        raw=True,
        finish=lambda data: unpack(table, kind, data),
    )


def send(planner: Planner, x: SparseRows, **options: Any) -> Prepared:
    table, kind, given = take_apart(x)
    descriptor = descriptors.encode(table, int(kind), sparse=True)
    return prepare(
        planner, "send", x=Merger(table, given).packed(), descriptor=descriptor, **options
    )


def _gather(
    planner: Planner, x: SparseRows, root: int | None, axis: object, out: object, counted: object
) -> Prepared:
    refuse_out(out)
    if checks.integer(axis, "axis") != 0 or checks.flag(counted, "return_counts"):
        raise TypeError("SparseRows are gathered into a list, and take no axis or return_counts")
    table, kind, given = take_apart(x)
    arguments = in_words(table) + ("" if root is None else f", {root=}")

    def finish(arrived: list[NDArray] | None) -> list[SparseRows] | None:
        return None if arrived is None else [unpack(table, kind, p) for p in arrived]

    words = Words("all_gather" if root is None else "gather", arguments)
    options: dict[str, Any] = {"root": root or 0, "words": words, "raw": True, "finish": finish}
    return prepare(planner, f"{words.call}_object", obj=Merger(table, given).packed(), **options)
