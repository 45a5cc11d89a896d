"""Where a group's ranks are, which is all that an algorithm may depend on."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

Host = tuple[int, ...]


@dataclass(frozen=True)
class Topology:
    """The same on every rank of a group.

    `hosts` has each host's ranks in order, and is ordered by their first. `shared` says that
    ranks on one host talk through shared memory, and `crowded` that they outnumber its cores.
    """

    hosts: tuple[Host, ...]
    shared: bool = True
    crowded: bool = False

    @classmethod
    def of(cls, labels: Iterable[Hashable], shared: bool = True, crowded: bool = False) -> Topology:
        """From a label for each rank's host."""
        hosts: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            hosts.setdefault(label, []).append(rank)
        return cls(tuple(map(tuple, hosts.values())), shared, crowded)

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def is_flat(self) -> bool:
        """Whether there is one level only: a single host, or a single rank on each."""
        return len(self.hosts) in (1, self.size)

    @property
    def is_shared_memory(self) -> bool:
        """Whether every pair of ranks shares memory."""
        return self.size == 1 or (self.shared and len(self.hosts) == 1)

    def host_number(self, rank: int) -> int:
        return self._places[rank][0]

    def host_of(self, rank: int) -> Host:
        return self.hosts[self.host_number(rank)]

    def carrier(self, host: Host, owner: int) -> int:
        """The rank that takes `owner`'s block into or out of `host`.

        Blocks are dealt round the host's ranks, so that all of them share the network's work.
        """
        number, position = self._places[owner]
        return owner if self.hosts[number][0] == host[0] else host[position % len(host)]

    def seen_from(self, host: Host) -> list[int]:
        """All ranks, starting at `host`, so that hosts don't all send to the same one first."""
        number = self.host_number(host[0])
        return [rank for each in self.hosts[number:] + self.hosts[:number] for rank in each]

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        ranks = [(number, rank) for number, host in enumerate(self.hosts) for rank in host]
        return {rank: (number, position) for position, (number, rank) in enumerate(ranks)}
