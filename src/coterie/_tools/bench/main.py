"""One run of the command: check what can be checked, find ranks, measure, and write the results."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import coterie
from coterie._tools.bench import plot
from coterie._tools.bench.measure import measure
from coterie._tools.bench.options import BenchOptions
from coterie._tools.bench.report import Report
from coterie._tools.bench.values import find_dtype

DEFAULT_RANKS = 2


class UsageError(Exception):
    """The options can't work. Nothing has been measured."""


@dataclass(frozen=True)
class Outputs:
    json: bool
    text: Path | None
    plot: Path | None

    def problem(self) -> str | None:
        try:
            if self.plot:
                plot.check(self.plot)
            for path in filter(None, (self.text, self.plot)):
                existed = os.path.lexists(path)
                path.open("ab").close()
                if not existed:
                    path.unlink()
        except ValueError as error:
            return str(error)
        except OSError as error:
            return f"can't write {error.filename}: {error.strerror}"
        return None

    def write(self, report: Report) -> None:
        text = report.json() if self.json else report.table()
        if self.text:
            self.text.write_text(text + "\n")
        else:
            print(text, flush=True)
        if self.plot:
            plot.draw(report, self.plot)


def run(options: BenchOptions, ranks: int | None, transport: str | None, outputs: Outputs) -> int:
    """Return how many values were wrong. Uses the launcher's world if there is one."""
    try:
        world = coterie.init(transport=transport)
    except ValueError as error:
        raise UsageError(str(error)) from None
    with world:
        if problem := _problem(world, options, ranks, outputs):
            raise UsageError(problem)
        if world.size > 1:
            ranks, rows = world.size, measure(world, options)
        else:
            ranks = ranks or DEFAULT_RANKS
            rows = coterie.spawn(measure, ranks, (options,), transport=transport)[0]
        transport = transport or os.environ.get("COTERIE_TRANSPORT") or "auto"
        report = Report(options, ranks, transport, rows)
        if world.rank == 0:
            outputs.write(report)
        # A launcher stops every rank once one has failed, so none may leave before the report.
        world.barrier()
    return report.wrong


def _problem(
    world: coterie.Group, options: BenchOptions, ranks: int | None, outputs: Outputs
) -> str | None:
    if world.size > 1 and ranks not in (None, world.size):
        return f"-n is {ranks}, but the launcher started {world.size} ranks. Leave -n out."
    if options.device == "cuda" and (
        lacks := set(world.all_gather_object(_lack_of_cuda())) - {None}
    ):
        return f"--device cuda can't work: {min(lacks)}"
    try:
        sample = np.zeros(1, find_dtype(options.dtype))
        if options.collective.reduces:
            world.all_reduce(sample, options.op)
    except (TypeError, ValueError) as error:
        return str(error)
    # Only rank 0 writes, and other hosts may lack its folders and packages.
    found: str | None = world.broadcast_object(outputs.problem() if world.rank == 0 else None)
    return found


def _lack_of_cuda() -> str | None:
    from coterie._cuda import devices
    from coterie._cuda.interface import UnavailableError

    try:
        devices.driver()
        import torch
    except UnavailableError as error:
        return str(error)
    except ImportError:
        return "it needs torch, built for CUDA: pip install torch"
    return None if torch.cuda.is_available() else "torch finds no GPU; install its build for CUDA"
