"""4,096 scattered pages of 4 KiB put into a window, beside a memcpy, a send and MPI's Put."""

import contextlib
from collections.abc import Callable
from functools import partial
from statistics import median

from driver import baseline
from driver.contenders import CONTENDERS, MPIS
from driver.job import Job, JobError
from driver.report import Result, Verdict, figure, times
from driver.rounds import interleave, speedup
from driver.settings import Settings

BYTES, CALLS = 4096 * 4096, 8
LABELS = {
    "shared": "put_blocks, into Group.empty",
    "plain": "put_blocks, into a plain array",
    "memcpy": "one memcpy",
    **{name: f"a loop of Put, {CONTENDERS[name].label}" for name in MPIS},
    "tcp plain": "put_blocks, TCP",
    "tcp send": "one send, TCP",
}


def _time(job: Job, way: str) -> float:
    seconds: float = max(job.ask("time", way=way, calls=CALLS))
    if wrong := sum(job.ask("count_wrong", way=way)):
        raise JobError(f"{job.name} got {wrong} bytes wrong in {way}")
    return seconds


def _judge(target: str, ratio: float, met: bool) -> Verdict:
    return Verdict(target, times(ratio), "met" if met else "missed")


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    result = Result("4,096 scattered pages of 4 KiB, from one rank to another")
    mpis = settings.available(MPIS, result.notes)
    timers: dict[str, Callable[[], float]] = {}
    with contextlib.ExitStack() as stack:

        def start(name: str, worker: str, tcp: bool = False) -> Job:
            job = stack.enter_context(Job(CONTENDERS[name].label, 2, f"ranks.windows:{worker}"))
            CONTENDERS[name].launch(job, tcp)
            return job

        for build in settings.builds:
            local, remote = start(build, "WithCoterie"), start(build, "WithCoterie", tcp=True)
            for way in ("shared", "plain", "memcpy"):
                timers[baseline.key(way, build)] = partial(_time, local, way)
            for way in ("plain", "send"):
                timers[baseline.key(f"tcp {way}", build)] = partial(_time, remote, way)
        timers |= {name: partial(_time, start(name, "WithMpi"), "Put") for name in mpis}
        samples = result.data = interleave(timers, settings.rounds)

    result.table = [["", "ms", "GB/s"]]
    for name in filter(samples.__contains__, LABELS):
        middle = median(samples[name])
        result.table.append([LABELS[name], figure(middle * 1e3), figure(BYTES / middle / 1e9)])
    slower = 1 / speedup(samples["shared"], samples["memcpy"])
    result.verdicts.append(_judge(f"within {times(1.3)} of one memcpy", slower, slower <= 1.3))
    if mpis:
        faster = min(speedup(samples["shared"], samples[name]) for name in mpis)
        result.verdicts.append(_judge(f"{times(3)} the fastest loop of Put", faster, faster >= 3))
    share = speedup(samples["tcp plain"], samples["tcp send"])
    result.verdicts.append(_judge(f"over TCP, {times(0.8)} one send", share, share >= 0.8))
    result.notes += baseline.comparison(samples)
    return result
