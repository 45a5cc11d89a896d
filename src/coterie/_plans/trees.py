"""Trees over a group's ranks, which follow its hosts, sockets, NUMA nodes and caches.

For a given block, each subtree has a *carrier*: the one of its ranks that deals with the rest of
the group. A rank that carries a tree also carries the subtree that it is in.

An *ordered* tree is one for reductions. Their fixed order pairs adjacent ranks, level by level, so
its subtrees are aligned runs of 2^k ranks, or of hosts. It follows the hardware only as far as that
allows, and gives the same bits on any.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from coterie._plans.topology import MOST_DIRECT, WIDEST, Host, Topology

_T = TypeVar("_T")
Pick = Callable[["Tree", int], int]
"""Chooses the carrier of a subtree, given its parent's, which is not in it."""

# A root's message from each of four hosts takes less time than another round across the network.
_NARROW_ACROSS = 4
# Fewer ranks than this gain too little from a level of their own, if that splits their node.
_LEAST_HALVED = 16


def _first(tree: Tree, above: int) -> int:
    return tree.carriers[0]


class Tree:
    """A single rank has no children. `carriers` are those of its ranks that may carry it."""

    def __init__(self, carriers: Sequence[int], children: Sequence[Tree] = ()) -> None:
        self.carriers, self.children = carriers, children
        self.ranks: frozenset[int] = frozenset(carriers).union(*(c.ranks for c in children))
        self.height: int = max((child.height + 1 for child in children), default=0)
        self.carriers_on: dict[tuple[int, ...], list[int]] = {}  # By node, inside a host.

    def place(self, rank: int, top: int | None = None, pick: Pick = _first) -> Place:
        """Where `rank` stands if `top` carries the whole tree. By default its first rank does."""
        tree, carrier = self, self.carriers[0] if top is None else top
        parent, depth, hops = None, 0, 0
        while carrier != rank:
            tree, depth = tree._child_with(rank), depth + 1
            if carrier not in tree.ranks:
                parent, carrier, hops = carrier, pick(tree, carrier), hops + 1
        carried, levels = tree, []
        while tree.children:
            levels.append([(c, rank if rank in c.ranks else pick(c, rank)) for c in tree.children])
            tree = tree._child_with(rank)
        children = [carrier for level in levels for _, carrier in level if carrier != rank]
        return Place(carried, depth, parent, hops, levels, children)

    def _child_with(self, rank: int) -> Tree:
        return next(child for child in self.children if rank in child.ranks)


class Place(NamedTuple):
    """A rank's part in a tree, for one block."""

    tree: Tree  # The largest that it carries,
    depth: int  # which lies this far below the whole.
    parent: int | None
    hops: int  # From the top.
    levels: list[list[tuple[Tree, int]]]  # From `depth` down: its trees' children and carriers.
    children: list[int]


@functools.lru_cache(maxsize=32)
def narrow(topology: Topology, ordered: bool) -> Tree:
    """The tree for small calls, in which no rank waits for many others."""
    across = MOST_DIRECT if topology.size <= MOST_DIRECT else _NARROW_ACROSS
    return _over_hosts(topology, narrow_hosts(topology, ordered), across)


@functools.lru_cache(maxsize=32)
def narrow_hosts(topology: Topology, ordered: bool) -> list[Tree]:
    """Its part on each host. On crowded cores a level costs every rank a turn, so it has few."""
    fan = WIDEST if topology.crowded else MOST_DIRECT
    builder = _HostBuilder(topology, fan, 3 if topology.size > MOST_DIRECT else 0, halves=False)
    return [builder.build(host, ordered) for host in topology.hosts]


def tops(topology: Topology, ordered: bool) -> Sequence[Tree]:
    """The narrow trees whose carriers exchange what they have, which saves the way up and down."""
    hosts = narrow_hosts(topology, ordered)
    return hosts if len(hosts) > 1 or topology.crowded else hosts[0].children or hosts


