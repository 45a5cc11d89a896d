"""The collectives on picklable values, and the barrier, which carries none."""

from __future__ import annotations

from typing import Any

from coterie import _native
from coterie._arrays import checks, descriptors, pickles
from coterie._arrays.inputs import NDArray
from coterie._calls import raw
from coterie._calls.recipe import Aliasing, Blocks, Draft, Planner, Request, cached
from coterie._plans import barrier as barrier_plans
from coterie._plans import broadcast as broadcast_plans
from coterie._plans import pairwise


def barrier(planner: Planner) -> Request:
    return [(_barrier(planner), None, None)], None


def broadcast(planner: Planner, obj: object, root: object) -> Request:
    top = checks.rank(root, "root", planner.size)
    if planner.rank != top:
        return [(_spread(planner, "broadcast_object", top, 0), None, None)], None
    packed = pickles.pack(obj)
    return [(_broadcast_from(planner, packed.nbytes), packed, packed)], lambda _: obj


def scatter(planner: Planner, objs: Any, root: object) -> Request:
    top = checks.rank(root, "root", planner.size)
    if planner.rank != top:
        return [(_spread(planner, "scatter_object", top, 0), None, None)], None
    values = checks.by_rank(objs, "objs", planner.size)
    packed = [pickles.pack(value, f"objs[{i}]") for i, value in enumerate(values)]
    return [(_spread(planner, "scatter_object", top, planner.size), packed, None)], None


def gather(planner: Planner, obj: object, root: object) -> Request:
    top = checks.rank(root, "root", planner.size)
    recipe = raw.gathering(planner, "gather_object", f"root={top}", top, _settle_all)
    return [(recipe, [pickles.pack(obj)], None)], None


def all_gather(planner: Planner, obj: object, call: str = "all_gather_object") -> Request:
    recipe = raw.gathering(planner, call, "", None, _settle_all)
    return [(recipe, [pickles.pack(obj)], None)], None


def _settle_all(out: None, data: NDArray, blocks: Blocks, *_: object) -> list[Any]:
    return [pickles.unpack(data[offset : offset + size]) for offset, size in blocks]


def _settle_one(out: None, data: NDArray, *_: object) -> Any:
    return pickles.unpack(data)


@cached
def _barrier(planner: Planner) -> _native.Recipe:
    return Draft(planner, "barrier", plan=planner.plan(barrier_plans.barrier)).build()


@cached
def _broadcast_from(planner: Planner, size: int) -> _native.Recipe:
    draft = Draft(
        planner, "broadcast_object", f"root={planner.rank}", sent_forms=[descriptors.OBJECT]
    )
    draft.plan = planner.plan(broadcast_plans.tree, planner.rank)
    draft.in_sizes = draft.out_sizes = [size]
    draft.aliasing = Aliasing.LEAVES_ALONE
    return draft.build()


@cached
def _spread(planner: Planner, call: str, root: int, sent: int) -> _native.Recipe:
    algorithm = broadcast_plans.tree if call == "broadcast_object" else pairwise.scatter
    draft = Draft(planner, call, f"{root=}", plan=planner.plan(algorithm, root))
    draft.sent_forms, draft.in_sizes = [descriptors.OBJECT] * sent, [0] * sent
    draft.learned, draft.described, draft.settle = 1, True, _settle_one
    return draft.build()
