"""The methods that both kinds of iterator have: their checks, and the stages that they add."""

from __future__ import annotations

from typing import Any, NamedTuple

from coterie._arrays import checks
from coterie.iter import _checks, _stages
from coterie.iter._stages import Stage


class Step(NamedTuple):
    method: str
    stages: tuple[Stage, ...]
    fn: Any = None  # The caller's function, if the method takes one.
    shown: object = ""  # The argument that shows in the iterator's name.

    def __str__(self) -> str:
        return f".{self.method}({self.shown})"


def transform(fn: object) -> Step:
    _checks.function("transform", fn)
    return Step("transform", ((_stages.transform, fn),), fn)


def for_each(fn: object, max_concurrency: object, resources: object) -> Step:
    _checks.function("for_each", fn)
    limit = checks.count(max_concurrency, "max_concurrency", 0)
    return Step("for_each", ((_stages.for_each, fn, limit, _checks.resources(resources)),), fn)


def keep(fn: object) -> Step:
    _checks.function("filter", fn)
    return Step("filter", ((_stages.keep, fn),), fn)


def batch(n: object) -> Step:
    return Step("batch", ((_stages.batch, checks.count(n, "n")),), shown=n)


def flatten() -> Step:
    return Step("flatten", ((_stages.flatten,),))


def combine(fn: object) -> Step:
    _checks.function("combine", fn)
    return Step("combine", for_each(fn, 1, None).stages + flatten().stages, fn)
