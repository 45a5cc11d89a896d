"""The backends "coterie" and "gloo", both called through torch.distributed."""

import contextlib
from functools import partial
from statistics import median

from driver.contenders import BASELINE, CONTENDERS, launch_torch
from driver.job import PATIENCE, Job, JobError
from driver.report import Outcome, Result, Verdict, figure, progress, size_label, times
from driver.rounds import Pace, Samples, interleave, speedup
from driver.scores import Scores
from driver.settings import Settings
from driver.sweep import SIZES
from driver.targets import Target

LIBRARIES = {"coterie": "ranks.torch_backend:Backend", "gloo": CONTENDERS["gloo"].library}
TARGETS = (Target(50, SIZES[:3]), Target(5, SIZES))
SMALL = (
    "all_reduce",
    "all_reduce_new_length",
    "all_reduce_async",
    "all_reduce_functional",
    "broadcast",
    "all_gather_list",
    "all_gather_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
    "send_recv",
    "barrier",
)
LARGE = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather_list",
    "all_gather_tensor",
    "gather",
    "scatter",
    "reduce_scatter_list",
    "reduce_scatter_tensor",
    "all_to_all_single",
)
STEPS = 4
LARGEST_SHARE = 1 / 3


def _backends(settings: Settings) -> dict[str, str]:
    """Return each contender's backend."""
    return dict.fromkeys(settings.builds, "coterie") | {"gloo": "gloo"}


def _start(stack: contextlib.ExitStack, name: str, *worker: str) -> Job:
    CONTENDERS["gloo"].install()
    job = stack.enter_context(Job(CONTENDERS[name].label, 2, *worker))
    launch_torch(job, python=CONTENDERS[name].python)
    return job


def measure_all_reduce(settings: Settings) -> Result:
    settings.need_coterie()
    rows: dict[int, Samples] = {}
    with contextlib.ExitStack() as stack:
        jobs = {
            name: _start(stack, name, "ranks.timer:Timer", LIBRARIES[backend])
            for name, backend in _backends(settings).items()
        }
        for nbytes in sorted(settings.sizes or SIZES):
            progress(f"  {size_label(nbytes)}")
            for job in jobs.values():
                job.ask("prepare", collective="all_reduce", nbytes=nbytes)
            paces = {name: Pace(job, settings.seconds, PATIENCE) for name, job in jobs.items()}
            rows[nbytes] = interleave(paces, settings.rounds)

    table = [["\N{MICRO SIGN}s per call", *map(size_label, rows)]]
    for name in jobs:
        cells = [figure(median(row[name]) * 1e6) for row in rows.values()]
        table.append([CONTENDERS[name].label, *cells])
    for name, label in (("gloo", "Gloo"), (BASELINE, "the baseline")):
        if name in jobs:
            ratios = [times(speedup(row["coterie"], row[name])) for row in rows.values()]
            table.append([f"Coterie against {label}", *ratios])
    result = Result("dist.all_reduce of float32, 2 ranks", table, data={"seconds": rows})
    result.verdicts = [target.judge(rows, ["gloo"]) for target in TARGETS]
    return result


def measure_calls(settings: Settings, nbytes: int, scores: Scores) -> Result:
    settings.need_coterie()
    rows: dict[str, Samples] = {}
    with contextlib.ExitStack() as stack:
        jobs = {
            name: _start(stack, name, "ranks.torch_calls:Calls", backend)
            for name, backend in _backends(settings).items()
        }
        for case in settings.choose(scores.cases):
            progress(f"  {case}")
            for job in jobs.values():
                job.ask("choose", name=case, nbytes=nbytes)
            paces = {name: Pace(job, settings.seconds, PATIENCE) for name, job in jobs.items()}
            rows[case] = interleave(paces, settings.rounds)
    result = Result(f"Calls of torch.distributed, {size_label(nbytes)}, 2 ranks")
    scores.report(result, rows, "\N{MICRO SIGN}s")
    return result


def _time_steps(job: Job, sync: bool) -> float:
    return max(job.ask("time", sync=sync, steps=STEPS))


def measure_ddp(settings: Settings, bucket_view: bool = False) -> Result:
    settings.need_coterie()
    with contextlib.ExitStack() as stack:
        jobs = {
            name: _start(stack, name, "ranks.torch_backend:Trainer", backend, str(bucket_view))
            for name, backend in _backends(settings).items()
        }
        timers = {
            f"{name} {sync}": partial(_time_steps, job, sync)
            for name, job in jobs.items()
            for sync in (True, False)
        }
        interleave(timers, 1)
        seconds = interleave(timers, settings.rounds)
        if len({digest for job in jobs.values() for digest in job.ask("digest")}) != 1:
            raise JobError("the trained parameters differ between ranks or backends")

    title = "A DDP step, 2 ranks" + ", gradient_as_bucket_view" * bucket_view
    result = Result(
        title, [["ms", "step", "under no_sync", "above that"]], data={"seconds": seconds}
    )
    above = {}
    for name in jobs:
        whole, alone = seconds[f"{name} True"], seconds[f"{name} False"]
        above[name] = [a - b for a, b in zip(whole, alone, strict=True)]
        cells = [figure(median(each) * 1e3) for each in (whole, alone, above[name])]
        result.table.append([CONTENDERS[name].label, *cells])
    share = median(a / b for a, b in zip(above["coterie"], above["gloo"], strict=True))
    outcome: Outcome = "met" if share <= LARGEST_SHARE else "missed"
    target = "time above no_sync at most a third of Gloo's"
    result.verdicts = [Verdict(target, f"{share:.2f} of it", outcome)]
    return result


SUITES = {
    "torch_all_reduce": measure_all_reduce,
    "torch_calls": partial(measure_calls, nbytes=4 << 10, scores=Scores(SMALL, ["gloo"], 4, 30)),
    "torch_large": partial(measure_calls, nbytes=8 << 20, scores=Scores(LARGE, ["gloo"], 2)),
    "torch_ddp": measure_ddp,
    "torch_ddp_views": partial(measure_ddp, bucket_view=True),
}
