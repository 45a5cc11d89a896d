"""all_to_all and exchange: calls in which a rank gets several arrays that describe themselves."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from coterie import _native
from coterie._arrays import checks, descriptors
from coterie._arrays.inputs import Input, NDArray, Output, Spec
from coterie._calls import gathers, numbers
from coterie._calls.recipe import Draft, Part, Planner, Request, cached, digest
from coterie._calls.reductions import all_reduce_draft
from coterie._plans import pairwise

_ALIGNMENT = 64
_CHECKSUM = Spec("uint64", np.dtype(np.uint64), (1,))


def all_to_all(
    planner: Planner,
    x: object,
    counts: object,
    split_axis: object,
    concat_axis: object,
    out: object,
    return_counts: object,
) -> Request:
    counted = checks.flag(return_counts, "return_counts")
    if isinstance(x, list | tuple) and any(_is_array(each) for each in x):
        check_list(planner, x, counts, split_axis, concat_axis, out)
        return _of_list(planner, x, out, counted)
    given = numbers.read(x)
    split, concat = axes(numbers.source_of(given).spec, split_axis, concat_axis)
    if split == concat:
        return gathers.all_to_all(planner, given, counts, split, out, counted)
    source = given if isinstance(given, Input) else Input.of(x)
    return _transposing(planner, source, counts, split, concat, out, counted)


def axes(spec: Spec, split_axis: object, concat_axis: object) -> tuple[int, int]:
    if not spec.shape:
        raise ValueError("all_to_all cuts an axis, and a scalar has none")
    split = checks.axis(split_axis, "split_axis", len(spec.shape))
    return split, checks.axis(concat_axis, "concat_axis", len(spec.shape))


def check_list(
    planner: Planner, xs: Any, counts: object, split_axis: object, concat_axis: object, out: object
) -> None:
    if counts is not None or split_axis != 0 or concat_axis != 0:
        raise ValueError("a list of arrays is cut already, and takes no counts or axes")
    if len(xs) != planner.size:
        raise ValueError(f"x has {len(xs)} arrays, but the group has {planner.size} ranks")
    if out is not None and not isinstance(out, list | tuple):
        raise TypeError(f"x is a list of arrays, so out must be too, not {type(out).__name__}")
    if out is not None and len(out) != planner.size:
        raise ValueError(f"out has {len(out)} arrays, but the group has {planner.size} ranks")


def edges(
    planner: Planner, xs: object, sources: object, out: object
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The destinations and the sources of an exchange."""
    if not isinstance(xs, Mapping):
        raise TypeError(f"the first argument must map ranks to arrays, not {type(xs).__name__}")
    targets = checks.ranks(xs, "the destinations", planner.size)
    origins = checks.ranks(sources, "sources", planner.size)
    if (planner.rank in targets) != (planner.rank in origins):
        raise ValueError(
            f"rank {planner.rank} must list itself as both a destination and a source, or neither"
        )
    if out is not None:
        if not isinstance(out, Mapping):
            raise TypeError(f"out must map ranks to arrays, not {type(out).__name__}")
        if set(out) != set(origins):
            raise ValueError(f"out has arrays for {list(out)}, but sources is {list(origins)}")
    return targets, origins


def edges_in_words(targets: tuple[int, ...], sources: tuple[int, ...]) -> str:
    return f"to={sorted(targets)}, sources={sorted(sources)}"


def exchange(planner: Planner, xs: Any, sources: object, out: Any) -> Request:
    """A checksum of the edges goes first. It is zero only if both ends of each have listed it."""
    targets, origins = edges(planner, xs, sources, out)
    blocks = [Input.of(x, f"the array for rank {rank}") for rank, x in xs.items()]
    outputs = None if out is None else [Output(out[rank], f"out[{rank}]") for rank in origins]
    check, checksum = edge_check(planner, targets, origins)
    recipe = _exchange(planner, targets, origins, _forms(blocks))
    deliver = descriptors.deliverer(outputs, blocks[0].kind if blocks else None)

    def finish(_: NDArray, arrived: list[descriptors.Arrival] | None) -> dict[int, Any]:
        return dict(zip(origins, deliver(arrived or []), strict=True))

    return [(check, checksum, None), _part(recipe, blocks)], finish


