"""The options of `coterie run`."""

import math
import os
from typing import Annotated

import typer

from coterie._launch.job import GRACE_SECONDS
from coterie._launch.options import RestartBudget
from coterie._launch.script import Tracer, run_script


def run(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    ranks: Annotated[int, typer.Option("--ranks", "-n", min=1, help="How many ranks to start.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on untouched.")] = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="Run a module, as python -m does.")
    ] = False,
    bind: Annotated[
        bool, typer.Option("--bind", help="Pin each rank to its own cores, by NUMA node.")
    ] = False,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds between asking ranks to stop and killing them.")
    ] = GRACE_SECONDS,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="Replace this many failed ranks, while the others go on.")
    ] = 0,
    min_ranks: Annotated[
        int | None, typer.Option(min=1, help="Go on after failures while this many ranks are left.")
    ] = None,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a timeline of all ranks' calls.")
    ] = None,
    mpi4py: Annotated[
        bool, typer.Option("--mpi4py", help="Make `from mpi4py import MPI` give coterie.mpi's.")
    ] = False,
) -> None:
    """Run a script on several ranks. If one fails, say which and stop the rest."""
    if math.isnan(grace):
        raise typer.BadParameter("nan is not a number of seconds", param_hint="--grace")
    if not module and not os.path.exists(script):
        raise typer.BadParameter(
            f"there is no file {script!r}. Give a Python script, or -m and a module.",
            param_hint="script",
        )
    if min_ranks is not None and min_ranks > ranks:
        raise typer.BadParameter(f"it is more than the {ranks} ranks", param_hint="--min-ranks")
    budget = RestartBudget.of(ranks, max_restarts, min_ranks)
    arguments = ["-m" if module else "--", script, *(args or [])]
    if mpi4py:
        arguments = ["-m", "coterie.mpi", *arguments]
    tracer = None if trace is None else _tracer(trace)
    raise typer.Exit(
        run_script(arguments, ranks, bind=bind, grace=grace, budget=budget, tracer=tracer)
    )


def _tracer(path: str) -> Tracer:
    from coterie._tools.trace import tracer

    if path.endswith(".py"):
        raise typer.BadParameter(f"it would overwrite {path!r}", param_hint="--trace")
    try:
        return tracer.Tracer(path)
    except OSError as error:
        raise typer.BadParameter(f"can't write it: {error}", param_hint="--trace") from None
