"""The ranks of a world: their hosts, addresses and transports."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from coterie._bootstrap.network_options import NetworkOptions
from coterie._native import verbs
from coterie._plans.topology import Domain, Topology

# The transports that are used even inside a host.
NETWORKS = ("tcp", "verbs")


class Member(msgspec.Struct):
    """What a rank tells the others about itself."""

    host: str  # Only for messages: names don't say who shares memory.
    pid: int
    socket: str  # The name of its abstract Unix socket.
    label: str  # Tests give ranks different ones to put them on different hosts.
    network: NetworkOptions
    cpus: list[int]
    domain: Domain
    quota: float  # In cores.


@dataclass(frozen=True)
class Directory:
    """`hosts` gives, for each rank, the lowest rank on its host.

    `endpoints` has the address and port of each rank's TCP listener, if the job needs any.
    `reach` is there if this rank has RDMA, and `signing_key` if data leaves a host in the clear.
    """

    rank: int
    members: Sequence[Member]
    hosts: Sequence[int]
    endpoints: Sequence[tuple[str, int]] = ()
    reach: verbs.Reach | None = None
    status_key: bytes = field(default=b"", repr=False)
    signing_key: bytes = field(default=b"", repr=False)

    @property
    def network(self) -> NetworkOptions:
        return self.members[self.rank].network

    def is_in_the_clear(self, rank: int) -> bool:
        """Whether data travels between this rank and that one with no encryption."""
        return self.network.is_trusted or self.hosts[rank] == self.hosts[self.rank]

    @property
    def shared(self) -> bool:
        """Whether the ranks of a host talk through shared memory."""
        return self.network.transport not in NETWORKS

    def is_near(self, rank: int) -> bool:
        """Whether this rank talks to that one through shared memory."""
        return self.shared and self.hosts[rank] == self.hosts[self.rank]

    def transport_to(self, rank: int) -> str:
        """The expected transport. RDMA is tried as a connection opens, so "verbs" may yet fail."""
        if self.is_near(rank):
            return "shm"
        offered, proven, obstacle = self.reach.of(rank) if self.reach else (False, False, "")
        if obstacle:
            return "verbs+tcp" if proven else "tcp"
        return "verbs" if offered else "tcp"

    def topology(self, ranks: Sequence[int]) -> Topology:
        hosts = [self.hosts[rank] for rank in ranks]
        domains = [self.members[rank].domain for rank in ranks]
        return Topology.of(
            hosts, self.shared, max(map(self.ranks_per_core.__getitem__, hosts)), domains
        )

    def other_node(self, rank: int) -> int:
        """The NUMA node of a rank that shares memory with this one from another, or else -1."""
        own, theirs = (self.members[each].domain[1] for each in (self.rank, rank))
        return theirs if self.is_near(rank) and theirs != own else -1

    @functools.cached_property
    def ranks_per_core(self) -> dict[int, int]:
        """For each host, rounded up.

        Containers on one machine can be separate hosts and share its cores, so ranks are counted
        by machine name here. A wrong guess costs time and nothing else.
        """
        machines: dict[str, list[int]] = {}
        for rank, member in enumerate(self.members):
            machines.setdefault(member.host, []).append(rank)
        found: dict[int, int] = {}
        for ranks in machines.values():
            members = [self.members[rank] for rank in ranks]
            cpus = len({cpu for member in members for cpu in member.cpus})
            each = math.ceil(len(ranks) / min(cpus, *(member.quota for member in members)))
            for host in {self.hosts[rank] for rank in ranks}:
                found[host] = max(found.get(host, 1), each)
        return found
