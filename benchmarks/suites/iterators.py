"""`coterie.iter` on both engines, beside `ray.util.iter` and `multiprocessing.Pool`."""

import contextlib
import importlib.util
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from driver import baseline
from driver.contenders import CONTENDERS
from driver.install import UnavailableError
from driver.job import Job
from driver.machine import note_descendants
from driver.report import Result, Verdict, figure, times
from driver.rounds import interleave, speedup
from driver.settings import Settings

PEER = "ray.util.iter"
LABELS = {"local": "Coterie, local", "ray": "Coterie, Ray", PEER: "ray.util.iter, tuned"}
CHUNKS = (256, 1024, 4096)
COUNTS = (60_000, 600_000)


@contextlib.contextmanager
def _consumer(name: str, build: str = "coterie") -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home,
        Job(name, 1, "ranks.iterators:Consumer") as job,
    ):
        # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "HOME": home,
            "PYTHONDONTWRITEBYTECODE": "",  # An installed package has its bytecode compiled.
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        job.launch([CONTENDERS[build].python], env)

        def ask(method: str, **parameters: Any) -> Any:
            (reply,) = job.ask(method, **parameters)
            note_descendants()
            return reply

        yield ask


def _judge(target: str, ratio: float, least: float) -> Verdict:
    return Verdict(f"{target}: {times(least)}", times(ratio), "met" if ratio >= least else "missed")


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    if importlib.util.find_spec("ray") is None:
        raise UnavailableError("ray is not installed in this environment")
    with _consumer("Pool") as pool, _consumer("Ray") as on_ray, contextlib.ExitStack() as stack:
        local = {build: stack.enter_context(_consumer("local", build)) for build in settings.builds}
        ray_init = on_ray("start_ray")

        def timers(method: str) -> dict[str, Any]:
            return {
                baseline.key("local", build): partial(ask, method, name="local")
                for build, ask in local.items()
            } | {name: partial(on_ray, method, name=name) for name in ("ray", PEER)}

        cold = interleave(timers("cold"), max(1, settings.rounds // 3))
        chunk = min(CHUNKS, key=lambda chunk: pool("pool", chunk=chunk))
        others = {"pool": partial(pool, "pool", chunk=chunk), "alone": partial(pool, "alone")}
        warm = interleave(timers("warm") | others, settings.rounds)
        step = interleave(timers("lock_step"), settings.rounds)

    header = ["", "running, s", "with start-up, s", "lock step, \N{MICRO SIGN}s an item"]
    data = {"cold": cold, "warm": warm, "lock_step": step, "ray_init": ray_init}
    result = Result("Parallel iterators", [header], data=data)
    for name, label in LABELS.items():
        row = median(warm[name]), median(cold[name]), median(step[name]) * 1e6
        result.table.append([label, *map(figure, row)])
    for name, label in (("pool", f"Pool.imap_unordered, chunks of {chunk}"), ("alone", "one loop")):
        result.table.append([label, figure(median(warm[name])), "", ""])
    result.notes.append(f"Start-up leaves out `ray.init`, which took {figure(ray_init)} s more.")
    for heading, samples in (("running", warm), ("with start-up", cold), ("lock step", step)):
        result.notes += baseline.comparison(samples, f"ms, {heading}")
    result.verdicts = [
        _judge("local against Ray's, running", speedup(warm["local"], warm[PEER]), 3),
        _judge("local against Ray's, with start-up", speedup(cold["local"], cold[PEER]), 3),
        _judge("local against Pool, running", speedup(warm["local"], warm["pool"]), 3),
        _judge("Ray engine against Ray's, running", speedup(warm["ray"], warm[PEER]), 1),
        _judge("local against Ray's, lock step", speedup(step["local"], step[PEER]), 10),
    ]
    return result


def measure_growth(settings: Settings) -> Result:
    settings.need_coterie()
    result = Result("Ten times the items", [["images", "s", "MiB beyond the source"]])
    for count, build in itertools.product(COUNTS, settings.builds):
        with _consumer("local", build) as local:
            seconds, memory = local("growth", count=count, rounds=settings.rounds)
        result.data[baseline.key(str(count), build)] = {"seconds": seconds, "bytes": memory}
        label = baseline.key(f"{count:,}", build)
        result.table.append([label, figure(median(seconds)), figure(memory / 2**20)])
    few, many = (result.data[str(count)] for count in COUNTS)
    longer = median(many["seconds"]) / median(few["seconds"])
    larger = many["bytes"] / few["bytes"]
    for target, ratio, most in (("time", longer, 12), ("memory", larger, 1.5)):
        outcome: Any = "met" if ratio <= most else "missed"
        result.verdicts.append(Verdict(f"{target} within {times(most)}", times(ratio), outcome))
    return result