def _is_array(value: object) -> bool:
    return not isinstance(value, int | float | complex | np.generic | list | tuple | None)


def _forms(blocks: list[Input]) -> tuple[bytes, ...]:
    return tuple(descriptors.encode(block.spec, block.kind) for block in blocks)


def _part(recipe: _native.Recipe, blocks: list[Input]) -> Part:
    return recipe, [block.dense() for block in blocks], None


def _of_list(planner: Planner, xs: Any, out: Any, counted: bool) -> Request:
    blocks = [Input.of(x, f"x[{i}]") for i, x in enumerate(xs)]
    outputs = None if out is None else [Output(each, f"out[{i}]") for i, each in enumerate(out)]
    deliver = descriptors.deliverer(outputs, blocks[planner.rank].kind)

    def finish(arrived: list[descriptors.Arrival]) -> Any:
        if not counted:
            return deliver(arrived)
        shapes = [descriptors.shape_of(form) for form, _, _ in arrived]
        return deliver(arrived), [shape[0] if shape else 1 for shape in shapes]

    return [_part(_all_to_all(planner, "a list of arrays", _forms(blocks)), blocks)], finish


def _transposing(
    planner: Planner,
    source: Input,
    counts: object,
    split: int,
    concat: int,
    out: object,
    counted: bool,
) -> Request:
    """Blocks travel with `concat` first. All ranks must cut `split` alike for them to join."""
    rows = checks.counts(counts, planner.size, source.spec.shape[split])
    views = np.split(source.view, list(itertools.accumulate(rows[:-1])), split)
    blocks = [
        Input(view, source.spec.shaped(*view.shape), source.kind).axis_first(concat)
        for view in views
    ]
    whole = gathers.Joining("all_to_all", source.axis_first(concat).spec, concat, ())
    joining = whole._replace(spec=blocks[planner.rank].spec, loose=counted)
    target = gathers.checked_output(out, joining)
    arguments = f"{whole.in_words('*')}, counts={list(rows)}, {split=}, {concat=}"

    def finish(arrived: list[descriptors.Arrival]) -> Any:
        pieces = [
            np.ndarray(descriptors.shape_of(form), source.spec.dtype, data, offset)
            for form, data, offset in arrived
        ]
        lengths = [len(piece) for piece in pieces]
        joined = np.concatenate(pieces, dtype=source.spec.dtype)  # Else it would repack records.
        return gathers.deliver(joining, joined, lengths, source.kind, target)

    return [_part(_all_to_all(planner, arguments, _forms(blocks)), blocks)], finish


def _described(draft: Draft, sent: tuple[bytes, ...], received: int) -> _native.Recipe:
    draft.sent_forms, draft.in_sizes = sent, [0] * len(sent)  # The arrays give their own lengths.
    draft.learned, draft.described, draft.spacing = received, True, _ALIGNMENT
    draft.settle = descriptors.arrivals
    return draft.build()


@cached
def _all_to_all(planner: Planner, arguments: str, sent: tuple[bytes, ...]) -> _native.Recipe:
    draft = Draft(planner, "all_to_all", arguments, plan=planner.plan(pairwise.all_to_all, True))
    return _described(draft, sent, planner.size)


@cached
def _exchange(
    planner: Planner, targets: tuple[int, ...], sources: tuple[int, ...], sent: tuple[bytes, ...]
) -> _native.Recipe:
    plan = planner.plan(pairwise.exchange, targets, sources, True)
    return _described(Draft(planner, "exchange", plan=plan), sent, len(sources))


@cached
def edge_check(
    planner: Planner, targets: tuple[int, ...], sources: tuple[int, ...]
) -> tuple[_native.Recipe, NDArray]:
    arguments = edges_in_words(targets, sources)
    draft = all_reduce_draft(planner, _CHECKSUM, "bxor", "exchange", arguments)
    draft.agreed, draft.balanced = "", True
    checksum = 0
    for edge in [(planner.rank, to) for to in targets] + [(by, planner.rank) for by in sources]:
        checksum ^= digest(str(edge))
    return draft.build(), np.array([checksum], _CHECKSUM.dtype)
