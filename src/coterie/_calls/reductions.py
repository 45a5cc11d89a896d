"""all_reduce, all_reduce_many, reduce, reduce_scatter and scan."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from coterie import _native
from coterie._calls import checks, ops
from coterie._calls.arrays import Input, NDArray, Output, Spec, wrap
from coterie._calls.recipe import Aliasing, Draft, Part, Planner, Request, cached
from coterie._plans import all_reduce as all_reduce_plans
from coterie._plans import cost
from coterie._plans import reduce as reduce_plans
from coterie._plans import reduce_scatter as reduce_scatter_plans
from coterie._plans import scan as scan_plans

# Above this, packing an array with others would cost more than the messages that it saves.
_LARGEST_FUSED = 64 * 1024
_CACHE_LINE = 64


def all_reduce(planner: Planner, x: object, op: object, out: object) -> Request:
    source = Input.of(x)
    recipe = _all_reduce(planner, source.spec, ops.op_name(op))
    return with_result(recipe, source, out, source.spec)


def reduce(planner: Planner, x: object, op: object, root: object, out: object) -> Request:
    source, top = Input.of(x), checks.rank(root, "root", planner.size)
    recipe = _reduce(planner, source.spec, ops.op_name(op), top)
    return with_result(recipe, source, out, source.spec, gets_it=planner.rank == top)


def scan(planner: Planner, x: object, op: object, exclusive: object, out: object) -> Request:
    source, excludes = Input.of(x), checks.flag(exclusive, "exclusive")
    recipe = scan_recipe(planner, source.spec, ops.op_name(op), excludes)
    return with_result(recipe, source, out, source.spec, gets_it=planner.rank > 0 or not excludes)


def reduce_scatter(planner: Planner, x: object, op: object, counts: object, out: object) -> Request:
    source = Input.of(x)
    rows = checks.blocks("reduce_scatter", counts, planner.size, source.spec.shape)
    recipe = reduce_scatter_recipe(planner, source.spec, ops.op_name(op), rows)
    result = source.spec.shaped(rows[planner.rank], *source.spec.shape[1:])
    return with_result(recipe, source, out, result)


def with_result(
    recipe: _native.Recipe, source: Input, out: object, result: Spec, gets_it: bool = True
) -> Request:
    """The request for a call whose result's type is known. `out` is checked on every rank."""
    target = None if out is None else Output(out).expect(result)
    if not gets_it:
        return [(recipe, source.dense(), None)], None
    if target is None:
        return [(recipe, source.dense(), None)], source.wrapper()
    return [(recipe, source.dense(), target.dense())], target.finisher()


def all_reduce_many(planner: Planner, xs: Any, op: object, out: Any) -> Request:
    """Small arrays of one dtype are packed into one. All parts run as a single call."""
    check_lists(xs, out)
    name = ops.op_name(op)
    sources = [Input.of(x, f"xs[{i}]") for i, x in enumerate(xs)]
    targets = None
    if out is not None:
        targets = [Output(out[i], f"out[{i}]").expect(x.spec) for i, x in enumerate(sources)]
    arguments = f"[{', '.join(str(source.spec) for source in sources)}], op={name}"

    packs: dict[str | int, list[int]] = {}
    for i, source in enumerate(sources):
        alone = source.view.nbytes > _LARGEST_FUSED
        packs.setdefault(i if alone else source.spec.name, []).append(i)
    parts: list[Part] = []
    for key, members in packs.items():
        spec = sources[members[0]].spec
        if isinstance(key, int):
            data, into = sources[key].dense(), targets[key].dense() if targets else None
        else:
            flat = [sources[i].dense().reshape(-1).view(spec.dtype) for i in members]
            data = into = np.concatenate(flat)
        parts.append(
            (_part_of_many(planner, spec.shaped(*data.shape), name, arguments), data, into)
        )
    if not parts:
        nothing = Spec("float32", np.dtype("float32"), (0,))
        parts.append((_part_of_many(planner, nothing, "sum", arguments), None, None))

    def finish(*totals: NDArray) -> list[Any]:
        results: list[Any] = [None] * len(sources)
        for members, total in zip(packs.values(), totals, strict=False):
            start = 0
            for i in members:
                view, spec, kind = sources[i]
                result = total
                if total.shape != spec.shape or len(members) > 1:
                    result = total[start : start + view.size].reshape(spec.shape)
                start += view.size
                if targets:
                    results[i] = targets[i].take(result)
                else:
                    results[i] = wrap(result.view(spec.dtype), spec.name, kind)
        return results

    return _untangled(parts), finish


