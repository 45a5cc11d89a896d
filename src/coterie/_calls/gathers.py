"""all_gather, gather and all_to_all of one array: blocks of rows, joined in rank order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coterie import _native
from coterie._arrays import checks, lists
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Shape, Spec, wrap
from coterie._calls import numbers, raw
from coterie._calls.numbers import Numbers
from coterie._calls.recipe import LARGEST_GUESS, Blocks, Draft, Planner, Request, cached
from coterie._plans import pairwise

_COUNT = np.dtype(np.int64)

_Share = tuple[Sequence[Any], Shape, tuple[int, ...]]
"""A rank's Python numbers, their shape, and the rows in each block that it sends."""


class Joining(NamedTuple):
    """How a call sends and joins rows. `spec` is the input's, with `axis` moved to the front."""

    call: str
    spec: Spec
    axis: int
    rows: tuple[int, ...]  # In each block that this rank sends.
    root: int | None = None
    loose: bool = False
    with_counts: bool = False

    @property
    def row_size(self) -> int:
        return self.spec.dtype.itemsize * math.prod(self.spec.shape[1:])

    def in_words(self, length: object) -> str:
        shape: list[object] = list(self.spec.shape[1:])
        shape.insert(self.axis, length)
        return f"{self.spec.name}[{', '.join(map(str, shape))}]"

    def arguments(self, length: object) -> str:
        root = "" if self.root is None else f", root={self.root}"
        return f"{self.in_words(length)}{root}, axis={self.axis}"

    def settle(self, out: NDArray | None, data: NDArray | None, blocks: Blocks, *_: object) -> Any:
        if self.row_size:
            counts = [size // self.row_size for _, size in blocks]
        else:
            counts = np.ndarray(len(blocks), _COUNT, data).tolist()
        if data is None:
            assert out is not None
            rows = out if len(out) == sum(counts) else out[: sum(counts)]
        elif out is None:
            rows = np.ndarray((sum(counts), *self.spec.shape[1:]), self.spec.dtype, data)
        else:
            raise self.misfit(len(out), counts)
        return (rows, counts) if self.with_counts else rows

    def check_output(self, out: Spec) -> None:
        """All but its length along the axis must be right."""
        wanted = f"but the result is {self.in_words('*')}"
        if out.name != self.spec.name:
            raise TypeError(f"out has dtype {out.name}, {wanted}")
        others = out.shape[: self.axis] + out.shape[self.axis + 1 :]
        if len(out.shape) != len(self.spec.shape) or others != self.spec.shape[1:]:
            raise ValueError(f"out is {out}, {wanted}")

    def fits(self, length: int, counts: Sequence[int]) -> bool:
        """Whether an `out` of this length along the axis will do."""
        return length >= sum(counts) if self.loose else length == sum(counts)

    def misfit(self, length: int, counts: Sequence[int]) -> ValueError:
        advice = "; with return_counts=True it may be larger" if length > sum(counts) else ""
        result = self.in_words(sum(counts))
        return ValueError(f"out is {self.in_words(length)}, but the result is {result}{advice}")


def all_gather(planner: Planner, x: object, axis: object, out: object, counted: object) -> Request:
    given = numbers.read(x)
    source, number = _rows_first(numbers.source_of(given), axis)
    joining = Joining("all_gather", source.spec, number, source.spec.shape[:1])
    return _join(planner, joining, source, given, out, counted)


def gather(
    planner: Planner, x: object, root: object, axis: object, out: object, counted: object
) -> Request:
    given = numbers.read(x)
    source, number = _rows_first(numbers.source_of(given), axis)
    top = checks.rank(root, "root", planner.size)
    joining = Joining("gather", source.spec, number, source.spec.shape[:1], top)
    return _join(planner, joining, source, given, out, counted)


def all_to_all(
    planner: Planner,
    given: Numbers | Input,
    counts: object,
    axis: int,
    out: object,
    counted: object,
) -> Request:
    """For one axis that is both cut and joined."""
    source = numbers.source_of(given).axis_first(axis)
    rows = checks.counts(counts, planner.size, source.spec.shape[0])
    joining = Joining("all_to_all", source.spec, axis, rows)
    return _join(planner, joining, source, given, out, counted)


def checked_output(out: object, joining: Joining) -> Output | None:
    if out is None:
        return None
    target = Output(out)
    joining.check_output(target.spec)
    return target


def deliver(
    joining: Joining, rows: NDArray, counts: list[int], kind: Kind, target: Output | None
) -> Any:
    """The call's result, from joined rows that may still be in the wrong place or layout."""
    total, axis = len(rows), joining.axis
    if target is None:
        joined = np.ascontiguousarray(np.moveaxis(rows, 0, axis)) if axis else rows
        result = wrap(joined, joining.spec.name, kind)
    else:
        room = np.moveaxis(target.view, axis, 0) if axis else target.view
        if not joining.fits(len(room), counts):
            raise joining.misfit(len(room), counts)
        if not np.may_share_memory(rows, room):
            room[:total] = rows.view(target.spec.dtype)
        result = target.filled() if total == len(room) else target.first(total, axis)
    return (result, counts) if joining.loose else result


def _rows_first(source: Input, axis: object) -> tuple[Input, int]:
    number = checks.axis(axis, "axis", max(len(source.spec.shape), 1))
    return source.axis_first(number), number


def _join(
    planner: Planner,
    joining: Joining,
    source: Input,
    given: Numbers | Input,
    out: object,
    counted: object,
) -> Request:
    """`source` is `given` with the axis in front."""
    loose = checks.flag(counted, "return_counts")
    joining = joining._replace(loose=loose, with_counts=loose)
    # Rows of no bytes can't be counted on arrival, so their number travels instead.
    data = source.dense() if joining.row_size else np.array(joining.rows, _COUNT)
    if isinstance(given, Numbers):
        return _join_numbers(planner, joining, data, given, out)
    target = checked_output(out, joining)
    if joining.root not in (None, planner.rank):
        return [(_recipe(planner, joining), data, None)], _no_counts if loose else None

    direct = joining.axis == 0 and joining.row_size > 0
    into = target.view if target is not None and target.is_dense and direct else None
    if direct and (source.kind is Kind.NUMPY if target is None else into is out):
        return [(_recipe(planner, joining), data, into)], None
    if direct and not loose and source.kind is Kind.TORCH and (target is None or target.is_dense):
        ending = source.wrapper() if target is None else target.finisher()
        return [(_recipe(planner, joining), data, into)], ending

    def finish(joined: tuple[NDArray, list[int]]) -> Any:
        return deliver(joining, *joined, source.kind, target)

    return [(_recipe(planner, joining._replace(with_counts=True)), data, into)], finish


def _join_numbers(
    planner: Planner, joining: Joining, data: NDArray, given: Numbers, out: object
) -> Request:
    target = None if out is None else Output(out)
    if target is not None:
        joining._replace(spec=given.spec_in(target, joining.spec)).check_output(target.spec)

    def finish(joined: Any, everyone: list[_Share] | None) -> Any:
        if everyone is not None:
            joined = _join_exactly(planner.rank, joining, everyone)
        if joining.root not in (None, planner.rank):
            return (None, None) if joining.loose else None
        rows, counts = joined
        if target is not None:
            rows = numbers.fit(rows, target)
        return deliver(joining, rows, counts, Kind.NUMPY, target)

    share = given.values, given.source.spec.shape, joining.rows
    first = _recipe(planner, joining._replace(with_counts=True)), data, None
    return [first, numbers.exact_part(planner, given.flags, share)], finish


def _join_exactly(rank: int, joining: Joining, everyone: list[_Share]) -> tuple[NDArray, list[int]]:
    """It converts every rank's numbers, so that all ranks raise if one does."""
    values = [each for some, _, _ in everyone for each in some]
    flat = lists.to_array(values, (len(values),), "the result", numbers.widest(values))
    blocks = []
    for some, shape, rows in everyone:
        whole, flat = (
            np.moveaxis(flat[: len(some)].reshape(shape or 1), joining.axis, 0),
            flat[len(some) :],
        )
        start = sum(rows[:rank])
        blocks.append(whole[start : start + rows[rank]] if joining.call == "all_to_all" else whole)
    return np.concatenate(blocks), [len(block) for block in blocks]


def _no_counts(_: None) -> tuple[None, None]:
    return None, None


@cached
def _recipe(planner: Planner, joining: Joining) -> _native.Recipe:
    call, spec, _, rows, root = joining[:5]
    draft = Draft(planner, call, joining.arguments(spec.shape[0]), joining.arguments("*"))
    if spec.name in numbers.DTYPES:  # Ranks that all pass Python's numbers may differ in it.
        draft.agreed, draft.known = joining.arguments("*").removeprefix(spec.name), spec.name
    draft.in_sizes = [count * joining.row_size if joining.row_size else 8 for count in rows]
    if call == "all_to_all":
        draft.plan = planner.plan(pairwise.all_to_all, False)
    else:
        draft.plan = raw.gather_plan(planner, root)
    if root in (None, planner.rank):
        draft.learned, draft.loose = planner.size, joining.loose
        draft.settle, draft.always_settles = joining.settle, joining.with_counts
        guess = spec.shaped(rows[planner.rank % len(rows)] * planner.size, *spec.shape[1:])
        if joining.row_size and guess.nbytes <= LARGEST_GUESS:
            draft.result = guess.shape, spec.dtype
    return draft.build()
