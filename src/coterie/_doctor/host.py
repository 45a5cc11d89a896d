"""What this host offers a rank."""

from __future__ import annotations

import math
import os
import platform
import resource
import socket
from pathlib import Path

from coterie import _native, _system
from coterie._bootstrap import sockets

_SETTINGS = ("COTERIE_TIMEOUT", "COTERIE_TRANSPORT", "COTERIE_INTERFACE", "COTERIE_LOG")


def examine() -> dict[str, str]:
    """Findings by topic. One may have several lines."""
    return {
        "host": f"{socket.gethostname()}: Linux {platform.release()} on {platform.machine()}, "
        f"Python {platform.python_version()}, protocol {_native.PROTOCOL_VERSION}",
        "cores": _cores(),
        "SIMD": _simd(),
        "shared memory": _shared_memory(),
        "interfaces": _interfaces(),
        "RDMA": rdma_devices(Path("/sys/class/infiniband")),
        "limits": _limits(),
        "settings": _settings(),
    }


def rdma_devices(folder: Path) -> str:
    lines = [
        f"{port.parents[1].name} port {port.name}: "
        + ", ".join(filter(None, (_read(port / name) for name in ("link_layer", "state", "rate"))))
        for port in sorted(folder.glob("*/ports/*"))
    ]
    note = "this build has no RDMA transport, and uses TCP between hosts"
    return "\n".join([*lines, note]) if lines else f"no devices; {note}"


def _cores() -> str:
    quota = _system.cpu_quota()
    bound = "no quota" if quota == math.inf else f"a quota of {quota:g}"
    affinity = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} in this process's affinity"
    return f"{_system.usable_cores()} usable ({affinity}, {bound})"


def _simd() -> str:
    used, *others = _native.instruction_sets()
    return f"{used} (also available: {', '.join(others)})" if others else used


def _shared_memory() -> str:
    try:
        _native.shared_bytes(1 << 20).fill(1)
    except (OSError, MemoryError) as error:
        return f"doesn't work: {error}"
    return "works (memfd, so the size of /dev/shm doesn't matter)"


def _interfaces() -> str:
    found = {name: sockets.interface_addresses(name) for _, name in socket.if_nameindex()}
    lines = [f"{name}: {', '.join(addresses)}" for name, addresses in found.items() if addresses]
    return "\n".join(lines) or "none has an address"


def _limits() -> str:
    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    lines = [f"open files: {files}, which init can raise to {most_files}"]
    for name, limit in (
        ("address space", resource.RLIMIT_AS),
        ("file size", resource.RLIMIT_FSIZE),  # It applies to shared memory too.
        ("locked memory", resource.RLIMIT_MEMLOCK),
    ):
        size = resource.getrlimit(limit)[0]
        words = "unlimited" if size == resource.RLIM_INFINITY else f"{size / 2**20:g} MiB"
        lines.append(f"{name}: {words}")
    return "\n".join(lines)


def _settings() -> str:
    lines = [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]
    if os.environ.get("COTERIE_TOKEN"):
        lines.append("COTERIE_TOKEN is set")
    return "\n".join(lines) or "none is set"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip().rpartition(": ")[2]  # A state reads "4: ACTIVE".
    except OSError:
        return ""
