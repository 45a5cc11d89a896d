"""all_reduce of unmerged, Zipf-distributed rows of a table, against Gloo's sparse all_reduce."""

import contextlib
import itertools
from collections.abc import Iterator
from statistics import median

from driver import baseline
from driver.contenders import BASELINE, CONTENDERS
from driver.job import PATIENCE, Job
from driver.report import Result, Verdict, figure, times
from driver.rounds import Pace, interleave, speedup
from driver.settings import Settings

COUNT, COUNTS = 100_000, (10_000, 100_000, 1_000_000)
LEAST_SPEEDUP, MOST_GROWTH = 5, 13


@contextlib.contextmanager
def _paced(name: str, ranks: int, count: int, settings: Settings) -> Iterator[Pace]:
    contender = CONTENDERS[name]
    with Job(contender.label, ranks, "ranks.sparse:SparseTimer", contender.library) as job:
        contender.launch(job, False)
        job.ask("draw", count=count)
        yield Pace(job, settings.seconds, PATIENCE)


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    result = Result(f"Sparse all_reduce of {COUNT:,} rows a rank")
    names = settings.available(("coterie", "gloo"), result.notes)
    labels = [f"{CONTENDERS[name].label}, ms" for name in names]
    result.table = [["ranks", "distinct rows on a rank", "in all", *labels]]
    for ranks in (2, 4):
        with contextlib.ExitStack() as stack:
            paces = {n: stack.enter_context(_paced(n, ranks, COUNT, settings)) for n in names}
            rows = paces["coterie"].job.ask("count_rows")[0]
            result.data[str(ranks)] = samples = interleave(paces, settings.rounds)
        cells = [figure(median(samples[name]) * 1e3) for name in names]
        result.table.append([str(ranks), *(f"{count:,}" for count in rows), *cells])
        if BASELINE in samples:
            faster = times(speedup(samples["coterie"], samples[BASELINE]))
            result.notes.append(f"Coterie against the baseline on {ranks} ranks: {faster}.")
        target = f"{times(LEAST_SPEEDUP)} Gloo on {ranks} ranks"
        if "gloo" not in samples:
            result.verdicts.append(Verdict(target, "needs Gloo", "not judged"))
            continue
        ratio = speedup(samples["coterie"], samples["gloo"])
        met = ratio >= LEAST_SPEEDUP
        result.verdicts.append(Verdict(target, times(ratio), "met" if met else "missed"))
    return result


def measure_growth(settings: Settings) -> Result:
    settings.need_coterie()
    names = [f"{count:,}" for count in COUNTS]
    result = Result("Sparse all_reduce of ten times the rows", [["ms for rows a rank", *names]])
    for ranks in (2, 4):
        with contextlib.ExitStack() as stack:
            paces = {
                baseline.key(name, build): stack.enter_context(
                    _paced(build, ranks, count, settings)
                )
                for name, count in zip(names, COUNTS, strict=True)
                for build in settings.builds
            }
            samples = interleave(paces, settings.rounds)
        result.data[str(ranks)] = samples
        result.notes += baseline.comparison(samples, f"ms on {ranks} ranks")
        result.table.append([f"{ranks} ranks", *(figure(median(samples[n]) * 1e3) for n in names)])
        for few, many in itertools.pairwise(names):
            growth = speedup(samples[few], samples[many])
            target = f"within {times(MOST_GROWTH)} from {few} to {many} rows on {ranks} ranks"
            met = growth <= MOST_GROWTH
            result.verdicts.append(Verdict(target, times(growth), "met" if met else "missed"))
    return result
