"""Interleaved rounds, and the statistics that go with them.

A shared machine's speed can change severalfold within a minute. Times from the same round saw the
same machine, so contenders are compared round by round.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence

from driver.job import PATIENCE, Job, JobError

Samples = dict[str, list[float]]
"""Each contender's seconds per call, round by round."""


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Measure every contender once a round, starting each round with the next one."""
    names = list(contenders)
    samples: Samples = {name: [] for name in names}
    for number in range(rounds):
        for turn in range(len(names)):
            name = names[(number + turn) % len(names)]
            samples[name].append(contenders[name]())
    return samples


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Return the median over rounds of how many times faster `ours` is."""
    if min(len(ours), len(theirs)) == 1:
        return statistics.median(theirs) / statistics.median(ours)
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def time_calls(job: Job, calls: int, limit: float = PATIENCE) -> float:
    """Return the slowest rank's seconds per call, provided every rank's result is right."""
    seconds: float = max(job.ask("time", limit, calls=calls))
    if wrong := sum(job.ask("count_wrong")):
        raise JobError(f"{job.name} got {wrong} values wrong")
    return seconds


class Pace:
    """Times a job's prepared calls for about `seconds` whenever it is called.

    `idle` is the seconds that each call takes beyond those that are timed.
    """

    def __init__(self, job: Job, seconds: float, limit: float, idle: float = 0) -> None:
        self.job, self.seconds, self.idle = job, seconds, idle
        # The first call touches new pages and fills caches of plans and connections.
        self.best = time_calls(job, 1, limit)
        calls = 0
        while calls * (self.best + idle) < seconds / 4:
            calls = max(2, 8 * calls)
            self.best = min(self.best, time_calls(job, calls, limit))

    def __call__(self) -> float:
        # From the best time so far, so that one stall can't leave every round with too few calls.
        # An even number, so that each of two ranks is a broadcast's root equally often.
        each = time_calls(self.job, 2 * max(1, round(self.seconds / (self.best + self.idle) / 2)))
        self.best = min(self.best, each)
        return each
