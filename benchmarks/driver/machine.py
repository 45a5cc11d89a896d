"""The cores that the run uses, and a record of the hardware and versions."""

import contextlib
import os
import platform
import sys
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from driver.install import PEERS

_TICKS = os.sysconf("SC_CLK_TCK")
_noted: dict[tuple[int, int], float] = {}  # CPU seconds, by a descendant's pid and start.


def two_cores() -> list[int]:
    """Return two usable CPUs that are not threads of one core, where there are such."""
    usable = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for cpu in usable:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return (list(cores.values()) if len(cores) > 1 else usable)[:2]


class Disturbance:
    """Measures the share of our cores that other processes, or the hypervisor, take from now on."""

    def __init__(self) -> None:
        self._start, self._busy, self._usage = time.monotonic(), _busy_seconds(), Usage()

    def share(self) -> float:
        available = (time.monotonic() - self._start) * len(os.sched_getaffinity(0))
        # The counters move in whole ticks, which a short interval would magnify.
        return (_busy_seconds() - self._busy - self._usage.seconds()) / max(available, 1)


class Usage:
    """The CPU time that this process and its descendants take from now on."""

    def __init__(self) -> None:
        self._start = self._counts()

    def seconds(self) -> float:
        """Each of the two counts misses some descendants, so the larger is the nearer."""
        return max(now - then for now, then in zip(self._counts(), self._start, strict=True))

    def _counts(self) -> tuple[float, float]:
        times = os.times()
        own, waited_for = times.user + times.system, times.children_user + times.children_system
        return own + waited_for, own + sum(_noted.values())


def note_descendants() -> None:
    """Read their CPU times while they live. For those that nobody waits for, as Ray's workers."""
    children: dict[int, list[tuple[int, list[str]]]] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):  # It has just gone.
            stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
            fields = stat.rpartition(")")[2].split()
            children.setdefault(int(fields[1]), []).append((pid, fields))
    family = [os.getpid()]
    while family:
        for pid, fields in children.pop(family.pop(), []):
            user, system, start = int(fields[11]), int(fields[12]), int(fields[19])
            _noted[pid, start] = (user + system) / _TICKS
            family.append(pid)


def _busy_seconds() -> float:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for name, *counters in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, *_, steal = map(int, counters[:8])
            ticks += user + nice + system + steal
    return ticks / _TICKS


def _processor() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    if "model name" not in info:
        return platform.machine()
    return f"{info['model name']} (family {info.get('cpu family')}, model {info.get('model')})"


def _versions(names: Iterable[str], path: list[str]) -> dict[str, str]:
    return {n: found.version for n in names for found in metadata.distributions(name=n, path=path)}


def describe() -> dict[str, str]:
    facts = {
        "processor": _processor(),
        "cores used": f"{len(os.sched_getaffinity(0))} of {os.cpu_count()}",
        "Linux": platform.release(),
        "Python": platform.python_version(),
        **_versions(["coterie", "numpy", "torch"], sys.path),
    }
    for packages in sorted(PEERS.glob("*/lib/python*/site-packages")):
        facts |= _versions([packages.parents[2].name, "mpi4py"], [str(packages)])
    return facts
