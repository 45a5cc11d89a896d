"""What this host offers a rank."""

from __future__ import annotations

import math
import os
import platform
import socket

from coterie import _adapters, _native
from coterie._bootstrap import rdma
from coterie._bootstrap.network_options import HOW_TO_TRUST, NetworkOptions
from coterie._gpu import doctor as gpus
from coterie._system import cores, files, network

_SETTINGS = (
    "COTERIE_TIMEOUT",
    "COTERIE_TRANSPORT",
    "COTERIE_TRUST_NETWORK",
    "COTERIE_INTERFACE",
    "COTERIE_LOG",
    "COTERIE_CACHE_DIR",
)


def examine() -> dict[str, str]:
    """Findings by topic. One may have several lines."""
    return {
        "host": f"{socket.gethostname()}: Linux {platform.release()} on {platform.machine()}, "
        f"Python {platform.python_version()}, protocol {_native.PROTOCOL_VERSION}",
        "cores": _cores(),
        "SIMD": _simd(),
        "shared memory": _shared_memory(),
        "interfaces": _interfaces(),
        "between hosts": _between_hosts(),
        "RDMA": _rdma(),
        "GPUs": gpus.on_this_host(),
        "torch backend": _adapters.cache.describe(_adapters.TORCH),
        "JAX handler": _adapters.cache.describe(_adapters.XLA),
        "limits": _limits(),
        "settings": _settings(),
    }


def _between_hosts() -> str:
    try:
        is_trusted = NetworkOptions.chosen().is_trusted
    except ValueError as error:
        return str(error)
    if is_trusted:
        return "the network is trusted: arrays travel in the clear, and RDMA and NCCL may be used"
    return f"all is encrypted (TLS 1.3), so neither RDMA nor NCCL is used.\n{HOW_TO_TRUST}"


def _rdma() -> str:
    lines = [f"{port}: {port.link}, {port.state}, {port.rate}" for port in rdma.ports()]
    if not _native.verbs.BUILT:
        return "\n".join([*lines, rdma.NOT_BUILT])
    try:
        verdict = f"works: a write went through {rdma.open_fabric(1)[1]}"
    except rdma.UnusableError as error:
        verdict = f"not used, so hosts talk by TCP: {error}"
    return "\n".join([*lines, verdict])


def _cores() -> str:
    quota = cores.cpu_quota()
    bound = "no quota" if quota == math.inf else f"a quota of {quota:g}"
    affinity = f"{len(cores.affinity())} of {os.cpu_count()} in this process's affinity"
    return f"{cores.usable_cores()} usable ({affinity}, {bound})"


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
    lines = [f"{name}: {', '.join(addresses)}" for name, addresses in network.interfaces().items()]
    return "\n".join(lines) or "none has an address"


def _limits() -> str:
    present, most = files.descriptor_limits()
    lines = [f"open files: {present}, which init can raise to {most}"]
    for name, size in files.size_limits().items():
        lines.append(f"{name}: " + ("unlimited" if size == math.inf else f"{size / 2**20:g} MiB"))
    return "\n".join(lines)


def _settings() -> str:
    lines = [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]
    if os.environ.get("COTERIE_TOKEN"):
        lines.append("COTERIE_TOKEN is set")
    return "\n".join(lines) or "none is set"
