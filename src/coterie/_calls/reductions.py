"""all_reduce, all_reduce_many, reduce, reduce_scatter and scan."""

from __future__ import annotations

import functools
import itertools
import marshal
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from coterie import _native
from coterie._arrays import checks
from coterie._arrays.inputs import Input, NDArray, Output, Spec
from coterie._calls import exact, numbers, ops
from coterie._calls.numbers import Numbers
from coterie._calls.recipe import Aliasing, Draft, Part, Planner, Request, cached
from coterie._plans import all_reduce as all_reduce_plans
from coterie._plans import cost
from coterie._plans import reduce as reduce_plans
from coterie._plans import reduce_scatter as reduce_scatter_plans
from coterie._plans import scan as scan_plans

# Above this, packing an array with others would cost more than the messages that it saves.
_LARGEST_FUSED = 64 * 1024
_CACHE_LINE = 64
_SCALARS = frozenset({bool, int, float})


def all_reduce(planner: Planner, x: Any, op: object, out: object) -> Request:
    kind: Any = type(x)
    if kind in _SCALARS and out is None and type(op) is str:
        # What `_request` does, with all that doesn't depend on the value worked out beforehand.
        recipe, dtype, most, exact_recipe, finish = _for_scalars(planner, kind, op)
        if kind is float or -most <= x <= most:
            share = np.frombuffer(marshal.dumps([x]), numbers.BYTES)
            return ((recipe, np.array(x, dtype), None), (exact_recipe, [share], None)), finish
    name = ops.op_name(op)
    given = exact.read(x, name)
    return _request(planner, given, name, out, lambda spec: _all_reduce(planner, spec, name))


def reduce(planner: Planner, x: object, op: object, root: object, out: object) -> Request:
    name, top = ops.op_name(op), checks.rank(root, "root", planner.size)
    recipe = functools.partial(_reduce, planner, op=name, root=top)
    return _request(planner, exact.read(x, name), name, out, recipe, gets_it=planner.rank == top)


def scan(planner: Planner, x: object, op: object, exclusive: object, out: object) -> Request:
    name, excludes = ops.op_name(op), checks.flag(exclusive, "exclusive")
    recipe = functools.partial(scan_recipe, planner, op=name, exclusive=excludes)
    last = planner.rank - excludes
    return _request(planner, exact.read(x, name), name, out, recipe, gets_it=last >= 0, last=last)


def reduce_scatter(planner: Planner, x: object, op: object, counts: object, out: object) -> Request:
    name = ops.op_name(op)
    given = exact.read(x, name)
    shape = numbers.source_of(given).spec.shape
    rows = checks.blocks("reduce_scatter", counts, planner.size, shape)
    recipe = functools.partial(reduce_scatter_recipe, planner, op=name, rows=rows)
    start = sum(rows[: planner.rank])
    return _request(planner, given, name, out, recipe, own=slice(start, start + rows[planner.rank]))


def _request(
    planner: Planner,
    given: Numbers | Input,
    op: str,
    out: object,
    recipe_for: Callable[[Spec], _native.Recipe],
    gets_it: bool = True,
    last: int | None = None,
    own: slice | None = None,
) -> Request:
    """In a scan, this rank's result goes up to rank `last`. Of a reduce_scatter it has `own`."""

    def cut(spec: Spec) -> Spec:
        return spec if own is None else spec.shaped(own.stop - own.start, *spec.shape[1:])

    if isinstance(given, Input):
        return with_result(recipe_for(given.spec), given, out, cut(given.spec), gets_it)
    sent, flags = exact.carried(given, op, planner.size)
    recipe = recipe_for(sent.spec)
    target = None if out is None else Output(out)
    if target is not None:
        target.expect(given.spec_in(target, cut(exact.result_spec(given, sent, op))))

    def finish(total: Any, everyone: list[exact.Values] | None) -> Any:
        if everyone is not None and last is not None:
            total = [exact.shaped(each, given, everyone) for each in exact.scan(op, everyone)][last]
        elif everyone is not None:
            total = exact.shaped(exact.reduce(op, planner.topology, everyone), given, everyone)
            total = total if own is None else total[own].copy()
        return exact.deliver(total, given, op, target) if gets_it else None

    return [(recipe, sent.dense(), None), numbers.exact_part(planner, flags, given.values)], finish


