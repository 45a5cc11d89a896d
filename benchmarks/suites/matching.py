"""How the time to match waiting tags grows with their number."""

from functools import partial
from statistics import median

from driver import baseline
from driver.contenders import started
from driver.job import Job, JobError
from driver.report import Result, Verdict, figure, progress, times
from driver.rounds import interleave, speedup
from driver.settings import Settings

CASES = {"waiting_messages": "messages", "waiting_receives": "receives"}
FEW, MANY = 4_000, 40_000
MOST_GROWTH = 13


def _time(job: Job, waiting: str, count: int) -> float:
    seconds: float = max(job.ask("match", waiting=waiting, count=count))
    if wrong := sum(job.ask("count_wrong")):
        raise JobError(f"{job.name} gave {wrong} receives the wrong message")
    return seconds


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    chosen = settings.choose(CASES)
    result = Result("Matching waiting tags, 2 ranks", [["ms", f"{FEW:,}", f"{MANY:,}", "growth"]])
    with started(settings.builds, 2, "ranks.matching:MatchingTimer") as jobs:
        for case in chosen:
            progress(f"  {case}")
            for job in jobs.values():
                _time(job, CASES[case], FEW)
            timers = {
                baseline.key(f"{case}, {count:,}", build): partial(_time, job, CASES[case], count)
                for build, job in jobs.items()
                for count in (FEW, MANY)
            }
            result.data |= interleave(timers, max(1, settings.rounds // 3))

    for case in chosen:
        few, many = (result.data[f"{case}, {count:,}"] for count in (FEW, MANY))
        growth = speedup(few, many)
        cells = [figure(median(each) * 1e3) for each in (few, many)]
        result.table.append([case, *cells, times(growth)])
        target = f"{case}: within {times(MOST_GROWTH)} from {FEW:,} to {MANY:,} tags"
        met = growth <= MOST_GROWTH
        result.verdicts.append(Verdict(target, times(growth), "met" if met else "missed"))
    result.notes += baseline.comparison(result.data)
    return result
