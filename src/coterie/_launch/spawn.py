"""`coterie.spawn`: checks its arguments and hands the call to an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from coterie._arrays import checks
from coterie._launch import local
from coterie._launch.options import RestartBudget, init_options
from coterie._launch.task import Task

_Result = TypeVar("_Result")


def spawn(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    *,
    timeout: float | None = None,
    transport: str | None = None,
    trust_network: bool | None = None,
    engine: str = "local",
    resources: Mapping[str, float] | None = None,
    max_restarts: int = 0,
    min_ranks: int | None = None,
) -> list[_Result]:
    """Call `fn(world, *args)` on `n` new processes, and return the results in rank order.

    `fn` may be a lambda or a closure, and the calling script needs no main guard. `timeout` (for
    each call on `world`, not for the job), `transport` and `trust_network` go to `coterie.init`.
    What the ranks print reaches `sys.stdout` and `sys.stderr` in whole lines.

    With `engine="ray"` the ranks are actors on a placement group, and `resources` says what each
    needs, such as `{"GPU": 1}`. Each takes one CPU unless `resources` says otherwise.

    If a rank raises, exits or is killed, the others are stopped and `RankError` names it.
    However this call ends, no process that it started is left.

    A function that recovers, with `shrink` and `grow` or with `elastic`, can outlast failures. Up
    to `max_restarts` failed ranks are replaced by newcomers, which call `fn` afresh, and the job
    goes on while `min_ranks` are left, by default `n`. The results are of the ranks that returned.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (world, *args), not {type(fn).__name__}")
    size = checks.count(n, "n")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple or a list, not {type(args).__name__}. "
            "For one argument, write args=(x,)."
        )
    if engine not in ("local", "ray"):
        raise ValueError(f"engine must be 'local' or 'ray', not {engine!r}")
    task = Task(fn, tuple(args), init_options(timeout, transport, trust_network))
    budget = RestartBudget.of(size, max_restarts, min_ranks)
    if engine == "ray":
        from coterie._launch import ray_engine

        return ray_engine.run(task, size, resources, budget)
    if resources is not None:
        raise ValueError("resources is for engine='ray'; the local engine reserves nothing")
    return local.run(task, size, budget)
