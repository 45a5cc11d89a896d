"""Which ranks keep copies of which shards."""

from __future__ import annotations

import functools

from coterie._plans.topology import Topology

Holdings = list[list[int]]
"""For each rank, whose shards it steps: its own first."""


def ring(size: int, replicas: int) -> Holdings:
    """Each rank has copies from the ranks before it."""
    return [[(rank - back) % size for back in range(min(replicas, size))] for rank in range(size)]


@functools.lru_cache(maxsize=16)
def place(topology: Topology, replicas: int) -> Holdings:
    """A shard's copies lie on as many hosts as they can, since a host's ranks are lost together."""
    size, hosts, host_of = topology.size, topology.hosts, topology.host_number
    copies = min(replicas, size)
    for even in (ring(size, replicas), _far_apart(topology, copies)):
        if all(len(set(map(host_of, some))) == min(copies, len(hosts)) for some in even):
            return even

    # A host has too many of the ranks, so the others must take more than their share.
    holdings, loads = ring(size, 1), [len(host) for host in hosts]
    for owner in range(size):
        home = host_of(owner)
        used = [int(number == home) for number in range(len(hosts))]
        for _ in range(copies - 1):
            *_, number = min(
                (used[n], loads[n] / len(host), (n - home) % len(hosts), n)
                for n, host in enumerate(hosts)
                if used[n] < len(host)
            )
            free = (rank for rank in hosts[number] if owner not in holdings[rank])
            holdings[min(free, key=lambda rank: len(holdings[rank]))].append(owner)
            used[number] += 1
            loads[number] += 1
    return holdings


def _far_apart(topology: Topology, copies: int) -> Holdings:
    """At equal distances round a circle on which each host's ranks stand together."""
    circle = [rank for host in topology.hosts for rank in host]
    gap = len(circle) // copies
    held = {rank: [circle[at - i * gap] for i in range(copies)] for at, rank in enumerate(circle)}
    return [held[rank] for rank in range(len(circle))]
