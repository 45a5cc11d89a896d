"""Which algorithm to run, and with how much buffer. Every rank computes the same answers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

from coterie._plans import (
    all_gather,
    all_reduce,
    pairwise,
    reduce,
    reduce_scatter,
    relayed,
    slicing,
    trees,
)
from coterie._plans.steps import Step, Verb
from coterie._plans.topology import MOST_DIRECT, WIDEST, Topology
from coterie._plans.trees import Tree

Algorithm = Callable[..., None]
KiB, MiB = 2**10, 2**20
_SLOT = 128  # As in native/transport/shm.hpp.
_MOST_BUFFERED = 10 * MiB + 128 * KiB  # By a rank for one group: its ring and its slots.


class Link(NamedTuple):
    """Seconds for a message to arrive, for a rank to handle one, and for each byte."""

    latency: float
    overhead: float
    per_byte: float

    def round(self, messages: float, size: float) -> float:
        """The time for a rank to swap `messages` messages of `size` bytes with others."""
        return self.latency + messages * (self.overhead + size * self.per_byte) if messages else 0


SHARED_MEMORY = Link(0.2e-6, 0.05e-6, 1 / 20e9)
CROWDED_MEMORY = Link(3e-6, 0.25e-6, 1 / 5e9)  # A rank has to get a core, and finds its cache cold.
NETWORK = Link(15e-6, 3e-6, 1 / 1.25e9)  # TCP at 10 Gbit/s
MEMORY_PASS = 1 / 80e9  # The chunk is in the cache by then.


def all_reduce_times(topology: Topology, size: int) -> dict[Algorithm, float]:
    """The seconds that the model predicts for each algorithm that suits the topology."""
    ranks, hosts = topology.size, len(topology.hosts)
    local = max(map(len, topology.hosts))
    # What all ranks do, those that share a core do in turn.
    near, turns = _local_link(topology), topology.ranks_per_core if topology.shared else 1
    # Besides what it exchanges, a rank makes a pass over all that it reduces or sends first.
    whole, sliced = size * MEMORY_PASS, size * MEMORY_PASS * (ranks - 1) / ranks
    times: dict[Algorithm, float] = {}
    if topology.is_flat and ranks <= (MOST_DIRECT if hosts == 1 else WIDEST):
        swap = turns * near.round(ranks - 1, size) if hosts == 1 else NETWORK.round(ranks - 1, size)
        times[all_reduce.everyone_reduces] = whole + swap
    if hosts > 1 or ranks > MOST_DIRECT:
        fans = _fans(max(trees.narrow_hosts(topology, True), key=lambda host: len(host.ranks)))
        inside = sum(near.round(fan - 1, size) + turns * near.round(1, size) for fan in fans)
        across = (hosts - 1).bit_length() * NETWORK.round(1, size)
        times[all_reduce.tree] = whole + inside + across
    # A host's ranks share its network, so their bytes add up while their overheads overlap.
    slices, at_once = len(slicing.slice_owners(topology)), max(trees.hosts_at_once(topology), 2)
    inside = turns * near.round(slices * (local - 1) / local, size / slices)
    if slices < ranks and slicing.is_flat(topology):
        inside += turns * (ranks - 1) * near.overhead / 2  # The signals, which go only one way.
    across, left = 0.0, hosts
    while left > 1:
        fan = min(left, at_once)
        across += NETWORK.round(fan - 1, size * left / hosts / fan)
        left = -(-left // fan)
    times[all_reduce.slices] = sliced + 2 * (inside + across)
    return times


def _fans(tree: Tree) -> list[int]:
    return [len(tree.children), *_fans(tree.children[0])] if tree.children else []


def all_reduces(topology: Topology) -> list[tuple[int, Algorithm]]:
    """The quickest algorithm from each size up, beginning at 0. Times are straight lines."""
    fixed, large = all_reduce_times(topology, 0), all_reduce_times(topology, MiB)
    slope = {each: (large[each] - fixed[each]) / MiB for each in fixed}
    choices = [(0, min(fixed, key=lambda each: (fixed[each], slope[each])))]
    while flatter := [each for each in fixed if slope[each] < slope[choices[-1][1]] * (1 - 1e-9)]:
        least, last = choices[-1]
        crossings = {
            each: int((fixed[each] - fixed[last]) / (slope[last] - slope[each])) + 1
            for each in flatter
        }
        following = min(flatter, key=crossings.__getitem__)
        choices.append((max(least, crossings[following]), following))
    return choices


def choose_all_reduce(topology: Topology, size: int) -> Algorithm:
    return next(each for least, each in reversed(all_reduces(topology)) if least <= size)


def choose_reduce(topology: Topology, size: int) -> Algorithm:
    sliced = choose_all_reduce(topology, size) is all_reduce.slices
    return reduce.slices if sliced else reduce.funnel


def choose_reduce_scatter(topology: Topology, size: int) -> Algorithm:
    """A small one of many ranks is an all-reduce, as in native/communicator/reductions.cpp."""
    is_small = topology.size > MOST_DIRECT and choose_all_reduce(topology, size) is all_reduce.tree
    return all_reduce.tree if is_small else reduce_scatter.slices


def pairs(topology: Topology) -> ModuleType:
    """The module with its gather, scatter and all_to_all."""
    return relayed if topology.relays else pairwise


def choose_all_gather(topology: Topology) -> Algorithm:
    if topology.size <= MOST_DIRECT:
        is_direct = topology.is_flat
    else:
        is_one_node = len({topology.node(rank) for rank in range(topology.size)}) == 1
        is_direct = is_one_node and topology.is_shared_memory
    return all_gather.direct if is_direct else all_gather.relayed


def most_bundled(topology: Topology) -> int:
    """The longest block that travels in a bundle, and so may cross the network several times."""
    return max(64 * KiB // topology.size, 128)


def _local_link(topology: Topology) -> Link:
    if not topology.shared:
        return NETWORK
    return CROWDED_MEMORY if topology.crowded else SHARED_MEMORY


class Chunking(NamedTuple):
    """A block travels in about `pieces` chunks of `least` to `most` bytes, all powers of two."""

    least: int
    most: int
    pieces: int


class Capacity(NamedTuple):
    """What a rank can have under way: `depth` messages to each rank and `ring` bytes to all.

    It suffices for every plan when stages lie `stride` rounds apart, as the simulator shows.
    Pairs on one host also share a few buffers of `pair_buffer` bytes, which only make them faster.
    """

    depth: int
    ring: int
    stride: int
    chunking: Chunking
    pair_buffer: int = 0


@functools.lru_cache(maxsize=32)
def capacity(topology: Topology) -> Capacity:
    ranks, stride = topology.size, 1
    chunks_a_round, to_one_rank = _busiest_round(topology)
    # The slowest rank must be able to send a round while the last is unread. A plan that sends to
    # each rank needs a third share for descriptors. The end of the ring may be unused.
    chunks = max((stride + 1) * chunks_a_round, (stride + 2) * min(ranks, WIDEST)) + 3
    depth = max(_ceil_power((stride + 1) * (to_one_rank + 2)), 32)
    if not topology.is_shared_memory:
        best = Chunking(256 * KiB, 256 * KiB, 1)  # Each chunk costs system calls.
    elif topology.crowded:
        # Each may cost a turn on a core, and all who share that share its cache.
        chunk = 64 * KiB if topology.ranks_per_core <= 4 else 32 * KiB
        best = Chunking(chunk, chunk, 1)
    else:
        # One rank reads a chunk as another writes one. A round's chunks stay in a core's cache.
        best = Chunking(32 * KiB, 256 * KiB if ranks == 2 else 128 * KiB, 2)
    slots = depth * _SLOT * (max(map(len, topology.hosts)) if topology.shared else 1)
    budget = _floor_power(max(_MOST_BUFFERED - slots, 2 * MiB))
    most = max(min(best.most, _floor_power(budget // chunks)), KiB)
    chunking = Chunking(min(best.least, most), most, best.pieces)
    ring = 64 * KiB if ranks == 1 else _ceil_power(chunks * most)
    # With more ranks, a pair buffer would have left the cache by the time that it is used again.
    has_pair_buffers = topology.shared and 1 < max(map(len, topology.hosts)) <= 8
    return Capacity(depth, ring, stride, chunking, most if has_pair_buffers else 0)


def lap(topology: Topology, steps: Sequence[Step]) -> int:
    """How much of its ring a rank uses for a plan. On a crowded host less stays in the cache."""
    _, ring, stride, chunking, _ = capacity(topology)
    sends = sum(bool(step.to) and step.verb in (Verb.COPY, Verb.REDUCE) for step in steps)
    return min(((stride + 1) * sends + 3) * chunking.most, ring) if topology.crowded else ring


def _busiest_round(topology: Topology) -> tuple[int, int]:
    """Bounds on the chunks that a rank sends in a round of a pipeline: in all, and to one rank."""

    def copies(tree: Tree) -> int:
        """Shared memory takes one for all readers."""
        is_local = topology.shared and tree.ranks <= set(topology.host_of(tree.carriers[0]))
        return 0 if is_local else len(tree.children) - 1

    blocks = min(topology.size, WIDEST)
    up = max(
        sum(load for _, load in path[1:]) + path[0][1]
        for path in slicing.loads(topology, trees.wide(topology, ordered=True))
    )
    down = list(slicing.loads(topology, trees.wide(topology, ordered=False)))
    passed = max(path[-1][1] for path in down)
    streamed = max(sum(load * copies(tree) for tree, load in path) for path in down)
    in_all, to_one = blocks + up + max(passed, streamed), up + passed
    if topology.relays:
        distances, load = relayed.distances_at_once(topology), relayed.relay_load(topology)
        in_all = max(in_all, distances * (1 + 2 * load))
        to_one = max(to_one, distances * load + 1)
    return in_all, to_one


def _floor_power(n: int) -> int:
    return 1 << n.bit_length() >> 1


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()
