"""The collectives that only move arrays on GPUs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coterie._arrays import checks, descriptors
from coterie._arrays.inputs import Shape, Spec, in_words
from coterie._calls import lists, moves
from coterie._calls.prepared import prepare
from coterie._cuda.places import Array
from coterie._gpu import carriage
from coterie._gpu.passage import Finish, Passage, Target, Words, begin
from coterie._gpu.routes import Route
from coterie._plans import pairwise
from coterie._rounds import Rounds, Start

if TYPE_CHECKING:
    from coterie._gpu.group import OnGpus


class Joining(NamedTuple):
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


def all_gather(group: OnGpus, x: object, axis: object, out: object, counted: object) -> Start:
    return _gather(group, x, None, axis, out, counted)


def gather(
    group: OnGpus, x: object, root: object, axis: object, out: object, counted: object
) -> Start:
    return _gather(group, x, checks.rank(root, "root", group.size), axis, out, counted)


def _gather(
    group: OnGpus, x: object, root: int | None, axis: object, out: object, counted: object
) -> Start:
    passage = begin(group, x=x, out=out)
    array = passage.place.read(x, "x")
    number = checks.axis(axis, "axis", max(len(array.spec.shape), 1))
    source = passage.source(array, number)
    if not source.spec.shape:
        (source,) = source.rows([1])
    call = "all_gather" if root is None else "gather"
    sent = dict.fromkeys(range(group.size) if root is None else [root], source)
    joining = Joining(call, source.spec, number, root)
    return _join(passage, joining, sent, out, counted)


def broadcast(group: OnGpus, x: object, root: object, out: object) -> Start:
    top = _checked_root(group, x, root)
    passage = begin(group, x=x, out=out)
    given = None if x is None else passage.place.read(x, "x")
    source = passage.source(given) if given is not None and group.rank == top else None
    target = passage.target(out)
    known = given or (target and target.array)
    assert known is not None
    shares = source and (source.span, 0)
    result, finish = passage.room(known.spec, target and target.expect(known.spec), shares=shares)

    def rounds() -> Rounds[Finish]:
        route, _ = yield from passage.meet()
        if source is not None:
            passage.copy(result.span, source.span)
        yield from carriage.broadcast(passage, route, (source or result).span, top)
        return finish

    return passage.call(Words("broadcast", f"{known.spec}, root={top}"), rounds())


def scatter(group: OnGpus, x: object, root: object, counts: object, out: object) -> Start:
    top = _checked_root(group, x, root)
    passage = begin(group, x=x, out=out)
    given = None if x is None else passage.place.read(x, "x")
    rows = checks.blocks("scatter", counts, group.size, given and given.spec.shape)
    sent = dict(enumerate(passage.source(given).rows(rows))) if given and group.rank == top else {}
    rounds = _each(passage, sent, {top: passage.target(out)}, lambda got, _: got[top])
    words = Words("scatter", f"{given and given.spec}, root={top}", f"root={top}")
    return passage.call(words, rounds)


def shift(group: OnGpus, x: object, by: object, periodic: object, out: object) -> Start:
    step, wraps = checks.integer(by, "by"), checks.flag(periodic, "periodic")
    passage = begin(group, x=x, out=out)
    ahead = pairwise.shifted(group.rank, step, group.size, wraps)
    behind = pairwise.shifted(group.rank, -step, group.size, wraps)
    given = None if x is None and not ahead else passage.place.read(x, "x")
    sent = dict.fromkeys(ahead, passage.source(given)) if given else {}
    targets = dict.fromkeys(behind, passage.target(out))
    rounds = _each(passage, sent, targets, lambda got, _: got[behind[0]] if behind else None)
    options = f"by={step}, periodic={wraps}"
    return passage.call(Words("shift", f"{given and given.spec}, {options}", options), rounds)


def exchange(group: OnGpus, xs: Any, sources: object, out: Any) -> Start:
    planner = group._planner
    xs, origins, out = lists.plain_edges(group.size, xs, sources, out)
    destinations = tuple(xs)
    # An exchange of nothing on the host finds ranks that disagree about the edges.
    check = prepare(planner, "exchange", xs=dict.fromkeys(xs, np.empty(0)), sources=origins)
    inputs = {f"the array for rank {rank}": x for rank, x in xs.items()}
    outs = {f"out[{rank}]": None if out is None else out[rank] for rank in origins}
    passage = begin(group, **inputs, **outs)
    sent = dict(zip(destinations, _sources(passage, inputs), strict=True))
    targets = dict(zip(origins, _targets(passage, outs), strict=True))

    def rounds() -> Rounds[Finish]:
        yield check
        return (yield from _each(passage, sent, targets, lambda got, _: got))

    arguments = f"to={sorted(destinations)}, sources={sorted(origins)}"
    return passage.call(Words("exchange", arguments, ""), rounds())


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
    passage = begin(group, x=x, out=out)
    array = passage.place.read(x, "x")
    split, concat = checks.axes(array.spec.shape, split_axis, concat_axis)
    rows = checks.counts(counts, group.size, array.spec.shape[split])
    source = passage.source(array, split)
    sent = dict(enumerate(source.rows(rows)))
    if split == concat:
        return _join(passage, Joining("all_to_all", source.spec, split), sent, out, loose)

    whole = Joining("all_to_all", _in_front(array.spec, concat), concat)
    own = list(array.spec.shape)
    own[split] = rows[group.rank]
    joining = whole._replace(spec=_in_front(array.spec.shaped(*own), concat), loose=loose)
    target = _joined_target(passage, joining, out)
    # Blocks travel with `split` in front, which moves the axes before it on by one.
    inner = concat + (concat < split)

    def rounds() -> Rounds[Finish]:
        route, specs, largest = yield from _announce(passage, sent)
        pieces = {rank: passage.room(spec, None)[0] for rank, spec in specs.items()}
        yield from _carry(passage, route, sent, pieces, largest)
        lengths = [spec.shape[inner] for spec in specs.values()]

        def finish() -> Any:
            if misfit := _misfit(joining, target, lengths):
                return misfit
            place = passage.place
            joined = place.dense(passage.join(list(pieces.values()), inner), 0, split)
            if target is not None:
                result = passage.deliver(place.dense(joined, concat, 0), target, concat)
            else:
                result = joined.value
            return (result, lengths) if loose else result

        return finish

    arguments = f"{whole.in_words(None)}, counts={list(rows)}, {split=}, {concat=}"
    return passage.call(Words("all_to_all", arguments), rounds())


def _of_list(group: OnGpus, xs: Sequence[object], out: Any, counted: bool) -> Start:
    inputs = {f"x[{i}]": x for i, x in enumerate(xs)}
    outs = {f"out[{i}]": None if out is None else out[i] for i in range(group.size)}
    passage = begin(group, **inputs, **outs)
    sent, targets = _sources(passage, inputs), _targets(passage, outs)

    def result(got: dict[int, Any], specs: dict[int, Spec]) -> Any:
        lengths = [(*spec.shape, 1)[0] for spec in specs.values()]
        return (list(got.values()), lengths) if counted else list(got.values())

    rounds = _each(passage, dict(enumerate(sent)), dict(enumerate(targets)), result)
    return passage.call(Words("all_to_all", "a list of arrays"), rounds)


def _checked_root(group: OnGpus, x: object, root: object) -> int:
    top = checks.rank(root, "root", group.size)
    if x is None and group.rank == top:
        raise TypeError(f"x is None on rank {top}, the root, which is the one that must give it")
    return top


def _sources(passage: Passage, inputs: Mapping[str, object]) -> list[Array]:
    return [passage.source(passage.place.read(x, what)) for what, x in inputs.items()]


def _targets(passage: Passage, outs: Mapping[str, object]) -> list[Target | None]:
    return [passage.target(out, what) for what, out in outs.items()]


def _in_front(spec: Spec, axis: int) -> Spec:
    return spec.shaped(spec.shape[axis], *spec.shape[:axis], *spec.shape[axis + 1 :])


def _announce(
    passage: Passage, sent: Mapping[int, Array], alike: bool = False
) -> Rounds[tuple[Route, dict[int, Spec], int]]:
    """The route, what each rank has for this one, and the size of the largest block of all.

    If `alike`, every rank sends one array to all.
    """
    rank, size = passage.planner.rank, passage.planner.size
    told: bytes | list[bytes]
    if alike:
        told = descriptors.encode(sent[rank].spec)
    else:
        told = [descriptors.encode(sent[r].spec) if r in sent else b"" for r in range(size)]
    largest = max((array.spec.nbytes for r, array in sent.items() if r != rank), default=0)
    route, notes = yield from passage.meet(largest, told)
    specs = {r: descriptors.spec_of(note.form) for r, note in enumerate(notes) if note.form}
    return route, specs, max(note.largest for note in notes)


def _carry(
    passage: Passage,
    route: Route,
    sent: Mapping[int, Array],
    received: Mapping[int, Array],
    largest: int,
) -> Rounds[None]:
    outgoing = {rank: array.span for rank, array in sent.items()}
    incoming = {rank: array.span for rank, array in received.items()}
    return carriage.exchange(passage, route, outgoing, incoming, largest)


def _each(
    passage: Passage,
    sent: Mapping[int, Array],
    targets: Mapping[int, Target | None],
    result: Callable[[dict[int, Any], dict[int, Spec]], Any],
) -> Rounds[Finish]:
    """An array comes from each rank of `targets`, and `result` gets them by rank."""
    route, specs, largest = yield from _announce(passage, sent)
    misfits = [
        ValueError(f"{target.what} is {target.array.spec}, but what arrived is {specs[rank]}")
        for rank, target in targets.items()
        if target is not None and target.array.spec != specs[rank]
    ]
    rooms = {r: passage.room(specs[r], None if misfits else targets[r]) for r in targets}
    yield from _carry(passage, route, sent, {r: room[0] for r, room in rooms.items()}, largest)
    if misfits:
        return lambda: misfits[0]
    return lambda: result({rank: finish() for rank, (_, finish) in rooms.items()}, specs)


def _joined_target(passage: Passage, joining: Joining, out: object) -> Target | None:
    if (target := passage.target(out)) is not None:
        name, _, shape = target.array.spec
        moves.check_joined_out(name, shape, joining.spec.name, joining.shape(0), joining.axis)
    return target


def _misfit(joining: Joining, target: Target | None, counts: list[int]) -> ValueError | None:
    if target is None:
        return None
    (name, _, shape), length = target.array.spec, sum(counts)
    fits = length <= shape[joining.axis] if joining.loose else length == shape[joining.axis]
    return None if fits else moves.misfit(name, shape, joining.axis, length)


def _join(
    passage: Passage,
    joining: Joining,
    sent: Mapping[int, Array],
    out: object,
    counted: object,
) -> Start:
    """Blocks of rows come from all ranks, and are joined."""
    joining = joining._replace(loose=checks.flag(counted, "return_counts"))
    call, spec, axis, root, _ = joining
    rank, target = passage.planner.rank, _joined_target(passage, joining, out)

    def rounds() -> Rounds[Finish]:
        route, specs, largest = yield from _announce(passage, sent, alike=call == "all_gather")
        if root not in (None, rank):
            yield from _carry(passage, route, sent, {}, largest)
            return lambda: (None, None) if joining.loose else None
        counts = [each.shape[0] for each in specs.values()]
        misfit = _misfit(joining, target, counts)
        shares = (
            None
            if call == "all_to_all"
            else (sent[rank].span, sum(counts[:rank]) * joining.row_size)
        )
        whole = spec.shaped(sum(counts), *spec.shape[1:])
        result, finish = passage.room(whole, None if misfit else target, axis, shares)
        blocks = result.rows(counts)
        if call == "all_gather":
            yield from carriage.all_gather(
                passage, route, sent[rank].span, [b.span for b in blocks]
            )
        else:
            yield from _carry(passage, route, sent, dict(enumerate(blocks)), largest)
        return lambda: misfit or ((finish(), counts) if joining.loose else finish())

    words = Words(call, joining.arguments(spec.shape[0]), joining.arguments(None))
    return passage.call(words, rounds())
