"""For each algorithm: which collective it claims to be, on what topologies, with what arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from coterie._plans import (
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    pairwise,
    reduce,
    reduce_scatter,
    relayed,
    scan,
    slicing,
)
from coterie._plans.cost import Algorithm
from coterie._plans.steps import Plan, Step
from coterie._plans.topology import WIDEST, Topology
from simulator import roles
from simulator.rank import Script
from simulator.roles import Graph, Role

Arguments = tuple[Any, ...]

# Up to this many ranks every root and shift is tried.
_MOST_EXHAUSTED = 8


class Specification(NamedTuple):
    algorithm: Algorithm
    roles: Callable[..., list[Role]]  # (topology, lengths, *arguments)
    variants: Callable[[Topology], Sequence[Arguments]] = lambda topology: [()]
    suits: Callable[[Topology], bool] = lambda topology: True
    shared_algorithm: Algorithm | None = None  # Tried first by ranks whose arrays are shared.
    arguments_of: Callable[..., Arguments] = lambda rank, *arguments: arguments
    checks_signatures: bool = True

    @property
    def name(self) -> str:
        return f"{self.algorithm.__module__.rpartition('.')[2]}.{self.algorithm.__name__}"

    def in_words(self, arguments: Arguments) -> str:
        return f"{self.name}({', '.join(map(repr, arguments))})"

    def plans(self, topology: Topology, arguments: Arguments) -> list[list[Step]]:
        return [
            _write(self.algorithm, topology, rank, *self.arguments_of(rank, *arguments))
            for rank in range(topology.size)
        ]

    def shared_scripts(
        self, topology: Topology, ordinary: Sequence[Role], shared: Collection[int]
    ) -> Iterator[tuple[int, Script]]:
        if self.shared_algorithm and shared and slicing.is_flat(topology):
            role = roles.sliced_anew(topology, ordinary[0])
            for rank in shared:
                yield rank, Script(_write(self.shared_algorithm, topology, rank), role)


def _write(algorithm: Algorithm, topology: Topology, rank: int, *arguments: object) -> list[Step]:
    plan = Plan(topology, rank)
    algorithm(plan, *arguments)
    return plan.steps


def _roots(topology: Topology) -> list[Arguments]:
    """All, or else the first of one host and some other rank, which varies with the size."""
    if topology.size <= _MOST_EXHAUSTED:
        return [(root,) for root in range(topology.size)]
    return [(topology.hosts[len(topology.hosts) // 2][0],), (topology.size * 7 // 9 + 1,)]


def _shifts(topology: Topology) -> list[Arguments]:
    size = topology.size
    if size <= _MOST_EXHAUSTED:
        return [(by, periodic) for by in range(-size, size + 2) for periodic in (False, True)]
    return [(1, False), (-(size // 3), True)]


def _flags(topology: Topology) -> list[Arguments]:
    return [(False,), (True,)]


def _graphs(topology: Topology) -> list[Arguments]:
    return [(Graph.random(topology.size, degree),) for degree in (2, 16)]


def _has_few_receivers(topology: Topology) -> bool:
    """Over a network, each takes room."""
    return topology.is_shared_memory or topology.size <= WIDEST


def _has_hosts(topology: Topology) -> bool:
    return topology.relays


_ALL = [
    Specification(all_gather.direct, roles.all_gather, suits=_has_few_receivers),
    Specification(all_gather.relayed, roles.all_gather),
    Specification(
        all_reduce.everyone_reduces,
        roles.all_reduce,
        suits=lambda topology: topology.is_flat and topology.size <= WIDEST,
        shared_algorithm=all_reduce.shared_slices,
    ),
    Specification(all_reduce.tree, roles.all_reduce),
    Specification(
        all_reduce.slices, roles.sliced_all_reduce, shared_algorithm=all_reduce.shared_slices
    ),
    Specification(barrier.barrier, roles.barrier),
    Specification(broadcast.tree, roles.broadcast, _roots),
    Specification(pairwise.all_to_all, roles.all_to_all, _flags),
    Specification(
        pairwise.exchange,
        roles.exchange,
        _graphs,
        arguments_of=lambda rank, graph: (graph.targets[rank], graph.sources[rank], True),
        checks_signatures=False,  # The all-reduce that comes before it in the same call does.
    ),
    Specification(pairwise.gather, roles.gather, _roots),
    Specification(pairwise.scatter, roles.scatter, _roots),
    Specification(pairwise.shift, roles.shift, _shifts),
    Specification(reduce.funnel, roles.reduce, _roots),
    Specification(reduce.slices, roles.sliced_reduce, _roots),
    Specification(reduce_scatter.slices, roles.reduce_scatter),
    Specification(relayed.all_to_all, roles.all_to_all, _flags, _has_hosts),
    Specification(relayed.gather, roles.gather, _roots, _has_hosts),
    Specification(relayed.scatter, roles.scatter, _roots, _has_hosts),
    Specification(scan.chain, roles.scan, _flags),
]
SPECIFICATIONS = {specification.algorithm: specification for specification in _ALL}
