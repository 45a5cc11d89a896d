"""The cores that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

Hardware: TypeAlias = "int | Sequence[Hardware]"
"""A hardware thread, which Linux calls a CPU, or the parts of something larger."""


def affinity() -> list[int]:
    """The CPUs that it may run on."""
    return sorted(os.sched_getaffinity(0))


def usable_cores() -> int:
    """How many cores this process can keep busy: its affinity, capped by its cgroups' quotas.

    A fraction of a core is not counted, since a thread that spins on it gets throttled.
    """
    return max(1, int(min(len(affinity()), cpu_quota())))


def cpu_quota(proc: str = "/proc/self") -> float:
    """The tightest CPU quota on a process, in cores, or infinity if it has none."""
    try:
        return min(map(_quota_of, _cpu_cgroups(proc)), default=math.inf)
    except (OSError, ValueError):  # Some sandboxes have no cgroup files, or odd ones.
        return math.inf


def hardware(allowed: Iterable[int] | None = None, sysfs: str = "/sys") -> Hardware:
    """The `allowed` CPUs, by default those of its affinity, by socket, node, cache and core."""
    parts = {cpu: _parts_of(cpu, sysfs) for cpu in (affinity() if allowed is None else allowed)}

    def nested(cpus: list[int], level: int) -> Hardware:
        if level == len(parts[cpus[0]]):
            return cpus
        numbers = sorted({parts[cpu][level][0] for cpu in cpus})
        return [nested([c for c in cpus if parts[c][level][0] == n], level + 1) for n in numbers]

    return nested(sorted(parts), 0)


def domain(cpus: Collection[int], sysfs: str = "/sys") -> tuple[int, int, int]:
    """The socket, NUMA node and last-level cache that all `cpus` are in, or -1 for none."""
    socket, node, cache, _ = (
        number if shared_by.issuperset(cpus) else -1
        for number, shared_by in _parts_of(min(cpus), sysfs)
    )
    return socket, node, cache


def cpu_list(text: str) -> list[int]:
    """From Linux's way to write one, as in "0-3,8"."""
    runs = [run.split("-") for run in text.strip().split(",") if run]
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]


def _parts_of(cpu: int, sysfs: str) -> list[tuple[int, frozenset[int]]]:
    """A number for its socket, node, cache and core, each with the CPUs that share it."""
    directory = Path(f"{sysfs}/devices/system/cpu/cpu{cpu}")

    def part(file: Path | None, unknown: int = -1) -> tuple[int, frozenset[int]]:
        with contextlib.suppress(OSError):
            if file and (cpus := frozenset(cpu_list(_read(str(file))))):
                return min(cpus), cpus
        return unknown, frozenset()

    node = next(directory.glob("node[0-9]*"), None)
    # Linux numbers caches from the smallest up.
    cache = max(directory.glob("cache/index[0-9]"), default=None)
    return [
        part(directory / "topology/core_siblings_list"),
        (int(node.name[4:]), part(node / "cpulist")[1]) if node else part(None),
        part(cache and cache / "shared_cpu_list"),
        part(directory / "topology/thread_siblings_list", cpu),
    ]


def never_preempt() -> None:
    """When this process is woken, let whoever woke it run on."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _cpu_cgroups(proc: str) -> Iterator[str]:
    """The directories of the process's CPU cgroups and their ancestors, whose quotas bind too."""
    paths = {}
    for line in _read(f"{proc}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif "cpu" in controllers.split(","):
            paths["cgroup"] = path
    for line in _read(f"{proc}/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2]
        if kind not in paths or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        # A container's mount shows only the subtree at `root`.
        root, directory = mount.split()[3:5]
        yield directory
        for name in os.path.relpath(paths[kind], root).split("/"):
            if name in (".", ".."):
                break
            directory = f"{directory}/{name}"
            yield directory


def _quota_of(cgroup: str) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = " ".join(_read(f"{cgroup}/{name}") for name in files).split()
        except OSError:
            continue
        if quota not in ("max", "-1"):
            return int(quota) / int(period)
    return math.inf


def _read(path: str) -> str:
    with open(path, errors="surrogateescape") as file:
        return file.read()
