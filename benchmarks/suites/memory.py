"""Buffers per rank and group, measured from /proc across large calls with out=."""

from driver import baseline
from driver.contenders import CONTENDERS
from driver.job import Job, JobError
from driver.report import Result, Verdict, figure, size_label
from driver.settings import Settings
from ranks.cases import CASES

NBYTES = 64 << 20
LIMIT = 32 << 20
LAYOUTS = {"2 ranks": (2, False), "8 ranks": (8, False), "2 ranks, TCP": (2, True)}


def _footprint(build: str, size: int, tcp: bool, nbytes: int) -> dict[str, float]:
    """Return the largest private growth of a rank, and one rank's share of all the segments."""
    private = 0
    segments: dict[str, int] = {}
    with Job(CONTENDERS[build].label, size, "ranks.footprint:Footprint") as job:
        CONTENDERS[build].launch(job, tcp)
        for collective in CASES:
            for reply in job.ask("measure", collective=collective, nbytes=nbytes):
                if reply["wrong"]:
                    raise JobError(f"{job.name} got {reply['wrong']} values wrong in {collective}")
                private = max(private, reply["private"])
                for key, extent in reply["segments"].items():
                    segments[key] = max(segments.get(key, 0), extent)
    shared = sum(segments.values()) / size
    return {"private": private, "shared": shared, "total": private + shared}


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    nbytes = max(settings.sizes or [NBYTES])
    result = Result(f"Buffers per rank, across calls of {size_label(nbytes)}")
    result.table = [["MiB", "private, at its peak", "shared segments", "total"]]
    for name, (size, tcp) in LAYOUTS.items():
        for build in settings.builds:
            key = baseline.key(name, build)
            result.data[key] = parts = _footprint(build, size, tcp, nbytes)
            result.table.append([key, *(figure(part / 2**20) for part in parts.values())])
    worst = max(result.data[name]["total"] for name in LAYOUTS)
    result.verdicts = [
        Verdict(
            f"at most {size_label(LIMIT)}",
            f"{figure(worst / 2**20)} MiB",
            "met" if worst <= LIMIT else "missed",
        )
    ]
    return result
