"""A suite that times one collective over a range of sizes."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from driver.contenders import BASELINE, CONTENDERS, MPIS
from driver.job import PATIENCE, Job, TooSlowError
from driver.report import Result, figure, progress, size_label, times
from driver.rounds import Pace, Samples, interleave
from driver.settings import Settings
from driver.targets import NearBareLoop, Target, ratio

SIZES = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)

# A peer that spins with more ranks than cores needs a time slice for every message. These limits
# keep it from taking up the run.
PEER_LIMIT_SECONDS = 5.0
HOPELESS_SECONDS = 0.05
HOPELESS_FACTOR = 100


@dataclass(frozen=True)
class Sweep:
    title: str
    collective: str
    targets: Sequence[Target | NearBareLoop]
    contenders: Sequence[str] = ("coterie", *MPIS, "gloo")
    peers: Sequence[str] = MPIS
    """Ratios are to the fastest of these."""
    ranks: int = 2
    sizes: Sequence[int] = SIZES
    shared: bool = False
    tcp: bool = False
    library: str | None = None
    """What Coterie is called through, if not its Group."""

    def __call__(self, settings: Settings) -> Result:
        result = Result(self.title)
        names = settings.available(self.contenders, result.notes)
        rows: dict[int, Samples] = {}
        with contextlib.ExitStack() as stack:
            jobs = {}
            for name in names:
                contender = CONTENDERS[name]
                library = (name in settings.builds and self.library) or contender.library
                job = Job(contender.label, self.ranks, "ranks.timer:Timer", library)
                jobs[name] = stack.enter_context(job)
                contender.launch(job, self.tcp)
            for nbytes in sorted(settings.sizes or self.sizes):
                progress(f"  {size_label(nbytes)}")
                rows[nbytes] = self._measure(jobs, nbytes, settings, result.notes)
        result.table = self._table(names, rows)
        result.verdicts = [target.judge(rows, self.peers) for target in self.targets]
        result.data = {"peers": list(self.peers), "seconds": rows}
        return result

    def _measure(
        self, jobs: dict[str, Job], nbytes: int, settings: Settings, notes: list[str]
    ) -> Samples:
        """Time one size. A peer too slow to go on with is stopped and taken out of `jobs`."""
        for job in jobs.values():
            job.ask("prepare", collective=self.collective, nbytes=nbytes, shared=self.shared)
        paces = {}
        limit = 4 * settings.seconds + PEER_LIMIT_SECONDS * max(1, nbytes / SIZES[-1])
        for name, job in list(jobs.items()):
            ours = name in settings.builds
            try:
                paces[name] = Pace(job, settings.seconds, PATIENCE if ours else limit)
            except TooSlowError as error:
                if ours:
                    raise
                notes.append(f"{error} at {size_label(nbytes)}, and is left out from there on.")
                del jobs[name]

        timed_once = {}
        rivals = {name: paces[name].best for name in self.peers if name in paces}
        for name, each in rivals.items():
            if each > max(HOPELESS_SECONDS, HOPELESS_FACTOR * min(rivals.values())):
                notes.append(
                    f"{jobs[name].name} is over {HOPELESS_FACTOR} times slower than another peer "
                    f"at {size_label(nbytes)}: it is timed once there, and then left out."
                )
                timed_once[name] = [paces.pop(name).best]
                jobs.pop(name).close()
        return interleave(paces, settings.rounds) | timed_once

    def _table(self, names: Sequence[str], rows: Mapping[int, Samples]) -> list[list[str]]:
        table = [["\N{MICRO SIGN}s per call", *map(size_label, rows), "geometric mean"]]
        for name in names:
            cells = [
                figure(statistics.median(row[name]) * 1e6) if name in row else "-"
                for row in rows.values()
            ]
            table.append([CONTENDERS[name].label, *cells, ""])
        against = "the fastest MPI" if len(self.peers) > 1 else CONTENDERS[self.peers[0]].label
        for name in ("coterie", "bare"):
            ratios = [ratio(row, name, self.peers) for row in rows.values()]
            table += _ratio_row(f"{CONTENDERS[name].label} against {against}", ratios)
        for name, label in (("bare", "the bare loop"), (BASELINE, "the baseline")):
            ratios = [ratio(row, "coterie", [name]) for row in rows.values()]
            table += _ratio_row(f"Coterie against {label}", ratios)
        return table


def _ratio_row(label: str, ratios: Sequence[float | None]) -> list[list[str]]:
    known = [value for value in ratios if value is not None]
    if not known:
        return []
    mean = times(statistics.geometric_mean(known)) if len(known) == len(ratios) else "-"
    return [[label, *("-" if value is None else times(value) for value in ratios), mean]]
