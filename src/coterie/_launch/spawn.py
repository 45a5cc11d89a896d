"""`coterie.spawn`: checks its arguments and hands the call to an engine."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from coterie._launch import local
from coterie._launch.task import Task

_Result = TypeVar("_Result")

_ENGINES: dict[str, Callable[[Task, int], list[Any]]] = {"local": local.run}
_TRANSPORTS = ("auto", "shm", "tcp", "verbs")


def spawn(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    *,
    timeout: float | None = None,
    transport: str | None = None,
    engine: str = "local",
) -> list[_Result]:
    """Call `fn(world, *args)` on `n` new processes, and return the results in rank order.

    `fn` may be a lambda or a closure, and the calling script needs no main guard. `timeout` (for
    each call on `world`, not for the job) and `transport` go to `coterie.init`. What the ranks
    print reaches `sys.stdout` and `sys.stderr` in whole lines.

    If a rank raises, exits or is killed, the others are stopped and `RankError` names it.
    However this call ends, no process that it started is left.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (world, *args), not {type(fn).__name__}")
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be a whole number of ranks, not {n!r}")
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple or a list, not {type(args).__name__}. "
            "For one argument, write args=(x,)."
        )
    if engine == "ray":
        raise ValueError("this version of Coterie has no Ray engine. Use engine='local'.")
    if engine not in _ENGINES:
        raise ValueError(f"engine must be {' or '.join(map(repr, _ENGINES))}, not {engine!r}")
    task = Task(fn, tuple(args), _init_options(timeout, transport))
    return _ENGINES[engine](task, operator.index(n))


def _init_options(timeout: object, transport: object) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
        if not float(timeout) >= 0:
            raise ValueError(f"timeout must be 0 seconds or more, not {timeout}")
        options["timeout"] = float(timeout)
    if transport is not None:
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, not {transport!r}")
        options["transport"] = transport
    return options
