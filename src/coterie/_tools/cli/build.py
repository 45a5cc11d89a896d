"""`coterie build`."""

import typer

from coterie._errors import CoterieError


def build() -> None:
    """Compile Coterie's adapters for the installed torch and JAX now, instead of at first use.

    That is for images, and for nodes with no compiler. They go to COTERIE_CACHE_DIR, or else to
    ~/.cache/coterie. The exit status is 1 if one fails, or if there is none to build.
    """
    from coterie._adapters import ADAPTERS, cache

    wanted = []
    for adapter in ADAPTERS:
        try:
            adapter.release()
        except CoterieError as reason:
            typer.echo(f"left out: {reason}", err=True)
        else:
            wanted.append(adapter)
    try:
        for adapter in wanted:
            typer.echo(cache.ensure(adapter))
    except CoterieError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    raise typer.Exit(0 if wanted else 1)
