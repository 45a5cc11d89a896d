"""all_reduce between two hosts on a 1 Gbit/s link, against plain TCP streams."""

import contextlib
import statistics
from collections.abc import Sequence
from functools import partial

from driver import baseline
from driver.contenders import CONTENDERS
from driver.job import Job
from driver.network import Host, launch_across, two_hosts
from driver.report import Result, Verdict, figure, size_label, times
from driver.rounds import interleave, speedup, time_calls
from driver.settings import Settings

NBYTES = 32 << 20
SHARE_OF_STREAM = 0.9
# The link's counters include headers and acknowledgements, whose number varies from run to run.
COUNTER_TOLERANCE = 1.01

STREAM, SINGLE, DOUBLE = "one TCP stream each way", "2 hosts of 1 rank", "2 hosts of 2 ranks"
TRUSTED = "2 hosts of 1 rank, network trusted"
SHARE_OF_PLAIN = 0.97


def _time_and_count(job: Job, hosts: Sequence[Host], crossed: list[int]) -> float:
    before = sum(host.bytes_sent() for host in hosts)
    seconds = time_calls(job, 1)
    crossed.append(sum(host.bytes_sent() for host in hosts) - before)
    return seconds


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    nbytes = max(settings.sizes or [NBYTES])
    coterie = ("ranks.timer:Timer", CONTENDERS["coterie"].library)
    layouts = {
        STREAM: (2, ("ranks.stream:Stream",), "coterie"),
        TRUSTED: (2, coterie, "coterie"),
    } | {
        baseline.key(name, build): (size, coterie, build)
        for name, size in ((SINGLE, 2), (DOUBLE, 4))
        for build in settings.builds
    }
    crossed: dict[str, list[int]] = {name: [] for name in layouts}
    with two_hosts("1gbit") as hosts, contextlib.ExitStack() as stack:
        timers = {}
        for port, (name, (size, worker, build)) in enumerate(layouts.items(), 29500):
            job = stack.enter_context(Job(name, size, *worker))
            launch_across(job, hosts, port, CONTENDERS[build].python, name == TRUSTED)
            job.ask("prepare", collective="all_reduce", nbytes=nbytes)
            time_calls(job, 1)
            timers[name] = partial(_time_and_count, job, hosts, crossed[name])
        seconds = interleave(timers, settings.rounds)

    result = Result(f"all_reduce of {size_label(nbytes)} of float32 over a 1 Gbit/s link")
    result.data = {"nbytes": nbytes, "seconds": seconds, "bytes_crossed": crossed}
    result.table = [["", "ms", "Mbit/s each way", "against the stream", "MiB crossing"]]
    for name in layouts:
        each = statistics.median(seconds[name])
        result.table.append(
            [
                name if name == STREAM else f"Coterie, {name}",
                figure(each * 1e3),
                figure(8 * nbytes / each / 1e6),
                times(speedup(seconds[name], seconds[STREAM])),
                f"{statistics.median(crossed[name]) / 2**20:.2f}",
            ]
        )
    share = min(speedup(seconds[name], seconds[STREAM]) for name in (SINGLE, DOUBLE))
    growth = statistics.median(crossed[DOUBLE]) / statistics.median(crossed[SINGLE])
    of_plain = speedup(seconds[SINGLE], seconds[TRUSTED])
    result.verdicts = [
        Verdict(
            f"encrypted, {SHARE_OF_PLAIN:.0%} of the speed in the clear",
            f"{of_plain:.1%}",
            "met" if of_plain >= SHARE_OF_PLAIN else "missed",
        ),
        Verdict(
            f"{SHARE_OF_STREAM:.0%} of the stream's speed",
            f"{share:.1%} in the slower layout",
            "met" if share >= SHARE_OF_STREAM else "missed",
        ),
        Verdict(
            "no more bytes cross with 2 ranks a host than with 1",
            f"{growth:.2%} as many",
            "met" if growth <= COUNTER_TOLERANCE else "missed",
        ),
    ]
    result.notes += baseline.comparison(seconds)
    return result