def check_lists(xs: object, out: object) -> None:
    """Those of all_reduce_many."""
    if not isinstance(xs, list | tuple):
        raise TypeError(f"xs must be a list of arrays, not {type(xs).__name__}")
    if out is None:
        return
    if not isinstance(out, list | tuple):
        raise TypeError(f"out must be a list of arrays, not {type(out).__name__}")
    if len(out) != len(xs):
        raise ValueError(f"out has {len(out)} arrays, but xs has {len(xs)}")


def _untangled(parts: list[Part]) -> list[Part]:
    """With copies for inputs if parts share memory, as one would then read another's result."""
    spans = sorted(
        (start := array.__array_interface__["data"][0], start + array.nbytes, i)
        for i, (_, *arrays) in enumerate(parts)
        for array in arrays
        if isinstance(array, np.ndarray)
    )
    ends = itertools.accumulate(((end, i) for _, end, i in spans), max)
    if any(
        start < end and i != j for (end, i), (start, _, j) in zip(ends, spans[1:], strict=False)
    ):
        return [(recipe, np.array(data), into) for recipe, data, into in parts]
    return parts


def all_reduce_draft(planner: Planner, spec: Spec, op: str, call: str, arguments: str) -> Draft:
    algorithm = cost.choose_all_reduce(planner.topology, spec.nbytes)
    draft = _draft(planner, spec, op, call, arguments)
    draft.plan = planner.plan(algorithm)
    if algorithm is all_reduce_plans.slices:
        draft.in_sizes = draft.out_sizes = _slices(spec, planner.size)
    if planner.topology.is_shared_memory and planner.size > 1:
        draft.shared_plan = planner.plan(all_reduce_plans.shared_slices)
        draft.shared_sizes = _slices(spec, planner.size)
    return draft


def reduce_recipe(planner: Planner, spec: Spec, op: str, root: int | None) -> _native.Recipe:
    """That of a reduce, or of an all_reduce if there is no `root`."""
    return _all_reduce(planner, spec, op) if root is None else _reduce(planner, spec, op, root)


@cached
def _all_reduce(planner: Planner, spec: Spec, op: str) -> _native.Recipe:
    return all_reduce_draft(planner, spec, op, "all_reduce", f"{spec}, op={op}").build()


@cached
def _part_of_many(planner: Planner, spec: Spec, op: str, arguments: str) -> _native.Recipe:
    return all_reduce_draft(planner, spec, op, "all_reduce_many", arguments).build()


@cached
def _reduce(planner: Planner, spec: Spec, op: str, root: int) -> _native.Recipe:
    algorithm = cost.choose_reduce(planner.topology, spec.nbytes)
    draft = _draft(planner, spec, op, "reduce", f"{spec}, op={op}, root={root}")
    draft.plan = planner.plan(algorithm, root)
    if algorithm is reduce_plans.slices:
        draft.in_sizes = draft.out_sizes = _slices(spec, planner.size)
    if planner.rank != root:
        draft.result = None
    return draft.build()


@cached
def scan_recipe(planner: Planner, spec: Spec, op: str, exclusive: bool) -> _native.Recipe:
    draft = _draft(planner, spec, op, "scan", f"{spec}, op={op}, exclusive={exclusive}")
    draft.plan = planner.plan(scan_plans.chain, exclusive)
    if exclusive and planner.rank == 0:
        draft.result = None
    return draft.build()


@cached
def reduce_scatter_recipe(
    planner: Planner, spec: Spec, op: str, rows: tuple[int, ...]
) -> _native.Recipe:
    draft = _draft(planner, spec, op, "reduce_scatter", f"{spec}, op={op}, counts={list(rows)}")
    draft.plan = planner.plan(reduce_scatter_plans.direct)
    draft.aliasing = Aliasing.NEEDS_COPY
    row_size = spec.dtype.itemsize * math.prod(spec.shape[1:])
    draft.in_sizes = [count * row_size for count in rows]
    draft.out_sizes = [draft.in_sizes[planner.rank]]
    draft.result = (rows[planner.rank], *spec.shape[1:]), spec.dtype
    return draft.build()


def _draft(planner: Planner, spec: Spec, op: str, call: str, arguments: str) -> Draft:
    return Draft(
        planner,
        call,
        arguments,
        reduction=ops.reduction(op, spec.name, planner.size),
        aliasing=Aliasing.OVERWRITES,
        in_sizes=[spec.nbytes],
        out_sizes=[spec.nbytes],
        result=(spec.shape, spec.dtype),
    )


def _slices(spec: Spec, count: int) -> list[int]:
    """The bytes in each of `count` even slices, cut between cache lines."""
    each = -(-spec.nbytes // (count * _CACHE_LINE)) * _CACHE_LINE
    return [max(0, min(each, spec.nbytes - i * each)) for i in range(count)]
