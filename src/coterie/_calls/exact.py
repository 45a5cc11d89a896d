"""Reductions of Python's numbers: when the kernels are exact for them, and what to do if not."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coterie._arrays import dtypes, lists
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Spec, wrap
from coterie._calls import numbers, ops
from coterie._calls.numbers import Numbers
from coterie._plans.topology import Topology

Values = Sequence[Any]

CARRIERS = ("int64", "float64")
"""Their plans are alike, so a call's signature leaves out which of them a rank has."""


def read(value: object, op: str, what: str = "x") -> Numbers | Input:
    """As `numbers.read`, but what the kernels can't mix with ints and floats is an array."""
    given = numbers.read(value, what)
    if isinstance(given, Input):
        if given.spec.shape or given.spec.name != "bool":
            return given
        # Another rank may pass Python's bool for this one, and that travels as an int.
        ops.reduction(op, "bool", 1)
        return Numbers(given, [bool(given.view)])
    spec = given.source.spec
    only_flags = spec.name == "bool" and spec.shape and op not in ("sum", "avg")
    if only_flags or spec.name == "complex128":
        return given.source
    return given if given.fits or complex not in map(type, given.values) else Input.of(value, what)


def carried(given: Numbers, op: str, ranks: int) -> tuple[Input, int]:
    """The int64 or float64 that the kernels get, and the flags that go with it."""
    view, spec, kind = given.source
    floats = spec.name == "float64" or op == "avg"
    if spec.name == "int64":
        largest = max(-min(given.values), max(given.values)) if view.size else 0
    elif spec.name == "float64" and int not in map(type, given.values):
        largest = 0
    else:
        largest = max((abs(each) for each in given.values if type(each) is not float), default=0)
    flags = given.flags
    if largest > limit(op, ranks, floats):
        flags |= numbers.MAY_OVERFLOW
    if spec.name == "uint64" and not floats:
        flags |= numbers.MIXED
    carrier = CARRIERS[floats]
    sent = given.source if spec.name == carrier else numbers.as_input(view.astype(carrier), kind)
    return sent, flags


def name_of_carrier(sent: Input, flags: int) -> str | None:
    """None if no dtype holds the numbers."""
    return None if flags & numbers.MIXED else sent.spec.name


def limit(op: str, ranks: int, floats: bool) -> int:
    """If no rank's integers are larger than this, no step of the reduction overflows or rounds."""
    bits = 53 if floats else 62
    if op == "prod":
        return 1 << bits // ranks
    return (1 << bits) // ranks if op in ("sum", "avg") else 1 << bits


def result_spec(given: Numbers, sent: Input, op: str) -> Spec:
    """The result's type, if all ranks pass numbers like these and it is in range."""
    return given.source.spec if _stays_bool(given, op) else sent.spec


def reduce(op: str, topology: Topology, everyone: Sequence[Values]) -> list[Any]:
    """Each rank's values combined in the order of the kernels, which matters for floats."""
    hosts = [_pairwise(op, [everyone[rank] for rank in host]) for host in topology.hosts]
    return _finished(op, _pairwise(op, hosts), len(everyone))


def scan(op: str, everyone: Sequence[Values]) -> list[list[Any]]:
    """The inclusive result of each rank."""
    totals = itertools.accumulate(everyone, lambda a, b: list(map(_COMBINE[op], a, b)))
    return [_finished(op, total, len(everyone)) for total in totals]


def shaped(total: Values, given: Numbers, everyone: Sequence[Values]) -> Any:
    """One number as it is, and a list as an array. All ranks call it, so that all or none raise."""
    shape = given.source.spec.shape
    if not shape:
        return total[0]
    least = float if numbers.widest(*everyone) is float else int
    return lists.to_array(total, shape, "the result", least)


def deliver(result: Any, given: Numbers, op: str, target: Output | None) -> Any:
    """The call's result, from an array of the kernels or from what `shaped` gave."""
    kind = given.source.kind
    if not given.source.spec.shape:
        number = result.item() if isinstance(result, np.ndarray) else result
        if _stays_bool(given, op) and number in (0, 1):
            number = bool(number)
        if kind is Kind.PYTHON_SCALAR and target is None:
            return number
        if kind is Kind.NUMPY_SCALAR and target is None and type(number) is float:
            return np.float64(number)
        result = lists.to_array([number], (), "the result")
    array: NDArray = result
    if target is None:
        return wrap(array, dtypes.name_of(array.dtype), kind)
    return target.take(numbers.fit(array, target))


def _stays_bool(given: Numbers, op: str) -> bool:
    return given.source.spec.name == "bool" and op not in ("sum", "avg")


def _pairwise(op: str, level: Sequence[Values]) -> Values:
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        carried_up = level[len(level) & ~1 :]
        level = [*(list(map(_COMBINE[op], a, b)) for a, b in pairs), *carried_up]
    return level[0]


def _finished(op: str, total: Values, ranks: int) -> list[Any]:
    if op == "avg":
        total = [each / ranks for each in total]
    elif op in ("any", "all"):
        total = [int(bool(each)) for each in total]
    return [math.nan if each != each else +each for each in total]  # The + makes a bool an int.


def _extreme(choose: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """Unlike Python's own, it propagates NaN and puts -0 below +0."""

    def combine(a: Any, b: Any) -> Any:
        if a != a or b != b:
            return math.nan
        return (
            choose(a, b, key=lambda zero: math.copysign(1, zero)) if a == b == 0 else choose(a, b)
        )

    return combine


_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": _extreme(min),
    "max": _extreme(max),
    "any": lambda a, b: a or b,
    "all": lambda a, b: a and b,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}
