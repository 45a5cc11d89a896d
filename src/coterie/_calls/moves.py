"""The collectives that only move arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie._arrays import checks, lists
from coterie._arrays.inputs import Input, NDArray, Output, Shape, in_words
from coterie._calls import numbers
from coterie._calls.numbers import Numbers
from coterie._calls.prepared import Prepared, prepare
from coterie._plans.planner import Planner

_Share = tuple[Sequence[Any], Shape, tuple[int, ...]]
"""A rank's Python numbers, their shape, and the rows in each block that it sends."""


def spread(planner: Planner, call: str, x: object, **options: Any) -> Prepared:
    """broadcast or scatter."""
    # Python's numbers have no dtype that must agree, unless some rank passes an array.
    flags = numbers.NUMBERS if isinstance(x, numbers.TYPES) else 0
    return prepare(planner, call, x=x, numbers=(flags, None), **options)


def as_room(buffer: object) -> NDArray:
    """The memory of recv_into's buffer, with elements that nothing would convert."""
    view = Output(buffer, "buffer").view
    return view.view(f"V{view.itemsize}")


def shift(planner: Planner, x: object, by: object, periodic: object, out: object) -> Prepared:
    step = checks.integer(by, "by")
    if abs(step) >= 2**63:  # The core takes 64 bits, and this goes just as far.
        step = step % planner.size + (1 if step > 0 else -2) * planner.size
    return prepare(planner, "shift", x=x, by=step, periodic=periodic, out=out)


def gather(
    planner: Planner, x: object, axis: object, out: object, counted: object, **root: Any
) -> Prepared:
    """Without a `root`, it is an all_gather."""
    call, given = "gather" if root else "all_gather", numbers.read(x)
    if isinstance(given, Input):
        return prepare(planner, call, x=given, axis=axis, out=out, return_counts=counted, **root)
    shape = given.source.spec.shape or (1,)
    number = checks.axis(axis, "axis", len(shape))
    joining = _Joining(planner, call, given, number, shape[number : number + 1], out, counted)
    return joining.prepare(axis=number, **root)


def all_gather_of_lengths(
    planner: Planner, x: object, counts: object, axis: object, out: object, counted: object
) -> Prepared:
    options: dict[str, Any] = {"counts": counts, "axis": axis, "return_counts": counted}
    return prepare(planner, "all_gather", x=Input.of(x), out=out, **options)


def all_to_all(
    planner: Planner, x: object, out: object, counted: object, **options: Any
) -> Prepared:
    is_list = isinstance(x, list | tuple) and any(map(_is_array, x))
    given = checks.items(x, "x") if is_list else numbers.read(x)
    if isinstance(given, Numbers):
        shape = given.source.spec.shape
        split, concat = checks.axes(shape, options["split_axis"], options["concat_axis"])
        if split == concat:
            rows = options["counts"] = checks.counts(options["counts"], planner.size, shape[split])
            return _Joining(planner, "all_to_all", given, split, rows, out, counted).prepare(
                **options
            )
        given = Input.of(x)
    return prepare(planner, "all_to_all", x=given, out=out, return_counts=counted, **options)


def _is_array(value: object) -> bool:
    return not isinstance(value, int | float | complex | np.generic | list | tuple | None)


class _Joining:
    """Rows of Python's numbers, whose dtype is known only once all ranks' are there."""

    def __init__(
        self,
        planner: Planner,
        call: str,
        given: Numbers,
        axis: int,
        rows: tuple[int, ...],
        out: object,
        counted: object,
    ) -> None:
        self._planner, self._call, self._given = planner, call, given
        self._axis, self._rows = axis, rows
        self._loose = checks.flag(counted, "return_counts")
        self._target = target = None if out is None else Output(out)
        if target is not None:
            spec = given.spec_in(target, given.source.spec)
            check_joined_out(
                target.spec.name, target.spec.shape, spec.name, spec.shape or (1,), axis
            )

    def prepare(self, **options: Any) -> Prepared:
        given = self._given
        share = given.values, given.source.spec.shape, self._rows
        self._root = options.get("root", self._planner.rank)
        options |= {"numbers": (given.flags, share), "finish": self._finish}
        return prepare(
            self._planner, self._call, x=given.source.view, return_counts=True, **options
        )

    def _finish(self, joined: Any, everyone: list[_Share] | None) -> Any:
        result, counts = joined if everyone is None else self._join_exactly(everyone)
        if self._root != self._planner.rank:
            result = counts = None
        elif (target := self._target) is not None:
            result, room = numbers.fit(result, target), target.spec.shape[self._axis]
            if sum(counts) > room or (sum(counts) < room and not self._loose):
                raise misfit(target.spec.name, target.spec.shape, self._axis, sum(counts))
            result = target.take(result, sum(counts), self._axis)
        return (result, counts) if self._loose else result

    def _join_exactly(self, everyone: list[_Share]) -> tuple[NDArray, list[int]]:
        """It converts every rank's numbers, so that all ranks raise if one does."""
        values = [each for some, _, _ in everyone for each in some]
        flat = lists.to_array(values, (len(values),), "the result", numbers.widest(values))
        blocks, rank = [], self._planner.rank
        for some, shape, rows in everyone:
            block, flat = flat[: len(some)].reshape(shape or 1), flat[len(some) :]
            if self._call == "all_to_all":
                block = block.take(range(sum(rows[:rank]), sum(rows[: rank + 1])), self._axis)
            blocks.append(block)
        return np.concatenate(blocks, self._axis), [block.shape[self._axis] for block in blocks]


def check_joined_out(name: str, shape: Shape, joined_name: str, joined: Shape, axis: int) -> None:
    """All but its length along the axis must be right."""
    wanted = f"but the result is {in_words(joined_name, joined, axis)}"
    if name != joined_name:
        raise TypeError(f"out has dtype {name}, {wanted}")
    if len(shape) != len(joined) or in_words("", shape, axis) != in_words("", joined, axis):
        advice = ". Inputs are joined along an axis that they have: to stack them, pass x[None]"
        stacks = len(shape) == len(joined) + 1
        raise ValueError(f"out is {in_words(name, shape)}, {wanted}{advice * stacks}")


def misfit(name: str, shape: Shape, axis: int, length: int) -> ValueError:
    """For an `out` that proves too short or too long."""
    advice = "; with return_counts=True it may be larger" if shape[axis] > length else ""
    result = in_words(name, (*shape[:axis], length, *shape[axis + 1 :]))
    return ValueError(f"out is {in_words(name, shape)}, but the result is {result}{advice}")
