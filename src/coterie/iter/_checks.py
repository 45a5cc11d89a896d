"""Checks on arguments, so that a bad one raises at the call that has it."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

from coterie.iter import _pickles


def amount(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be 0 or more, and finite, not {value}")
    return float(value)


def function(call: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{call} needs a function, not {type(fn).__name__}")


def portable_function(call: str, fn: object) -> _pickles.Pickled:
    function(call, fn)
    name = getattr(fn, "__qualname__", None) or repr(fn)
    return _pickles.dumps(fn, f"the function {name} given to {call}, or something that it uses")


def resources(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"resources must be a dict such as {{'num_cpus': 0.5}}, not {value!r}")
    options = dict(value or {})
    for name in options.keys() & {"num_cpus", "num_gpus", "memory"}:
        if options[name] is not None:
            amount(f"resources[{name!r}]", options[name])
    return options


def seed(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if hasattr(value, "__index__"):
        return operator.index(value)
    raise TypeError(f"seed must be an integer or None, not {value!r}")


def engine(value: object) -> None:
    if value not in (None, "local", "ray"):
        raise ValueError(f"engine must be 'local', 'ray' or None, not {value!r}")
