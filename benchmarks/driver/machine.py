"""The cores that the run uses, and a record of the hardware and versions."""

import os
import platform
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from driver.install import PEERS


def two_cores() -> list[int]:
    """Return two usable CPUs that are not threads of one core, where there are such."""
    usable = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for cpu in usable:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return (list(cores.values()) if len(cores) > 1 else usable)[:2]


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
