"""all_gather, gather, broadcast and send of SparseRows: one round, which carries a parcel."""

from __future__ import annotations

from coterie._arrays import checks, descriptors
from coterie._arrays.descriptors import Expectation
from coterie._arrays.inputs import NDArray
from coterie._calls import messages, raw
from coterie._calls.recipe import Aliasing, Draft, Planner, Request
from coterie._plans import broadcast as broadcast_plans
from coterie._sparse import parcels
from coterie._sparse.entries import in_words
from coterie._sparse.rows import SparseRows, refuse_out, take_apart


def all_gather(
    planner: Planner, x: SparseRows, axis: object, out: object, counted: object
) -> Request:
    return _gather(planner, x, None, axis, out, counted)


def gather(
    planner: Planner, x: SparseRows, root: object, axis: object, out: object, counted: object
) -> Request:
    return _gather(planner, x, checks.rank(root, "root", planner.size), axis, out, counted)


def broadcast(planner: Planner, x: SparseRows, root: object, out: object) -> Request:
    refuse_out(out)
    top = checks.rank(root, "root", planner.size)
    table, kind, given = take_apart(x)
    draft = Draft(planner, "broadcast", f"{in_words(table)}, root={top}", agreed=f"root={top}")
    draft.known, draft.plan = in_words(table), planner.plan(broadcast_plans.tree, top)
    if planner.rank != top:
        expectation = Expectation(unpack=lambda _, parcel: parcels.unpack(table, kind, parcel))
        return [(expectation.apply(draft).build(), None, None)], None
    parcel = parcels.pack(table, given)
    draft.sent_forms = [descriptors.encode(table, int(kind), descriptors.SPARSE)]
    draft.in_sizes = draft.out_sizes = [parcel.nbytes]
    draft.aliasing = Aliasing.LEAVES_ALONE
    return [(draft.build(), parcel, parcel)], lambda _: parcels.unpack(table, kind, parcel)


def send(planner: Planner, x: SparseRows, dst: object, tag: object) -> Request:
    table, kind, given = take_apart(x)
    peer, number = checks.rank(dst, "dst", planner.size), checks.tag(tag)
    recipe = messages.send_recipe(
        planner, descriptors.encode(table, int(kind), descriptors.SPARSE), peer, number
    )
    return [(recipe, parcels.pack(table, given), None)], None


def _gather(
    planner: Planner, x: SparseRows, root: int | None, axis: object, out: object, counted: object
) -> Request:
    refuse_out(out)
    if checks.integer(axis, "axis") != 0 or checks.flag(counted, "return_counts"):
        raise TypeError("SparseRows are gathered into a list, and take no axis or return_counts")
    table, kind, given = take_apart(x)
    arguments = in_words(table) + ("" if root is None else f", {root=}")

    def finish(arrived: list[NDArray] | None) -> list[SparseRows] | None:
        return None if arrived is None else [parcels.unpack(table, kind, p) for p in arrived]

    recipe = raw.gathering(planner, "all_gather" if root is None else "gather", arguments, root)
    return [(recipe, [parcels.pack(table, given)], None)], finish
