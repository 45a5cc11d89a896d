"""Reductions of Python's numbers: when the kernels are exact for them, and what to do if not."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from coterie._arrays import dtypes, lists
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Spec, wrap
from coterie._calls import numbers, ops
from coterie._calls.numbers import Numbers
from coterie._calls.recipe import Part, Planner
from coterie._errors import MismatchError
from coterie._plans.topology import Topology

Values = Sequence[Any]

CARRIERS = ("int64", "float64")
"""Their plans are alike, so a call's signature leaves out which of them a rank has."""

_ON_INTS_AND_FLOATS = ("sum", "prod", "min", "max", "any", "all")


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


class Words(NamedTuple):
    arguments: str
    agreed: str


class Batch:
    """The inputs of all_reduce_many, of which any may be Python's numbers."""

    def __init__(self, xs: Sequence[object], op: str, topology: Topology) -> None:
        self._op, self._topology, self._flags = op, topology, 0
        self.sources: list[Input] = []
        self.numbers: dict[int, Numbers] = {}
        self._carriers: list[str | None] = []  # None where no dtype holds the numbers.
        for i, x in enumerate(xs):
            given, flags = read(x, op, f"xs[{i}]"), 0
            if isinstance(given, Numbers):
                self.numbers[i] = given
                given, flags = carried(given, op, topology.size)
            self._flags |= flags
            self.sources.append(given)
            self._carriers.append(None if flags & numbers.MIXED else given.spec.name)

    def packs_of(self, i: int) -> Sequence[str]:
        """A scalar has a place among the ints and the floats, since ranks may differ in that."""
        spec = self.sources[i].spec
        either = not spec.shape and spec.name in CARRIERS and self._op in _ON_INTS_AND_FLOATS
        return CARRIERS if either else (spec.name,)

    def words(self) -> Words:
        specs = [str(source.spec) for source in self.sources]
        agreed = [spec if len(self.packs_of(i)) == 1 else "number" for i, spec in enumerate(specs)]
        return Words(*(f"[{', '.join(each)}], op={self._op}" for each in (specs, agreed)))

    def target(self, i: int, out: object) -> Output:
        target, source = Output(out, f"out[{i}]"), self.sources[i]
        if (given := self.numbers.get(i)) is None:
            return target.expect(source.spec)
        return target.expect(given.spec_in(target, result_spec(given, source, self._op)))

    def exact_parts(self, planner: Planner) -> list[Part]:
        values = {i: given.values for i, given in self.numbers.items()}
        share = values, self._carriers, self.words().arguments
        return [numbers.exact_part(planner, self._flags, share)] if values else []

    def correct(self, results: list[Any], shares: list[Any]) -> None:
        """Replace the kernels' result wherever all ranks have passed Python's numbers."""
        values, carriers, texts = zip(*shares, strict=True)
        for i, names in enumerate(zip(*carriers, strict=True)):
            if all(i in each for each in values):
                everyone = [each[i] for each in values]
                total = reduce(self._op, self._topology, everyone)
                results[i] = shaped(total, self.numbers[i], everyone)
            elif len(set(names)) > 1:
                raise MismatchError(
                    f"xs[{i}] of all_reduce_many is an array on some ranks, and its dtype doesn't "
                    "suit what others have. Pass one dtype, or Python's numbers on all ranks.",
                    {rank: f"all_reduce_many({text})" for rank, text in enumerate(texts)},
                )

    def deliver(self, i: int, result: Any, target: Output | None) -> Any:
        if i in self.numbers:
            return deliver(result, self.numbers[i], self._op, target)
        _, spec, kind = self.sources[i]
        return target.take(result) if target else wrap(result.view(spec.dtype), spec.name, kind)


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
