"""Compare Coterie with Open MPI, MPICH, Intel MPI, Gloo and a bare C loop.

Tables go to standard output as Markdown, progress to standard error.
"""

import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from driver import machine, network, plot
from driver.builds import Build, find_build
from driver.contenders import BASELINE, CONTENDERS, add_baseline
from driver.install import ISOLATED, UnavailableError
from driver.job import JobError
from driver.report import Result, progress, table
from driver.settings import Settings
from driver.sweep import Sweep
from suites import CASES, PEERS, SUITES

DISTURBED = 0.05


def _names(known: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    def names(text: str) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(text.split(",")))
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return chosen

    return names


def _size(text: str) -> int:
    if match := re.fullmatch(r"(\d+) ?([KMG]?)(i?B)?", text, re.IGNORECASE):
        nbytes = int(match[1]) << 10 * ["", "K", "M", "G"].index(match[2].upper())
        if nbytes and nbytes % 8 == 0:
            return nbytes
    raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of 8 bytes, such as 8, 1K or 16M")


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({_size(size) for size in text.split(",")}))


def _cores(text: str) -> tuple[int, ...]:
    return tuple(map(int, _names([str(cpu) for cpu in sorted(os.sched_getaffinity(0))])(text)))


def _build(text: str) -> Build:
    try:
        return find_build(text)
    except UnavailableError:
        message = f"{text!r} is neither the path of an interpreter nor a git revision"
        raise argparse.ArgumentTypeError(message) from None


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", type=_names(SUITES), default=tuple(SUITES), help=", ".join(SUITES))
    add(
        "--contenders",
        type=_names(CONTENDERS),
        default=tuple(CONTENDERS),
        help=", ".join(CONTENDERS),
    )
    add(
        "--baseline",
        type=_build,
        metavar="PYTHON_OR_REVISION",
        help="another Coterie to compete: an interpreter that has it, or a git revision to build",
    )
    add(
        "--cases",
        type=lambda text: tuple(text.split(",")),
        help=f"names or patterns such as barrier,'*_object', in {', '.join(CASES)} (default: all)",
    )
    add("--ranks", type=int, default=2, help="for whole programs (default: %(default)s)")
    add("--sizes", type=_sizes, help="such as 8,1K,16M (default: each suite's own)")
    add("--rounds", type=int, default=9, help="default: %(default)s")
    add("--ms", type=float, default=20, help="a contender's time in a round (default: %(default)s)")
    add("--cores", type=_cores, default=machine.two_cores(), help="such as 0,1 (default: two)")
    add("--json", type=Path, metavar="FILE", help="write every round's measurements")
    add("--plot", type=Path, metavar="FILE", help="draw the first suite that covers several sizes")
    options = parser.parse_args()

    if min(options.rounds, options.ranks) < 1 or not options.ms > 0:
        parser.error("--rounds, --ranks and --ms must be positive")
    cases = [case for suite in options.suites for case in CASES.get(suite, ())]
    for pattern in options.cases or ():
        if not fnmatch.filter(cases, pattern):
            known = ", ".join(cases) or "these suites have none"
            parser.error(f"--cases: {pattern!r} matches no case ({known})")
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            parser.error(f"can't write {path}")
    if options.plot:
        if importlib.util.find_spec("matplotlib") is None:
            parser.error("--plot needs matplotlib: pip install matplotlib")
        if options.plot.suffix not in (".png", ".svg", ".pdf"):
            parser.error("--plot writes .png, .svg or .pdf")
        if not any(isinstance(SUITES[name], Sweep) for name in options.suites):
            parser.error("--plot needs a suite that covers several sizes")
    return options


def _set_up(options: argparse.Namespace) -> Settings:
    """Install the peers, which needs the network, and then leave the network."""
    contenders = options.contenders
    if options.baseline:
        try:
            options.baseline.install()
        except UnavailableError as reason:
            sys.exit(f"The baseline can't run: {reason}")
        add_baseline(options.baseline)
        contenders += (BASELINE,)
    seconds, cases = options.ms / 1e3, options.cases or ("*",)
    settings = Settings(contenders, options.sizes, options.rounds, seconds, cases, options.ranks)
    if ISOLATED not in os.environ:
        problems: list[str] = []
        needed = {name for suite in options.suites for name in PEERS.get(suite, ())}
        settings.available(sorted(needed), problems)
        for problem in problems:
            progress(problem)
        try:
            network.isolate()
        except UnavailableError as reason:
            progress(f"Running in the host's network namespace: {reason}")
    os.sched_setaffinity(0, options.cores)
    return settings


def main() -> int:
    options = _parse()
    settings = _set_up(options)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    facts = machine.describe()
    if options.baseline:
        facts[BASELINE] = options.baseline.python
    print("; ".join(f"{name}: {value}" for name, value in facts.items()), end=".\n\n")
    print(f"Medians of {settings.rounds} interleaved rounds. Ratios above 1 mean faster.\n")

    results: dict[str, Result] = {}
    failed = False
    for name in options.suites:
        progress(name)
        disturbance = machine.Disturbance()
        try:
            results[name] = SUITES[name](settings)
        except UnavailableError as reason:
            results[name] = Result(name, notes=[f"Skipped: {reason}."])
        except JobError as error:
            results[name], failed = Result(name, notes=[f"Failed: {error}"]), True
        if (share := disturbance.share()) > DISTURBED:
            results[name].notes.append(f"**Disturbed:** other work took {share:.0%} of the cores.")
        print(results[name].markdown(), flush=True)

    if len(results) > 1:
        rows = [
            [n, v.target, v.measured, v.outcome] for n, r in results.items() for v in r.verdicts
        ]
        print("## Targets\n\n" + table([["suite", "target", "measured", "outcome"], *rows], 4))
    if options.json:
        suites = {name: dataclasses.asdict(result) for name, result in results.items()}
        report = {"machine": facts, "settings": dataclasses.asdict(settings), "suites": suites}
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.plot and not failed:
        plot.draw(results, options.plot)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
