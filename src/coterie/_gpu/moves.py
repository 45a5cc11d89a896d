"""The collectives that only move arrays on GPUs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coterie._arrays import checks, descriptors
from coterie._arrays.inputs import Shape, Spec, in_words
from coterie._calls import lists, moves
from coterie._calls.prepared import Prepared, prepare
from coterie._calls.rounds import Rounds, Start
from coterie._cuda.location import Array
from coterie._gpu import transfer
from coterie._gpu.routes import Route
from coterie._gpu.stream_scope import Finish, GpuCallText, StreamScope, Target, begin
from coterie._plans import pairwise
from coterie._system.wire import digest

if TYPE_CHECKING:
    from coterie._gpu.group import OnGpus


class Concatenation(NamedTuple):
    """How a call joins rows. `spec` is the input's, with `axis` moved to the front."""

    call: str
    spec: Spec
    axis: int
    root: int | None = None
    loose: bool = False

    @property
    def row_size(self) -> int:
        return self.spec.dtype.itemsize * math.prod(self.spec.shape[1:])

    def shape(self, length: int) -> Shape:
        others = self.spec.shape[1:]
        return *others[: self.axis], length, *others[self.axis :]

    def in_words(self, length: int | None) -> str:
        return in_words(
            self.spec.name, self.shape(length or 0), self.axis if length is None else None
        )

    def arguments(self, length: int | None) -> str:
        root = "" if self.root is None else f", root={self.root}"
        return f"{self.in_words(length)}{root}, axis={self.axis}"


class Edges(NamedTuple):
    """Those of an `exchange`. Both ends hash an edge, so if all agree, the XOR of all is zero."""

    checksum: int
    check: Prepared  # An exchange of nothing on the host, which raises if they don't.


def all_gather(group: OnGpus, x: object, axis: object, out: object, counted: object) -> Start:
    return _gather(group, x, None, axis, out, counted)


def gather(
    group: OnGpus, x: object, root: object, axis: object, out: object, counted: object
) -> Start:
    return _gather(group, x, checks.rank(root, "root", group.size), axis, out, counted)


def _gather(
    group: OnGpus, x: object, root: int | None, axis: object, out: object, counted: object
) -> Start:
    scope = begin(group, x=x, out=out)
    array = scope.place.read(x, "x")
    number = checks.axis(axis, "axis", max(len(array.spec.shape), 1))
    source = scope.source(array, number)
    if not source.spec.shape:
        (source,) = source.rows([1])
    call = "all_gather" if root is None else "gather"
    sent = dict.fromkeys(range(group.size) if root is None else [root], source)
    joining = Concatenation(call, source.spec, number, root)
    return _join(scope, joining, sent, out, counted)


def broadcast(group: OnGpus, x: object, root: object, out: object) -> Start:
    top = _checked_root(group, x, root)
    scope = begin(group, x=x, out=out)
    given = None if x is None else scope.place.read(x, "x")
    source = scope.source(given) if given is not None and group.rank == top else None
    target = scope.target(out)
    known = given or (target and target.array)
    assert known is not None
    shares = source and (source.span, 0)
    result, finish = scope.result_buffer(
        known.spec, target and target.expect(known.spec), shares=shares
    )

    def rounds() -> Rounds[Finish]:
        route = yield from scope.agree_on_route()
        if source is not None:
            scope.copy(result.span, source.span)
        yield from transfer.broadcast(scope, route, (source or result).span, top)
        return finish

    return scope.call(GpuCallText("broadcast", f"{known.spec}, root={top}"), rounds())


def scatter(group: OnGpus, x: object, root: object, counts: object, out: object) -> Start:
    top = _checked_root(group, x, root)
    scope = begin(group, x=x, out=out)
    given = None if x is None else scope.place.read(x, "x")
    rows = checks.blocks("scatter", counts, group.size, given and given.spec.shape)
    sent = dict(enumerate(scope.source(given).rows(rows))) if given and group.rank == top else {}
    rounds = _each(scope, sent, {top: scope.target(out)}, lambda got, _: got[top])
    words = GpuCallText("scatter", f"{given and given.spec}, root={top}", f"root={top}")
    return scope.call(words, rounds)


def shift(group: OnGpus, x: object, by: object, periodic: object, out: object) -> Start:
    step, wraps = checks.integer(by, "by"), checks.flag(periodic, "periodic")
    scope = begin(group, x=x, out=out)
    ahead = pairwise.shifted(group.rank, step, group.size, wraps)
    behind = pairwise.shifted(group.rank, -step, group.size, wraps)
    given = None if x is None and not ahead else scope.place.read(x, "x")
    sent = dict.fromkeys(ahead, scope.source(given)) if given else {}
    targets = dict.fromkeys(behind, scope.target(out))
    rounds = _each(scope, sent, targets, lambda got, _: got[behind[0]] if behind else None)
    options = f"by={step}, periodic={wraps}"
    return scope.call(GpuCallText("shift", f"{given and given.spec}, {options}", options), rounds)