@cached
def _for_scalars(planner: Planner, kind: type, op: str) -> tuple[Any, ...]:
    given = exact.read(kind(), ops.op_name(op))
    assert isinstance(given, Numbers)
    sent, flags = exact.carried(given, op, planner.size)

    def finish(total: NDArray, everyone: list[exact.Values] | None) -> Any:
        if everyone is None and kind is not bool:
            return total.item()
        number = total if everyone is None else exact.reduce(op, planner.topology, everyone)[0]
        return exact.deliver(number, given, op, None)

    most = exact.limit(op, planner.size, sent.spec.name == "float64")
    recipes = _all_reduce(planner, sent.spec, op), numbers.exact_recipe(planner, flags)
    return recipes[0], sent.spec.dtype, most, recipes[1], finish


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
    batch = exact.Batch(xs, name, planner.topology)
    sources = batch.sources
    targets = None if out is None else [batch.target(i, each) for i, each in enumerate(out)]
    recipe = functools.partial(_part_of_many, planner, words=batch.words())

    packs: dict[str | int, list[int]] = {}
    for i, source in enumerate(sources):
        alone = source.view.nbytes > _LARGEST_FUSED
        for key in [i] if alone else batch.packs_of(i):
            packs.setdefault(key, []).append(i)
    parts: list[Part] = []
    for key, members in packs.items():
        if isinstance(key, int):
            spec, data = sources[key].spec, sources[key].dense()
            into = targets[key].dense() if targets and key not in batch.numbers else None
        else:
            own = sources[members[0]].spec
            spec = own if own.name == key else Spec(key, np.dtype(key), ())
            flat = [
                sources[i].dense().reshape(-1).view(spec.dtype)
                if sources[i].spec.name == key
                else np.zeros(1, key)
                for i in members
            ]
            data = into = np.concatenate(flat)
        parts.append((recipe(spec.shaped(*data.shape), name), data, into))
    if not parts:
        parts.append((recipe(Spec("float32", np.dtype("float32"), (0,)), "sum"), None, None))

    def finish(*totals: Any) -> list[Any]:
        results: list[Any] = [None] * len(sources)
        for (key, members), total in zip(packs.items(), totals, strict=False):
            start = 0
            for i in members:
                view, spec, _ = sources[i]
                if total.shape == spec.shape and len(members) == 1:
                    results[i] = total
                elif key in (i, spec.name):
                    results[i] = total[start : start + view.size].reshape(spec.shape)
                start += view.size
        if batch.numbers and totals[-1] is not None:
            batch.correct(results, totals[-1])
        return [
            batch.deliver(i, each, targets[i] if targets else None)
            for i, each in enumerate(results)
        ]

    return [*_untangled(parts), *batch.exact_parts(planner)], finish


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
def _part_of_many(planner: Planner, spec: Spec, op: str, words: exact.Words) -> _native.Recipe:
    draft = all_reduce_draft(planner, spec, op, "all_reduce_many", words.arguments)
    draft.agreed, draft.known = words.agreed, words.arguments
    return draft.build()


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
    draft = Draft(
        planner,
        call,
        arguments,
        reduction=ops.reduction(op, spec.name, planner.size),
        aliasing=Aliasing.OVERWRITES,
        in_sizes=[spec.nbytes],
        out_sizes=[spec.nbytes],
        result=(spec.shape, spec.dtype),
    )
    if spec.name in exact.CARRIERS and arguments.startswith(spec.name):
        draft.agreed, draft.known = arguments.removeprefix(spec.name), spec.name
    return draft


def _slices(spec: Spec, count: int) -> list[int]:
    """The bytes in each of `count` even slices, cut between cache lines."""
    each = -(-spec.nbytes // (count * _CACHE_LINE)) * _CACHE_LINE
    return [max(0, min(each, spec.nbytes - i * each)) for i in range(count)]
