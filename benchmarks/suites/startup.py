"""How long `import coterie` and `spawn` take in a fresh interpreter, and a large empty job."""

import os
import statistics
import subprocess
import tempfile
import time
from functools import partial

from driver import baseline
from driver.contenders import CONTENDERS, MPIS
from driver.job import PATIENCE, Job, JobError
from driver.report import Outcome, Result, Verdict, figure
from driver.rounds import interleave, speedup
from driver.settings import Settings

IMPORT = """
import time, numpy
start = time.perf_counter()
import coterie
print(time.perf_counter() - start)
"""

INIT = """
import time, numpy
start = time.perf_counter()
import coterie
coterie.init()
print(time.perf_counter() - start)
"""

SPAWN = """
import time, coterie
start = time.perf_counter()
totals = coterie.spawn(lambda world: world.all_reduce(world.rank + 1), 4)
print(time.perf_counter() - start)
assert totals == [10] * 4, totals
"""

PROGRAMS: dict[str, tuple[str, float | None]] = {
    "`import coterie` beyond NumPy": (IMPORT, 0.030),
    "the same, then `init()` of one rank": (INIT, None),
    "`spawn` of 4 ranks, one all_reduce and exit": (SPAWN, 1.0),
}


LARGE = 48
EMPTY_JOB = "import numpy, coterie; coterie.init().barrier()"
EMPTY_MPI_JOB = "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"


def _time_job(name: str) -> float:
    contender = CONTENDERS[name]
    with Job(contender.label, LARGE) as job, tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(EMPTY_MPI_JOB if name in MPIS else EMPTY_JOB, file=file, flush=True)
        job.arguments = [file.name]
        start = time.perf_counter()
        contender.launch(job, False)
        job.wait()
        return time.perf_counter() - start


def _compare_jobs(settings: Settings, result: Result) -> None:
    names = settings.available(["coterie", *MPIS], result.notes)
    seconds = interleave({name: partial(_time_job, name) for name in names}, settings.rounds)
    result.data["large job"] = seconds
    for name, times in seconds.items():
        row = f"an empty job of {LARGE} ranks, from launch to end: {CONTENDERS[name].label}"
        result.table.append([row, figure(statistics.median(times) * 1e3), figure(max(times) * 1e3)])
    for name in filter(seconds.__contains__, MPIS):
        ratio = speedup(seconds["coterie"], seconds[name])
        target = f"that job takes no longer than under {CONTENDERS[name].label}"
        outcome: Outcome = "met" if ratio >= 1 else "missed"
        result.verdicts.append(Verdict(target, f"{ratio:.2f} times as fast", outcome))


def _time(build: str, program: str, cache: str) -> float:
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    command = [CONTENDERS[build].python, "-c", program]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode:
        raise JobError(f"{CONTENDERS[build].label} failed:\n{done.stderr}")
    return float(done.stdout)


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    with tempfile.TemporaryDirectory(prefix="compare-") as cache:
        timers = {
            baseline.key(name, build): partial(_time, build, program, cache)
            for name, (program, _) in PROGRAMS.items()
            for build in settings.builds
        }
        # An installed package has its bytecode compiled, which a source tree may not.
        interleave(timers, 1)
        seconds = interleave(timers, settings.rounds)
    result = Result("Start-up", [["ms", "median", "slowest"]], data={"seconds": seconds})
    for name, (_, limit) in PROGRAMS.items():
        median = statistics.median(seconds[name])
        result.table.append([name, figure(median * 1e3), figure(max(seconds[name]) * 1e3)])
        if limit is None:
            continue
        outcome: Outcome = "met" if median <= limit else "missed"
        result.verdicts.append(
            Verdict(f"{name} within {limit * 1e3:,.0f} ms", f"{figure(median * 1e3)} ms", outcome)
        )
    result.notes += baseline.comparison(seconds)
    if any(name in settings.contenders for name in MPIS):
        _compare_jobs(settings, result)
    return result
