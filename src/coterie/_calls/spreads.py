"""broadcast, scatter and shift: calls that give each rank one array that describes itself."""

from __future__ import annotations

from coterie import _native
from coterie._arrays import checks, descriptors
from coterie._arrays.descriptors import Expectation
from coterie._arrays.inputs import Input, Kind, Output, Spec
from coterie._calls import numbers
from coterie._calls.recipe import Aliasing, Draft, Planner, Request, cached
from coterie._calls.reductions import with_result
from coterie._plans import broadcast as broadcast_plans
from coterie._plans import pairwise


def broadcast(
    planner: Planner,
    x: object,
    root: object,
    out: object,
    unpack: descriptors.Unpack = descriptors.unpack,
) -> Request:
    """`unpack` is for a rank that passes no array, and so takes whatever the root has."""
    top = checked_root(planner, x, root)
    source = None if x is None else Input.of(x)
    if source is not None and planner.rank == top:
        recipe = _broadcast_from(planner, source.spec, source.kind, _flags(x))
        return with_result(recipe, source, out, source.spec)
    target = None if out is None else Output(out)
    if source is not None and target is not None:
        target.expect(source.spec)
    expectation = Expectation.of(source, target, unpack)
    recipe = _broadcast_to(planner, source and source.spec, top, expectation, _flags(x))
    return _request(recipe, None, target)


def scatter(planner: Planner, x: object, root: object, counts: object, out: object) -> Request:
    top = checked_root(planner, x, root)
    source = None if x is None else Input.of(x)
    rows = checks.blocks("scatter", counts, planner.size, source and source.spec.shape)
    target = None if out is None else Output(out)
    expectation = Expectation.of(source, target)
    if source is not None and target is None and expectation.spec is not None:
        guess = source.spec.shaped(rows[planner.rank], *source.spec.shape[1:])
        expectation = expectation._replace(spec=guess)
    if source is None or planner.rank != top:
        recipe = _scatter(
            planner, source and source.spec, Kind.NUMPY, top, (), expectation, _flags(x)
        )
        return _request(recipe, None, target)
    recipe = _scatter(planner, source.spec, source.kind, top, rows, expectation, _flags(x))
    return _request(recipe, source, target)


def shift(planner: Planner, x: object, by: object, periodic: object, out: object) -> Request:
    step, wraps = checks.integer(by, "by"), checks.flag(periodic, "periodic")
    sends = pairwise.shifted(planner.rank, step, planner.size, wraps)
    source = None if x is None and not sends else Input.of(x)
    target = None if out is None else Output(out)
    expectation = None
    if pairwise.shifted(planner.rank, -step, planner.size, wraps):
        expectation = Expectation.of(source, target)
    spec, kind = (None, Kind.NUMPY) if source is None else (source.spec, source.kind)
    recipe = _shift(planner, spec, kind, step, wraps, expectation)
    return _request(recipe, source, None if expectation is None else target)


def checked_root(planner: Planner, x: object, root: object) -> int:
    top = checks.rank(root, "root", planner.size)
    if x is None and planner.rank == top:
        raise TypeError(f"x is None on rank {top}, the root, which is the one that must give it")
    return top


def _request(recipe: _native.Recipe, source: Input | None, target: Output | None) -> Request:
    data = None if source is None else source.dense()
    if target is None:
        return [(recipe, data, None)], None
    return [(recipe, data, target.dense())], target.finisher()


def _flags(x: object) -> int:
    """Python's numbers have no dtype that must agree, unless some rank passes an array."""
    return numbers.NUMBERS if x is None or isinstance(x, numbers.TYPES) else 0


def _rooted(planner: Planner, call: str, spec: Spec | None, root: int, flags: int) -> Draft:
    draft = Draft(planner, call, f"{spec}, root={root}", agreed=f"root={root}", number_flags=flags)
    draft.known = None if spec is None else str(spec)
    return draft


@cached
def _broadcast_from(planner: Planner, spec: Spec, kind: Kind, flags: int) -> _native.Recipe:
    draft = _rooted(planner, "broadcast", spec, planner.rank, flags)
    draft.plan = planner.plan(broadcast_plans.tree, planner.rank)
    draft.aliasing = Aliasing.LEAVES_ALONE
    draft.sent_forms = [descriptors.encode(spec, kind)]
    draft.in_sizes = draft.out_sizes = [spec.nbytes]
    draft.result = spec.shape, spec.dtype
    return draft.build()


@cached
def _broadcast_to(
    planner: Planner, spec: Spec | None, root: int, expectation: Expectation, flags: int
) -> _native.Recipe:
    draft = _rooted(planner, "broadcast", spec, root, flags)
    draft.plan = planner.plan(broadcast_plans.tree, root)
    return expectation.apply(draft).build()


@cached
def _scatter(
    planner: Planner,
    spec: Spec | None,
    kind: Kind,
    root: int,
    rows: tuple[int, ...],
    expectation: Expectation,
    flags: int,
) -> _native.Recipe:
    draft = _rooted(planner, "scatter", spec, root, flags)
    draft.plan = planner.plan(pairwise.scatter, root)
    if spec is not None:
        blocks = [spec.shaped(count, *spec.shape[1:]) for count in rows]
        draft.sent_forms = [descriptors.encode(block, kind) for block in blocks]
        draft.in_sizes = [block.nbytes for block in blocks]
    return expectation.apply(draft).build()


@cached
def _shift(
    planner: Planner,
    spec: Spec | None,
    kind: Kind,
    by: int,
    periodic: bool,
    expectation: Expectation | None,
) -> _native.Recipe:
    options = f"by={by}, periodic={periodic}"
    draft = Draft(planner, "shift", f"{spec}, {options}", agreed=options)
    draft.plan = planner.plan(pairwise.shift, by, periodic)
    if spec is not None:
        draft.sent_forms, draft.in_sizes = [descriptors.encode(spec, kind)], [spec.nbytes]
    return (draft if expectation is None else expectation.apply(draft)).build()
