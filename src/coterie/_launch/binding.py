"""Which CPUs each rank gets under `coterie run --bind`."""

from __future__ import annotations

import itertools

from coterie._system.cores import Hardware


def layout(hardware: Hardware, size: int) -> list[list[int]]:
    """The CPUs of each of `size` ranks.

    Neighbouring ranks share a socket, a NUMA node and a cache, and each of those gets ranks in
    proportion to its CPUs. A rank spans several only where there are fewer ranks than those. Ranks
    share a core only if their cache has too few cores, and a CPU only if the host has too few CPUs.
    """
    if isinstance(hardware, int):
        return [[hardware]] * size
    if size < len(hardware):
        bounds = [len(hardware) * i // size for i in range(size + 1)]
        return [_cpus(hardware[start:stop]) for start, stop in itertools.pairwise(bounds)]
    weights = [len(_cpus(part)) for part in hardware]
    counts = [1] * len(hardware)
    for _ in range(size - len(hardware)):
        counts[max(range(len(hardware)), key=lambda i: weights[i] / (counts[i] + 1))] += 1
    shares = (layout(part, count) for part, count in zip(hardware, counts, strict=True))
    return [cpus for share in shares for cpus in share]


def _cpus(hardware: Hardware) -> list[int]:
    return (
        [hardware] if isinstance(hardware, int) else [c for part in hardware for c in _cpus(part)]
    )
