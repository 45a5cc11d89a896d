"""What a call sends, counted from its plans, and how long the cost model's links would take."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coterie._plans import cost
from coterie._plans.steps import HELD, Step, Verb
from coterie._plans.topology import Topology
from simulator import collector_paused, make_ranks, run
from simulator.channels import Channels
from simulator.memory import Cuts
from simulator.roles import Role

_LINE, _BESIDE_HEADER = 64, 32


class Traffic(NamedTuple):
    """Each list has an entry for every rank. Bytes are payloads sent, once for each receiver.

    `lines` are the cache lines that a rank reads and another on its host has written: those of its
    messages, and at worst the receipt of each rank that it sends to.
    """

    steps: list[int]
    memory_bytes: list[int]
    network_bytes: list[int]
    connections: list[int]
    seconds: float
    lines: list[int]
    bytes_across_sockets: int
    connected: list[set[int]]


@dataclass
class _Load:
    """Seconds of work for each rank, and bytes through each direction of each host's network."""

    ranks: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    sent: Counter[int] = field(default_factory=Counter)
    received: Counter[int] = field(default_factory=Counter)

    def seconds(self) -> float:
        crossing = max([0, *self.sent.values(), *self.received.values()])
        return max(self.ranks.values(), default=0) + crossing * cost.NETWORK.per_byte


@collector_paused()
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
    stages: defaultdict[tuple[int, int], _Load] = defaultdict(_Load)
    pipeline = _Load()
    latencies: defaultdict[tuple[int, int], float] = defaultdict(float)

    lines, receipts, across_sockets = [0] * size, [set() for _ in range(size)], 0
    sockets = [domain[0] for domain in topology.domains] or [0] * size

    for rank, phase, (verb, stage, block, _, _, _, to), total in _messages(topology, plans, roles):
        if verb is Verb.SIGNAL:
            total = 0
        chunks = Cuts.of(chunking if block and block.buffer <= HELD else None)[total]
        shares = [(stages[phase, stage], 1, chunks[0])]
        if len(chunks) > 1:
            shares.append((pipeline, len(chunks) - 1, total - chunks[0]))
        for peer in to:
            if peer == rank:
                continue
            local = topology.shared and hosts[peer] == hosts[rank]
            link = near if local else far
            latencies[phase, stage] = max(latencies[phase, stage], link.latency)
            (memory_bytes if local else network_bytes)[rank] += total
            if local:
                lines[peer] += len(chunks) + (total > _BESIDE_HEADER) * -(-total // _LINE)
                receipts[rank].add(peer)
                across_sockets += total * (sockets[peer] != sockets[rank])
            else:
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
    lines = [read + len(peers) for read, peers in zip(lines, receipts, strict=True)]
    steps = [len(each) for each in plans]
    return Traffic(
        steps, memory_bytes, network_bytes, connections, seconds, lines, across_sockets, connected
    )


def _messages(topology: Topology, plans: Sequence[Sequence[Step]], roles: Sequence[Role]) -> list:
    """From a run with no chunks and endless buffers, since only that shows the bundles' lengths."""
    endless = cost.capacity(topology)._replace(depth=2**62, ring=2**62, chunking=None)
    channels = Channels(topology, endless, log := [])
    run(ranks := make_ranks(channels, plans, roles), channels)
    ranks.clear()
    return log
