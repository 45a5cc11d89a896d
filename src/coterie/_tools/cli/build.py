"""`coterie build`."""

import typer

from coterie._errors import CoterieError


def build() -> None:
    """Compile the backend for the installed torch now, instead of at its first use.

    That is for images, and for nodes with no compiler. It goes to COTERIE_CACHE_DIR, or else to
    ~/.cache/coterie.
    """
    from coterie._adapters import ADAPTERS, cache

    installed = [adapter for adapter in ADAPTERS if adapter.is_installed()]
    try:
        for adapter in installed or ADAPTERS:
            typer.echo(cache.ensure(adapter))
    except CoterieError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
