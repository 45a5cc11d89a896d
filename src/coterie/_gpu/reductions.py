"""all_reduce, all_reduce_many, reduce, reduce_scatter and scan of arrays on GPUs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from coterie._arrays import checks
from coterie._arrays.inputs import Input, Kind, NDArray, Spec
from coterie._calls import lists, ops
from coterie._calls.prepared import Prepared, prepare
from coterie._calls.rounds import Rounds, Start
from coterie._cuda import pipeline
from coterie._cuda.interface import Operation
from coterie._cuda.location import NOWHERE, Array, MemorySpan
from coterie._gpu.stream_scope import Finish, GpuCallText, StreamScope, begin
from coterie._plans.planner import Planner

if TYPE_CHECKING:
    from coterie._gpu.group import OnGpus

_INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
# NCCL's dtype and op for those of ours that it has, and how many of its elements make one of ours.
# Its min and max of floats don't promise to keep a NaN, so those are staged.
_ON_NCCL = {
    **{(name, op): (name, op, 1) for name in _INTEGERS for op in ("sum", "prod", "min", "max")},
    **{(name, op): (name, op, 1) for name in _FLOATS for op in ("sum", "prod", "avg")},
    **{(f"complex{2 * n}", op): (f"float{n}", op, 2) for n in (32, 64) for op in ("sum", "avg")},
    **{("bool", op): ("uint8", "max", 1) for op in ("any", "max", "bor")},
    **{("bool", op): ("uint8", "min", 1) for op in ("all", "min", "band", "prod")},
}


def all_reduce(group: OnGpus, x: object, op: object, out: object) -> Start:
    scope, source, name = _begin(group, x, op, out)
    result, finish = _result_buffer(scope, source, out)
    rounds = _reduce(scope, [(source, result.span)], name, None, finish)
    return scope.call(GpuCallText("all_reduce", f"{source.spec}, op={name}"), rounds)


def all_reduce_many(group: OnGpus, xs: Any, op: object, out: Any) -> Start:
    lists.check_lists(xs, out)
    inputs = {f"xs[{i}]": x for i, x in enumerate(xs)}
    outs = {f"out[{i}]": None if out is None else out[i] for i in range(len(xs))}
    scope, name = begin(group, **inputs, **outs), ops.op_name(op)
    sources = [_source(scope, x, name, what) for what, x in inputs.items()]
    buffers = [
        _result_buffer(scope, x, outs[what], what) for x, what in zip(sources, outs, strict=True)
    ]
    pairs = [(x, result.span) for x, (result, _) in zip(sources, buffers, strict=True)]
    rounds = _reduce(scope, pairs, name, None, lambda: [finish() for _, finish in buffers])
    arguments = f"[{', '.join(str(x.spec) for x in sources)}], op={name}"
    return scope.call(GpuCallText("all_reduce_many", arguments), rounds)


def reduce(group: OnGpus, x: object, op: object, root: object, out: object) -> Start:
    scope, source, name = _begin(group, x, op, out)
    top = checks.rank(root, "root", group.size)
    span, finish = _result_buffer_if(group.rank == top, scope, source, out)
    rounds = _reduce(scope, [(source, span)], name, top, finish)
    return scope.call(GpuCallText("reduce", f"{source.spec}, op={name}, root={top}"), rounds)


def scan(group: OnGpus, x: object, op: object, exclusive: object, out: object) -> Start:
    scope, source, name = _begin(group, x, op, out)
    excludes = checks.flag(exclusive, "exclusive")
    span, finish = _result_buffer_if(group.rank > 0 or not excludes, scope, source, out)

    def rounds() -> Rounds[Finish]:
        yield from scope.agree_on_route()
        yield from scope.stage(
            _steps(group._planner, [(source, span)], "scan", op=name, exclusive=excludes)
        )
        return finish

    return scope.call(
        GpuCallText("scan", f"{source.spec}, op={name}, exclusive={excludes}"), rounds()
    )


def reduce_scatter(group: OnGpus, x: object, op: object, counts: object, out: object) -> Start:
    scope, source, name = _begin(group, x, op, out)
    spec, planner = source.spec, group._planner
    rows = checks.blocks("reduce_scatter", counts, group.size, spec.shape)
    blocks = source.rows(rows)
    own, spans = blocks[group.rank], [block.span for block in blocks]
    target = scope.target(out)
    shares = source.span, source.span.address - own.span.address
    result, finish = scope.result_buffer(
        own.spec, target and target.expect(own.spec), shares=shares
    )

    def work(parts: list[MemorySpan], given: NDArray, taken: NDArray) -> Prepared:
        lengths = tuple(part.size // spec.dtype.itemsize for part in parts)
        x, into = _elements(given, spec), _elements(taken, spec)
        return prepare(planner, "reduce_scatter", x=x, op=name, counts=lengths, out=into)

    def rounds() -> Rounds[Finish]:
        route = yield from scope.agree_on_route()
        if route.reason or (spec.name, name) not in _ON_NCCL:
            cuts = pipeline.slices([*spans, result.span], max(s.size for s in spans), group.size)
            steps = [
                pipeline.StagingStep(parts, functools.partial(work, parts), [into])
                for *parts, into in cuts
            ]
            yield from scope.stage(steps)
        elif len(set(rows)) == 1:
            whole = _operation("reduce_scatter", own, result.span, name)
            yield from scope.launch(route, [whole._replace(source=source.span.address)])
        else:
            each = [
                _operation(
                    "reduce", block, result.span if rank == group.rank else NOWHERE, name, rank
                )
                for rank, block in enumerate(blocks)
            ]
            yield from scope.launch(route, each)
        return finish

    return scope.call(
        GpuCallText("reduce_scatter", f"{spec}, op={name}, counts={list(rows)}"), rounds()
    )


def _begin(group: OnGpus, x: object, op: object, out: object) -> tuple[StreamScope, Array, str]:
    scope, name = begin(group, x=x, out=out), ops.op_name(op)
    return scope, _source(scope, x, name, "x"), name


def _source(scope: StreamScope, x: object, op: str, what: str) -> Array:
    array = scope.place.read(x, what)
    ops.reduction(op, array.spec.name, scope.planner.size)  # It refuses what has no meaning.
    return scope.source(array)


def _result_buffer(
    scope: StreamScope, source: Array, out: object, what: str = "out"
) -> tuple[Array, Finish]:
    target = scope.target(out, what)
    return scope.result_buffer(
        source.spec, target and target.expect(source.spec), shares=(source.span, 0)
    )


def _result_buffer_if(
    gets_it: bool, scope: StreamScope, source: Array, out: object
) -> tuple[MemorySpan, Finish]:
    if gets_it:
        result, finish = _result_buffer(scope, source, out)
        return result.span, finish
    if out is not None and (target := scope.target(out)) is not None:
        target.expect(source.spec)
    return NOWHERE, lambda: None


def _reduce(
    scope: StreamScope,
    pairs: Sequence[tuple[Array, MemorySpan]],
    op: str,
    root: int | None,
    finish: Finish,
) -> Rounds[Finish]:
    """Each pair's array is reduced to its span, on all ranks if there is no `root`."""
    route = yield from scope.agree_on_route()
    call = "all_reduce" if root is None else "reduce"
    operations: list[Operation] = []
    staged: dict[str, list[tuple[Array, MemorySpan]]] = {}
    for source, span in pairs:
        if route.reason or (source.spec.name, op) not in _ON_NCCL:
            staged.setdefault(source.spec.name, []).append((source, span))
        else:
            operations.append(_operation(call, source, span, op, root or 0))
    if staged:
        options = {"op": op, "root": root or 0}
        cuts = (_steps(scope.planner, some, call, **options) for some in staged.values())
        yield from scope.stage([step for steps in cuts for step in steps])
    if operations:
        yield from scope.launch(route, operations)
    return finish


def _operation(call: str, source: Array, target: MemorySpan, op: str, root: int = 0) -> Operation:
    dtype, nccl_op, factor = _ON_NCCL[source.spec.name, op]
    count = source.spec.nbytes // source.spec.dtype.itemsize * factor
    return Operation(call, source.span.address, target.address, count, dtype, nccl_op, root)


def _steps(
    planner: Planner, pairs: Sequence[tuple[Array, MemorySpan]], call: str, **options: Any
) -> list[pipeline.StagingStep]:
    """The arrays have one dtype. No element's result depends on how they are cut into chunks."""
    spec = pairs[0][0].spec

    def work(given: NDArray, taken: NDArray) -> Prepared:
        out = _elements(taken, spec) if len(taken) else None
        return prepare(planner, call, x=_elements(given, spec), out=out, **options)

    cuts = pipeline.chunks((source.span, span) for source, span in pairs)
    return [pipeline.StagingStep(downloads, work, uploads) for downloads, uploads in cuts]


def _elements(data: NDArray, spec: Spec) -> Input:
    view = data.view(spec.dtype)
    return Input(view, spec.shaped(len(view)), Kind.NUMPY)
