"""The `coterie` command."""

from typing import Annotated

import typer

from coterie._tools.cli.bench import bench
from coterie._tools.cli.build import build
from coterie._tools.cli.doctor import doctor
from coterie._tools.cli.run import run
from coterie._tools.cli.status import status

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Options end at the script's name: whatever follows is the script's.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(status)
app.command()(bench)
app.command()(doctor)
app.command()(build)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import PackageNotFoundError, version

        try:
            typer.echo(f"coterie {version('coterie')}")
        except PackageNotFoundError:
            typer.echo("coterie (from a source tree, not installed)")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Fast, checked collectives between the processes of a parallel Python program."""


def main() -> None:
    app(prog_name="coterie")
