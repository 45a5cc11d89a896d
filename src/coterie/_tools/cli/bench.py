"""The options of `coterie bench`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from coterie._errors import CoterieError
from coterie._tools.bench.options import BenchOptions, Collective, parse_size, size_range


class Transport(StrEnum):
    auto = "auto"
    shm = "shm"
    tcp = "tcp"
    verbs = "verbs"


class DeviceKind(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def bench(
    collective: Annotated[
        Collective, typer.Argument(metavar="COLLECTIVE", help="The call to time.")
    ] = Collective.all_reduce,
    ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks", "-n", min=1, help="How many ranks.", show_default="2, or the launcher's"
        ),
    ] = None,
    min_size: Annotated[
        str, typer.Option("--min-size", "-b", metavar="BYTES", help="Such as 8, 64K or 16M.")
    ] = "8",
    max_size: Annotated[
        str, typer.Option("--max-size", "-e", metavar="BYTES", help="No size is above this.")
    ] = "64M",
    factor: Annotated[
        int, typer.Option("--factor", "-f", min=2, help="The step from one size to the next.")
    ] = 2,
    dtype: Annotated[str, typer.Option("--dtype", "-d", help="The elements' type.")] = "float32",
    op: Annotated[str, typer.Option("--op", "-o", help="For collectives that reduce.")] = "sum",
    shared: Annotated[bool, typer.Option("--shared", help="Use Group.empty arrays.")] = False,
    device: Annotated[
        DeviceKind, typer.Option(help="With cuda, torch's NCCL and Gloo are timed too.")
    ] = DeviceKind.cpu,
    transport: Annotated[
        Transport | None, typer.Option(help="As in coterie.init.", show_default=False)
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each size.")] = 0.1,
    json: Annotated[bool, typer.Option("--json", help="Give JSON instead of a table.")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the table or JSON here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw time and bandwidth (matplotlib).")
    ] = None,
) -> None:
    """Time a collective over a range of sizes, and check its results.

    Under a launcher, the launcher's ranks are used. The exit status is 1 if any value is wrong.
    """
    from coterie._tools.bench import main

    if not 0 < seconds <= 60:
        raise typer.BadParameter("must be above 0 and at most 60", param_hint="--seconds")
    try:
        sizes = size_range(parse_size(min_size), parse_size(max_size), factor)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if shared and device is DeviceKind.cuda:
        raise typer.BadParameter("shared arrays are in host memory", param_hint="--device")
    options = BenchOptions(collective, sizes, dtype, op, shared, seconds, device.value)
    outputs = main.Outputs(json, output, plot)
    try:
        wrong = main.run(options, ranks, transport.value if transport else None, outputs)
    except main.UsageError as error:
        raise typer.BadParameter(str(error)) from None
    except (CoterieError, OSError) as error:
        typer.echo(f"{type(error).__name__}: {error}", err=True)
        raise typer.Exit(1) from None
    raise typer.Exit(1 if wrong else 0)