def exchange(group: OnGpus, xs: Any, sources: object, out: Any) -> Start:
    xs, origins, out = lists.plain_edges(group.size, xs, sources, out)
    destinations, own = tuple(xs), group.rank
    ends = [*((own, rank) for rank in destinations), *((rank, own) for rank in origins)]
    nothing = dict.fromkeys(xs, np.empty(0))
    edges = Edges(
        functools.reduce(operator.xor, (digest(str(edge)) for edge in ends), 0),
        prepare(group._planner, "exchange", xs=nothing, sources=origins),
    )
    inputs = {f"the array for rank {rank}": x for rank, x in xs.items()}
    outs = {f"out[{rank}]": None if out is None else out[rank] for rank in origins}
    scope = begin(group, **inputs, **outs)
    sent = dict(zip(destinations, _sources(scope, inputs), strict=True))
    targets = dict(zip(origins, _targets(scope, outs), strict=True))
    rounds = _each(scope, sent, targets, lambda got, _: got, edges)
    arguments = f"to={sorted(destinations)}, sources={sorted(origins)}"
    return scope.call(GpuCallText("exchange", arguments, ""), rounds)


def all_to_all(
    group: OnGpus,
    x: Any,
    counts: object,
    split_axis: object,
    concat_axis: object,
    out: object,
    counted: object,
) -> Start:
    loose = checks.flag(counted, "return_counts")
    if isinstance(x, list | tuple):
        lists.check_list(group.size, x, counts, split_axis, concat_axis, out)
        return _of_list(group, x, out, loose)
    scope = begin(group, x=x, out=out)
    array = scope.place.read(x, "x")
    split, concat = checks.axes(array.spec.shape, split_axis, concat_axis)
    rows = checks.counts(counts, group.size, array.spec.shape[split])
    source = scope.source(array, split)
    sent = dict(enumerate(source.rows(rows)))
    if split == concat:
        return _join(scope, Concatenation("all_to_all", source.spec, split), sent, out, loose)

    whole = Concatenation("all_to_all", _in_front(array.spec, concat), concat)
    own = list(array.spec.shape)
    own[split] = rows[group.rank]
    joining = whole._replace(spec=_in_front(array.spec.shaped(*own), concat), loose=loose)
    target = _joined_target(scope, joining, out)
    # Blocks travel with `split` in front, which moves the axes before it on by one.
    inner = concat + (concat < split)

    def rounds() -> Rounds[Finish]:
        route, specs, largest = yield from _announce(scope, sent)
        pieces = {rank: scope.result_buffer(spec, None)[0] for rank, spec in specs.items()}
        yield from _transfer(scope, route, sent, pieces, largest)
        lengths = [spec.shape[inner] for spec in specs.values()]

        def finish() -> Any:
            if misfit := _misfit(joining, target, lengths):
                return misfit
            place = scope.place
            joined = place.dense(scope.join(list(pieces.values()), inner), 0, split)
            if target is not None:
                result = scope.deliver(place.dense(joined, concat, 0), target, concat)
            else:
                result = joined.value
            return (result, lengths) if loose else result

        return finish

    arguments = f"{whole.in_words(None)}, counts={list(rows)}, {split=}, {concat=}"
    return scope.call(GpuCallText("all_to_all", arguments), rounds())


def _of_list(group: OnGpus, xs: Sequence[object], out: Any, counted: bool) -> Start:
    inputs = {f"x[{i}]": x for i, x in enumerate(xs)}
    outs = {f"out[{i}]": None if out is None else out[i] for i in range(group.size)}
    scope = begin(group, **inputs, **outs)
    sent, targets = _sources(scope, inputs), _targets(scope, outs)

    def result(got: dict[int, Any], specs: dict[int, Spec]) -> Any:
        lengths = [(*spec.shape, 1)[0] for spec in specs.values()]
        return (list(got.values()), lengths) if counted else list(got.values())

    rounds = _each(scope, dict(enumerate(sent)), dict(enumerate(targets)), result)
    return scope.call(GpuCallText("all_to_all", "a list of arrays"), rounds)


def _checked_root(group: OnGpus, x: object, root: object) -> int:
    top = checks.rank(root, "root", group.size)
    if x is None and group.rank == top:
        raise TypeError(f"x is None on rank {top}, the root, which is the one that must give it")
    return top


def _sources(scope: StreamScope, inputs: Mapping[str, object]) -> list[Array]:
    return [scope.source(scope.place.read(x, what)) for what, x in inputs.items()]


def _targets(scope: StreamScope, outs: Mapping[str, object]) -> list[Target | None]:
    return [scope.target(out, what) for what, out in outs.items()]


