"""From SIGKILL to the first all_reduce on the shrunk group, and what an `agree` costs."""

import json
import statistics
import subprocess
from functools import partial

from driver import baseline
from driver.contenders import CONTENDERS
from driver.job import PATIENCE, JobError
from driver.report import Outcome, Result, Verdict, figure
from driver.rounds import interleave
from driver.settings import Settings

RANKS, LIMIT = 4, 0.100

# The victim says when it will die, by the clock that all processes share. The others are then
# already waiting in an all_reduce.
PROGRAM = """
import json, os, signal, sys, time
import numpy as np
import coterie

def work(world, victim):
    data = np.full(1024, world.rank + 1, np.float32)
    world.all_reduce(data)
    moment = world.broadcast(time.monotonic() + 0.1)
    if world.rank == victim:
        time.sleep(max(0, moment - time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        world.all_reduce(data)
    except coterie.PeerLostError:
        group = world.shrink()
    total = group.all_reduce(data)
    recovery = time.monotonic() - moment
    assert (total == sum(range(world.size + 1)) - victim - 1).all()
    start = time.monotonic()
    assert [group.agree(i % 2 or group.rank > 0) for i in range(200)] == [False, True] * 100
    return recovery, (time.monotonic() - start) / 200

size, victim, transport = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
results = coterie.spawn(work, size, (victim,), min_ranks=size - 1, transport=transport)
assert len(results) == size - 1
print(json.dumps([max(each) for each in zip(*results)]))
"""

CASES = {"shm, rank 0 killed": (0, "shm"), "shm, rank 3 killed": (3, "shm")}
CASES["tcp, rank 0 killed"] = (0, "tcp")


def _time(build: str, victim: int, transport: str) -> list[float]:
    command = [CONTENDERS[build].python, "-c", PROGRAM, str(RANKS), str(victim), transport]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode:
        raise JobError(f"{CONTENDERS[build].label} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    timers = {
        baseline.key(name, build): partial(_time, build, *case)
        for name, case in CASES.items()
        for build in settings.builds
    }
    rounds = interleave(timers, settings.rounds)
    header = ["ms", "SIGKILL to all_reduce, median", "slowest", "one agree of the survivors"]
    result = Result(f"Recovery, {RANKS} ranks", [header], data={"seconds": rounds})
    for name, pairs in rounds.items():
        recoveries, agreements = zip(*pairs, strict=True)
        times = statistics.median(recoveries), max(recoveries), statistics.median(agreements)
        result.table.append([name, *(figure(each * 1e3) for each in times)])
        if name not in CASES:
            continue
        outcome: Outcome = "met" if times[0] < LIMIT else "missed"
        target = f"SIGKILL to all_reduce within {LIMIT * 1e3:.0f} ms: {name}"
        result.verdicts.append(Verdict(target, f"{figure(times[0] * 1e3)} ms", outcome))
    result.notes += baseline.comparison(
        {name: [seconds for seconds, _ in pairs] for name, pairs in rounds.items()}
    )
    return result
