"""Who is in a world, and where."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from coterie._plans.topology import Topology


class Member(msgspec.Struct):
    """What a rank tells the others about itself."""

    host: str  # Only for messages: names don't say who shares memory.
    pid: int
    socket: str  # The name of its abstract Unix socket.
    label: str  # Tests give ranks different ones to put them on different hosts.
    transport: str
    cpus: list[int]
    quota: float  # In cores.


@dataclass(frozen=True)
class Directory:
    """`hosts` gives, for each rank, the lowest rank on its host.

    `endpoints` has the address and port of each rank's TCP listener, if the job needs any.
    """

    rank: int
    members: Sequence[Member]
    hosts: Sequence[int]
    endpoints: Sequence[tuple[str, int]] = ()

    @property
    def shared(self) -> bool:
        """Whether the ranks of a host talk through shared memory."""
        return self.members[0].transport != "tcp"

    def transport_to(self, rank: int) -> str:
        return "shm" if self.shared and self.hosts[rank] == self.hosts[self.rank] else "tcp"

    def topology(self, ranks: Sequence[int]) -> Topology:
        hosts = [self.hosts[rank] for rank in ranks]
        return Topology.of(hosts, self.shared, not self.crowded_hosts.isdisjoint(hosts))

    @functools.cached_property
    def crowded_hosts(self) -> set[int]:
        """Those with more ranks than cores for them.

        Containers on one machine can be separate hosts and share its cores, so ranks are counted
        by machine name here. A wrong guess costs time and nothing else.
        """
        machines: dict[str, list[int]] = {}
        for rank, member in enumerate(self.members):
            machines.setdefault(member.host, []).append(rank)
        crowded = set()
        for ranks in machines.values():
            members = [self.members[rank] for rank in ranks]
            cpus = len({cpu for member in members for cpu in member.cpus})
            if len(ranks) > min(cpus, *(member.quota for member in members)):
                crowded |= {self.hosts[rank] for rank in ranks}
        return crowded
