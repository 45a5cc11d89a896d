"""Where a group's ranks are, which is all that an algorithm may depend on."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

Host = tuple[int, ...]
Domain = tuple[int, int, int]
"""A rank's socket, NUMA node and last-level cache. Each is -1 if the rank may run on several."""

MOST_DIRECT = 8
"""Up to this many ranks, a message to each takes less time than the rounds of a tree."""
WIDEST = 64
"""The most blocks that a plan moves at once. Each takes room in the ring, and shortens chunks."""


@dataclass(frozen=True)
class Topology:
    """The same on every rank of a group.

    `hosts` has each host's ranks in order, and is ordered by their first. `shared` says that
    ranks on one host talk through shared memory. `ranks_per_core` is that of the fullest host.
    `domains` has an entry for each rank, or none if they would tell no host's ranks apart.
    """

    hosts: tuple[Host, ...]
    shared: bool = True
    ranks_per_core: int = 1
    domains: tuple[Domain, ...] = ()

    @classmethod
    def of(
        cls,
        labels: Iterable[Hashable],
        shared: bool = True,
        ranks_per_core: int = 1,
        domains: Sequence[Domain] = (),
    ) -> Topology:
        """From a label for each rank's host."""
        hosts: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            hosts.setdefault(label, []).append(rank)
        if not (shared and domains) or all(
            domains[rank] == domains[host[0]] for host in hosts.values() for rank in host
        ):
            domains = ()
        return cls(tuple(map(tuple, hosts.values())), shared, ranks_per_core, tuple(domains))

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def crowded(self) -> bool:
        return self.ranks_per_core > 1

    @property
    def is_flat(self) -> bool:
        """Whether there is one level only: a single host, or a single rank on each."""
        return len(self.hosts) in (1, self.size)

    @property
    def is_shared_memory(self) -> bool:
        """Whether every pair of ranks shares memory."""
        return self.size == 1 or (self.shared and len(self.hosts) == 1)

    @property
    def relays(self) -> bool:
        """Whether blocks go by way of other ranks, which spares connections between hosts."""
        return len(self.hosts) > 1 and self.size > MOST_DIRECT

    @cached_property
    def lanes(self) -> int:
        """How many of each host's first ranks carry its traffic.

        Each is connected only to the rank in the same place on other hosts, which are its *lane*.
        """
        return self.size if len(self.hosts) == 1 else min(*map(len, self.hosts), WIDEST)

    def host_number(self, rank: int) -> int:
        return self._places[rank][0]

    def host_of(self, rank: int) -> Host:
        return self.hosts[self.host_number(rank)]

    def index(self, rank: int) -> int:
        """Its place on its host."""
        return self._places[rank][1]

    def position(self, rank: int) -> int:
        """Its place among all ranks, host by host."""
        return self._places[rank][2]

    def carrier(self, host: Host, rank: int) -> int:
        """The rank of `host` in the lane that serves `rank`."""
        return host[self.index(rank) % self.lanes]

    def node(self, rank: int) -> tuple[int, ...]:
        return self.domains[rank][:2] if self.domains else ()

    @cached_property
    def _places(self) -> dict[int, tuple[int, int, int]]:
        hosts = enumerate(self.hosts)
        ranks = [(rank, number, i) for number, host in hosts for i, rank in enumerate(host)]
        return {rank: (number, i, position) for position, (rank, number, i) in enumerate(ranks)}
