"""Which CPUs each rank gets under `coterie run --bind`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from coterie._system.cores import Node

_T = TypeVar("_T")


def layout(nodes: Sequence[Node], size: int) -> list[list[int]]:
    """The CPUs of each of `size` ranks.

    Neighbouring ranks share a NUMA node, and nodes get ranks in proportion to their CPUs.
    A rank spans nodes only if there are fewer ranks than nodes. Ranks share a core only if their
    node has too few cores, and a CPU only if the host has too few CPUs.
    """
    if size < len(nodes):
        return [_join(map(_join, share)) for share in _deal(nodes, size)]
    weights = [len(_join(node)) for node in nodes]
    counts = [1] * len(nodes)
    for _ in range(size - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda i: weights[i] / (counts[i] + 1))
        counts[roomiest] += 1
    cpus = []
    for node, count in zip(nodes, counts, strict=True):
        units = node if count <= len(node) else [[cpu] for cpu in _join(node)]
        cpus += [_join(share) for share in _deal(units, count)]
    return cpus


def _deal(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    """`count` even runs of `items`. With too few items, neighbours get the same one."""
    bounds = [len(items) * i // count for i in range(count + 1)]
    return [items[bounds[i] : max(bounds[i + 1], bounds[i] + 1)] for i in range(count)]


def _join(groups: Iterable[Sequence[int]]) -> list[int]:
    return [cpu for group in groups for cpu in group]