def _in_front(spec: Spec, axis: int) -> Spec:
    return spec.shaped(spec.shape[axis], *spec.shape[:axis], *spec.shape[axis + 1 :])


def _announce(
    scope: StreamScope, sent: Mapping[int, Array], alike: bool = False, edges: Edges | None = None
) -> Rounds[tuple[Route, dict[int, Spec], int]]:
    """The route, what each rank has for this one, and the size of the largest block of all.

    If `alike`, every rank sends one array to all.
    """
    rank, size = scope.planner.rank, scope.planner.size
    told: bytes | list[bytes]
    if alike:
        told = descriptors.encode(sent[rank].spec)
    else:
        told = [descriptors.encode(sent[r].spec) if r in sent else b"" for r in range(size)]
    largest = max((array.spec.nbytes for r, array in sent.items() if r != rank), default=0)
    route, headers = yield from scope.exchange_headers(
        largest, edges.checksum if edges else 0, told
    )
    if edges and functools.reduce(operator.xor, (header.edges for header in headers)):
        yield edges.check
    specs = {
        r: descriptors.spec_of(header.descriptor)
        for r, header in enumerate(headers)
        if header.descriptor
    }
    return route, specs, max(header.largest for header in headers)


def _transfer(
    scope: StreamScope,
    route: Route,
    sent: Mapping[int, Array],
    received: Mapping[int, Array],
    largest: int,
) -> Rounds[None]:
    outgoing = {rank: array.span for rank, array in sent.items()}
    incoming = {rank: array.span for rank, array in received.items()}
    return transfer.exchange(scope, route, outgoing, incoming, largest)


def _each(
    scope: StreamScope,
    sent: Mapping[int, Array],
    targets: Mapping[int, Target | None],
    result: Callable[[dict[int, Any], dict[int, Spec]], Any],
    edges: Edges | None = None,
) -> Rounds[Finish]:
    """An array comes from each rank of `targets`, and `result` gets them by rank."""
    route, specs, largest = yield from _announce(scope, sent, edges=edges)
    misfits = [
        ValueError(f"{target.what} is {target.array.spec}, but what arrived is {specs[rank]}")
        for rank, target in targets.items()
        if target is not None and target.array.spec != specs[rank]
    ]
    buffers = {r: scope.result_buffer(specs[r], None if misfits else targets[r]) for r in targets}
    yield from _transfer(scope, route, sent, {r: each[0] for r, each in buffers.items()}, largest)
    if misfits:
        return lambda: misfits[0]
    return lambda: result({rank: finish() for rank, (_, finish) in buffers.items()}, specs)


def _joined_target(scope: StreamScope, joining: Concatenation, out: object) -> Target | None:
    if (target := scope.target(out)) is not None:
        name, _, shape = target.array.spec
        moves.check_joined_out(name, shape, joining.spec.name, joining.shape(0), joining.axis)
    return target


def _misfit(joining: Concatenation, target: Target | None, counts: list[int]) -> ValueError | None:
    if target is None:
        return None
    (name, _, shape), length = target.array.spec, sum(counts)
    fits = length <= shape[joining.axis] if joining.loose else length == shape[joining.axis]
    return None if fits else moves.misfit(name, shape, joining.axis, length)


def _join(
    scope: StreamScope,
    joining: Concatenation,
    sent: Mapping[int, Array],
    out: object,
    counted: object,
) -> Start:
    """Blocks of rows come from all ranks, and are joined."""
    joining = joining._replace(loose=checks.flag(counted, "return_counts"))
    call, spec, axis, root, _ = joining
    rank, target = scope.planner.rank, _joined_target(scope, joining, out)

    def rounds() -> Rounds[Finish]:
        route, specs, largest = yield from _announce(scope, sent, alike=call == "all_gather")
        if root not in (None, rank):
            yield from _transfer(scope, route, sent, {}, largest)
            return lambda: (None, None) if joining.loose else None
        counts = [each.shape[0] for each in specs.values()]
        misfit = _misfit(joining, target, counts)
        shares = (
            None
            if call == "all_to_all"
            else (sent[rank].span, sum(counts[:rank]) * joining.row_size)
        )
        whole = spec.shaped(sum(counts), *spec.shape[1:])
        result, finish = scope.result_buffer(whole, None if misfit else target, axis, shares)
        blocks = result.rows(counts)
        if call == "all_gather":
            yield from transfer.all_gather(scope, route, sent[rank].span, [b.span for b in blocks])
        else:
            yield from _transfer(scope, route, sent, dict(enumerate(blocks)), largest)
        return lambda: misfit or ((finish(), counts) if joining.loose else finish())

    words = GpuCallText(call, joining.arguments(spec.shape[0]), joining.arguments(None))
    return scope.call(words, rounds())
