"""coterie.train against torch's own tools over Gloo, on 2 ranks."""

import contextlib
import statistics
from functools import partial

from driver import baseline
from driver.contenders import CONTENDERS
from driver.job import Job, JobError
from driver.report import Result, figure, times
from driver.rounds import interleave, speedup
from driver.settings import Settings

CALLS = 2
# Each row's words, our case and torch's.
ROWS = [
    ("forward, backward, `GradientSync`; DDP", "sync", "ddp"),
    (
        "forward, backward, `ShardedOptimizer`; DDP with `ZeroRedundancyOptimizer`",
        "sharded",
        "zero",
    ),
    ("the same with `replicas=2`", "replicated", "zero"),
    ("`LossScaler.unscale`; `GradScaler.unscale_`", "unscale", "torch_unscale"),
    ("`clip_by_global_norm`; `clip_grad_norm_`", "clip", "torch_clip"),
]


def _time(job: Job, case: str) -> float:
    seconds: float = max(job.ask("time", case=case, calls=CALLS))
    return seconds


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    CONTENDERS["gloo"].install()
    cases = dict.fromkeys(["alone", *(case for _, *pair in ROWS for case in pair)])
    with contextlib.ExitStack() as stack:
        jobs, timers = [], {}
        for build in settings.builds:
            job = stack.enter_context(Job(CONTENDERS[build].label, 2, "ranks.training:Training"))
            CONTENDERS[build].launch(job, False)
            jobs.append(job)
            timers |= {baseline.key(case, build): partial(_time, job, case) for case in cases}
        interleave(timers, 1)
        seconds = interleave(timers, settings.rounds)
        for _, ours, theirs in ROWS:
            if not all(all(job.ask("agree", ours=ours, theirs=theirs)) for job in jobs):
                raise JobError(f"the results of {ours} and {theirs} differ")

    def milliseconds(case: str) -> str:
        return figure(statistics.median(seconds[case]) * 1e3)

    result = Result("Training steps on 2 ranks: 8 layers of Linear(1024, 1024), batch 32")
    result.data = {"seconds": seconds}
    result.table = [["ms", "Coterie", "torch", "faster by"]]
    for words, ours, theirs in ROWS:
        ratio = times(speedup(seconds[ours], seconds[theirs]))
        result.table.append([words, milliseconds(ours), milliseconds(theirs), ratio])
    result.notes.append(f"Forward and backward alone take {milliseconds('alone')} ms.")
    result.notes += baseline.comparison(seconds)
    return result
