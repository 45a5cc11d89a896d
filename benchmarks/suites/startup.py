"""How long `import coterie` and `spawn` take, each in a fresh interpreter."""

import os
import statistics
import subprocess
import tempfile
from functools import partial

from driver import baseline
from driver.contenders import CONTENDERS
from driver.job import PATIENCE, JobError
from driver.report import Outcome, Result, Verdict, figure
from driver.rounds import interleave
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
    return result
