"""What a call sends, counted from its plans, and how long the cost model's links would take."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coterie._plans import cost
from coterie._plans.steps import Step, Verb
from coterie._plans.topology import Topology
from simulator.memory import Memory
from simulator.roles import Role


class Traffic(NamedTuple):
    """Each list has an entry for every rank. Bytes are payloads sent, once for each receiver."""

    steps: list[int]
    memory_bytes: list[int]
    network_bytes: list[int]
    connections: list[int]
    seconds: float


@dataclass
class _Load:
    """Seconds of work for each rank, and bytes through each direction of each host's network."""

    ranks: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    sent: Counter[int] = field(default_factory=Counter)
    received: Counter[int] = field(default_factory=Counter)

    def seconds(self) -> float:
        crossing = max([0, *self.sent.values(), *self.received.values()])
        return max(self.ranks.values(), default=0) + crossing * cost.NETWORK.per_byte


def count(topology: Topology, plans: Sequence[Sequence[Step]], roles: Sequence[Role]) -> Traffic:
    """The first chunks pass through the stages in turn, and all others follow as a pipeline.

    Each of those phases takes as long as its busiest rank needs to send or to receive, plus the
    time that the busiest host's network needs. A stage also costs its slowest link's latency.
    """
    size, chunking = topology.size, cost.capacity(topology).chunking
    near, far = cost.SHARED_MEMORY, cost.NETWORK
    if topology.crowded:
        near = cost.CROWDED_MEMORY
    hosts = [topology.host_number(rank) for rank in range(size)]
    memory_bytes, network_bytes = [0] * size, [0] * size
    connected: list[set[int]] = [set() for _ in range(size)]
    stages: defaultdict[int, _Load] = defaultdict(_Load)
    pipeline = _Load()
    latencies: defaultdict[int, float] = defaultdict(float)

    for rank, (steps, role) in enumerate(zip(plans, roles, strict=True)):
        memory = Memory(rank, role, chunking)
        for verb, stage, block, _, _, _, to in steps:
            if not to:
                continue
            chunks: Sequence[int] = [0]
            total = 0
            if block and verb is not Verb.SIGNAL:
                total = memory.lengths[block.buffer][block.number]
                chunks = memory.cuts[block.buffer][total]
            shares = [(stages[stage], 1, chunks[0])]
            if len(chunks) > 1:
                shares.append((pipeline, len(chunks) - 1, total - chunks[0]))
            for peer in to:
                if peer == rank:
                    continue
                local = topology.shared and hosts[peer] == hosts[rank]
                link = near if local else far
                latencies[stage] = max(latencies[stage], link.latency)
                (memory_bytes if local else network_bytes)[rank] += total
                if not local:
                    connected[rank].add(peer)
                    connected[peer].add(rank)
                for load, messages, length in shares:
                    work = messages * link.overhead + local * length * link.per_byte
                    load.ranks[rank] += work
                    load.ranks[~peer] += work  # Receiving is counted apart from sending.
                    if not local:
                        load.sent[hosts[rank]] += length
                        load.received[hosts[peer]] += length

    seconds = sum(latencies.values()) + sum(map(_Load.seconds, [*stages.values(), pipeline]))
    connections = [len(peers) for peers in connected]
    return Traffic(
        [len(steps) for steps in plans], memory_bytes, network_bytes, connections, seconds
    )
