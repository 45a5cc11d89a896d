"""Single calls as programs make them: against the MPIs, or against an earlier Coterie."""

from collections.abc import Mapping

from driver.contenders import EARLIER, LAYER, MPIS, started
from driver.job import PATIENCE, JobError
from driver.report import Result, progress
from driver.rounds import Pace, Samples, interleave
from driver.scores import Scores
from driver.settings import Settings
from ranks.everyday import EVERYDAY, LAYERED, Entry


def _measure(title: str, cases: Mapping[str, Entry], scores: Scores, settings: Settings) -> Result:
    result = Result(title)
    chosen = settings.choose(cases)
    names = settings.available((scores.subject, *scores.peers), result.notes)
    rows: dict[str, Samples] = {}
    with started(names, 2, "ranks.everyday.timer:CaseTimer") as jobs:
        for case in chosen:
            progress(f"  {case}")
            for job in jobs.values():
                job.ask("choose", name=case)
            idle = cases[case][0].idle
            try:
                paces = {n: Pace(job, settings.seconds, PATIENCE, idle) for n, job in jobs.items()}
                rows[case] = interleave(paces, settings.rounds)
            except JobError as error:
                raise JobError(f"{case}: {error}") from None
    scores.report(result, rows, "\N{MICRO SIGN}s")
    return result


def measure(settings: Settings) -> Result:
    scores = Scores(EVERYDAY, MPIS, each=0.95, mean=2)
    return _measure("Everyday calls, 2 ranks", EVERYDAY, scores, settings)


def measure_mpi_layer(settings: Settings) -> Result:
    scores = Scores(EVERYDAY, MPIS, each=None, subject=LAYER)
    return _measure("Everyday calls written for mpi4py, 2 ranks", EVERYDAY, scores, settings)


def measure_layered(settings: Settings) -> Result:
    scores = Scores(LAYERED, [EARLIER], each=4)
    return _measure("Sparse rows and values by name, 2 ranks", LAYERED, scores, settings)