@functools.lru_cache(maxsize=32)
def wide(topology: Topology, ordered: bool) -> Tree:
    """The tree for large calls. Each level costs a copy, so only NUMA nodes and hosts add one."""
    builder = _HostBuilder(topology, WIDEST, 2, halves=True)
    hosts = [builder.build(host, ordered) for host in topology.hosts]
    return _over_hosts(topology, hosts, max(hosts_at_once(topology), 2))


def hosts_at_once(topology: Topology) -> int:
    """The most hosts, a power of two, whose lanes have no more than WIDEST ranks."""
    return 1 << max(WIDEST // topology.lanes, 1).bit_length() - 1


def _over_hosts(topology: Topology, hosts: Sequence[Tree], fan: int) -> Tree:
    if len(hosts) == 1:
        return hosts[0]
    runs = _runs(hosts, _child_width(len(hosts), fan))
    children = [_over_hosts(topology, run, fan) for run in runs]
    return Tree([rank for host in hosts for rank in host.carriers], children)


class _HostBuilder(NamedTuple):
    """It heeds the first `levels` parts of each domain, and joins up to `fan` subtrees at once."""

    topology: Topology
    fan: int
    levels: int
    halves: bool

    def build(self, host: Host, ordered: bool) -> Tree:
        tree = self._subtree(host, ordered)
        tree.carriers, tree.carriers_on = host[: self.topology.lanes], {}
        return tree

    def _subtree(self, ranks: Sequence[int], ordered: bool) -> Tree:
        if len(ranks) == 1:
            return Tree(ranks)
        parts = self._aligned_parts(ranks) if ordered else self._parts(ranks)
        tree = Tree(ranks, [self._subtree(part, ordered) for part in parts])
        for rank in ranks:
            tree.carriers_on.setdefault(self.topology.node(rank), []).append(rank)
        return tree

    def _parts(self, ranks: Sequence[int]) -> list[Sequence[int]]:
        domains = self._domains(ranks) or [[rank] for rank in ranks]
        count = len(_runs(domains, _child_width(len(domains), self.fan)))
        bounds = [len(domains) * i // count for i in range(count + 1)]
        return [_joined(domains[start:stop]) for start, stop in itertools.pairwise(bounds)]

    def _aligned_parts(self, ranks: Sequence[int]) -> list[Sequence[int]]:
        domains = self._domains(ranks)
        if not domains or _joined(domains) != list(ranks):
            return _runs(ranks, _child_width(len(ranks), self.fan))
        # The longest aligned runs of which none lies in two domains.
        least = min(n & -n for n in itertools.accumulate(map(len, domains[:-1])))
        count = -(-len(ranks) // least)
        if self.halves and count > len(domains) and len(ranks) > _LEAST_HALVED:
            return _runs(ranks, 1 << (len(ranks) - 1).bit_length() - 1)
        return _runs(ranks, least * _child_width(count, self.fan))

    def _domains(self, ranks: Sequence[int]) -> list[list[int]]:
        """The ranks of each domain of the largest kind that tells some of them apart."""
        for level in range(self.levels if self.topology.domains else 0):
            domains: dict[int, list[int]] = {}
            for rank in ranks:
                domains.setdefault(self.topology.domains[rank][level], []).append(rank)
            if len(domains) > 1:
                return list(domains.values())
        return []


def _child_width(count: int, fan: int) -> int:
    """How many of `count` items each subtree gets, for the fewest and most even levels of `fan`."""
    bits = (count - 1).bit_length()
    levels = -(-bits // (fan.bit_length() - 1))
    return 1 << bits - bits // levels


def _runs(items: Sequence[_T], width: int) -> list[Sequence[_T]]:
    return [items[start : start + width] for start in range(0, len(items), width)]


def _joined(groups: Iterable[Sequence[int]]) -> list[int]:
    return [rank for group in groups for rank in group]
