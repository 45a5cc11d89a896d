"""The cores that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence

Core = Sequence[int]  # Its hardware threads, which Linux calls CPUs.
Node = Sequence[Core]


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


def topology(allowed: Iterable[int] | None = None, root: str = "/sys") -> list[Node]:
    """The NUMA nodes of the `allowed` CPUs, by default those of its affinity."""
    nodes: dict[int, dict[str, list[int]]] = {}
    for cpu in affinity() if allowed is None else sorted(allowed):
        directory = f"{root}/devices/system/cpu/cpu{cpu}"
        node, core = 0, str(cpu)
        with contextlib.suppress(OSError):
            links = (name.removeprefix("node") for name in os.listdir(directory))
            node = int(next(filter(str.isdecimal, links), 0))
            core = _read(f"{directory}/topology/thread_siblings_list")
        nodes.setdefault(node, {}).setdefault(core, []).append(cpu)
    return [list(nodes[node].values()) for node in sorted(nodes)]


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
