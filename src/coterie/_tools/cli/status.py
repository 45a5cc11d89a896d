"""The options of `coterie status`."""

import math
from typing import Annotated

import typer

from coterie._errors import CoterieError


def status(
    job: Annotated[
        str | None,
        typer.Argument(help="A job's name, a rank's pid, or with the token a rank's host:port."),
    ] = None,
    recent: Annotated[
        int, typer.Option(min=0, help="Also show this many of each rank's past calls.")
    ] = 0,
    stuck_after: Annotated[
        float, typer.Option(min=0, help="Seconds after which a wait needs explaining.")
    ] = 1.0,
    timeout: Annotated[
        float, typer.Option(min=0.01, max=3600, help="Seconds that a rank has to answer.")
    ] = 3.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List this user's jobs on this host. For one, show each rank's call, and why it is stuck."""
    from coterie._tools.status.main import report

    if math.isnan(timeout + stuck_after):
        raise typer.BadParameter("nan is not a number of seconds")
    try:
        text = report(job, timeout=timeout, patience=stuck_after, recent=recent, as_json=as_json)
    except (CoterieError, OSError, ValueError) as error:
        typer.echo(f"coterie status: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(text)
