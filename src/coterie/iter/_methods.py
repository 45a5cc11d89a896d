"""The methods that both kinds of iterator have: their checks, and the stages that they add."""

from __future__ import annotations

from typing import Any, NamedTuple

from coterie._arrays import checks
from coterie.iter import _checks, _stages
from coterie.iter._stages import Stage


class Method(NamedTuple):
    name: str
    stages: tuple[Stage, ...]
    fn: Any = None  # The caller's function, if the method takes one.
    shown: object = ""  # The argument that shows in the iterator's name.

    def __str__(self) -> str:
        return f".{self.name}({self.shown})"


def transform(fn: object) -> Method:
    _checks.function("transform", fn)
    return Method("transform", ((_stages.transform, fn),), fn)


def for_each(fn: object, max_concurrency: object, resources: object) -> Method:
    _checks.function("for_each", fn)
    limit = checks.count(max_concurrency, "max_concurrency", 0)
    return Method("for_each", ((_stages.for_each, fn, limit, _checks.resources(resources)),), fn)


def keep(fn: object) -> Method:
    _checks.function("filter", fn)
    return Method("filter", ((_stages.keep, fn),), fn)


def batch(n: object) -> Method:
    return Method("batch", ((_stages.batch, checks.count(n, "n")),), shown=n)


def flatten() -> Method:
    return Method("flatten", ((_stages.flatten,),))


def combine(fn: object) -> Method:
    _checks.function("combine", fn)
    return Method("combine", for_each(fn, 1, None).stages + flatten().stages, fn)
