"""Reductions by a Python function. The values are gathered, and each rank applies it itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from coterie._arrays import checks
from coterie._arrays.inputs import Input, Output
from coterie._calls.prepared import Prepared, Words, prepare
from coterie._plans.planner import Planner

Function = Callable[[Any, Any], Any]


def reduction(
    planner: Planner,
    call: str,
    x: object,
    op: Function,
    out: object,
    root: object = 0,
    exclusive: object = False,
) -> Prepared:
    """all_reduce, reduce or scan."""
    # A function's name is all that ranks can compare of it.
    name = getattr(op, "__qualname__", None) or getattr(op, "__name__", type(op).__name__)
    arguments, count = f"an object, op={name}", planner.size
    if call == "reduce":
        root = checks.rank(root, "root", planner.size)
        arguments += f", {root=}"
    elif call == "scan":
        exclusive = checks.flag(exclusive, "exclusive")
        arguments += f", {exclusive=}"
        count = planner.rank + 1 - exclusive
    target = None if out is None else Output(out)

    def finish(values: list[Any] | None) -> Any:
        if values is None or count == 0:
            return None
        total = functools.reduce(op, values[:count])
        if target is None:
            return total
        result = Input.of(total, "the result of op")
        return target.expect(result.spec).take(result.dense())

    gather = "gather_object" if call == "reduce" else "all_gather_object"
    return prepare(planner, gather, obj=x, root=root, finish=finish, words=Words(call, arguments))
