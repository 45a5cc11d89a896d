"""`coterie doctor`."""

import traceback

import typer

from coterie._errors import CoterieError


def doctor() -> None:
    """Report what this host offers. Under a launcher, also test every link between its ranks.

    The exit status is 1 if the job can't start, or a link fails or delivers wrong data.
    """
    from coterie._tools.doctor import main

    try:
        healthy = main.run()
    except (CoterieError, OSError, ValueError) as error:
        typer.echo("".join(traceback.format_exception_only(error)).strip(), err=True)
        raise typer.Exit(1) from None
    raise typer.Exit(0 if healthy else 1)
