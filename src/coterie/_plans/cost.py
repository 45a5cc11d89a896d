"""Which algorithm to run, and with how much buffer. Every rank computes the same answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from coterie._plans import all_gather, all_reduce, reduce
from coterie._plans.topology import Topology

Algorithm = Callable[..., None]
KiB, MiB = 2**10, 2**20


class Link(NamedTuple):
    """Seconds for a message to arrive, for a rank to handle one, and for each byte."""

    latency: float
    overhead: float
    per_byte: float

    def round(self, messages: float, size: float) -> float:
        """The time for a rank to swap `messages` messages of `size` bytes with others."""
        return self.latency + messages * (self.overhead + size * self.per_byte) if messages else 0


SHARED_MEMORY = Link(0.2e-6, 0.05e-6, 1 / 20e9)
CROWDED_MEMORY = SHARED_MEMORY._replace(latency=1.5e-6)  # A round needs every rank to get a core.
NETWORK = Link(15e-6, 3e-6, 1 / 1.25e9)  # TCP at 10 Gbit/s
MEMORY_PASS = 1 / 80e9  # The chunk is in the cache by then.


def all_reduce_times(topology: Topology, size: int) -> dict[Algorithm, float]:
    """The seconds that the model predicts for each algorithm that suits the topology."""
    ranks, hosts = topology.size, len(topology.hosts)
    local = max(map(len, topology.hosts))
    near = _local_link(topology)
    # Besides what it exchanges, a rank makes a pass over all that it reduces or sends first.
    whole, sliced = size * MEMORY_PASS, size * MEMORY_PASS * (ranks - 1) / ranks
    times: dict[Algorithm, float] = {}
    if topology.is_flat:
        link = near if hosts == 1 else NETWORK
        times[all_reduce.everyone_reduces] = whole + link.round(ranks - 1, size)
    if hosts > 1:
        inside = near.round(local - 1, size) + near.round(local > 1, size)
        across = (hosts - 1).bit_length() * NETWORK.round(1, size)
        times[all_reduce.recursive_doubling] = whole + inside + across
    # A host's ranks share its network, so their bytes add up while their overheads overlap.
    inside = near.round((local - 1) * hosts, size / ranks)
    times[all_reduce.slices] = sliced + 2 * (inside + NETWORK.round(hosts - 1, size / hosts))
    return times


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


def choose_all_gather(topology: Topology) -> Algorithm:
    return all_gather.direct if topology.is_flat else all_gather.relayed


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


def capacity(topology: Topology) -> Capacity:
    ranks, fewest = topology.size, min(map(len, topology.hosts))
    if not topology.shared:
        chunks_a_round = 3 * ranks  # Each receiver gets a copy of its own.
    elif fewest == 1 < ranks:
        chunks_a_round = 2 * ranks + 2
    else:
        chunks_a_round = ranks + 1 if len(topology.hosts) == 1 else ranks + 3
    stride = 1
    # The slowest rank must be able to send a round while the last is unread. The third share is
    # for the descriptors that go ahead of the first, and for the unused end of the ring.
    chunks = (stride + 2) * chunks_a_round
    if not topology.is_shared_memory:
        best = Chunking(256 * KiB, 256 * KiB, 1)  # Each chunk costs system calls.
    elif topology.crowded:
        best = Chunking(64 * KiB, 64 * KiB, 1)  # Each may cost a turn on a core.
    else:
        # One rank reads a chunk as another writes one. A round's chunks stay in a core's cache.
        best = Chunking(32 * KiB, 256 * KiB if ranks == 2 else 128 * KiB, 2)
    budget = 8 * MiB if ranks <= 256 else 16 * MiB
    most = max(min(best.most, _floor_power(budget // chunks)), KiB)
    chunking = Chunking(min(best.least, most), most, best.pieces)
    ring = 64 * KiB if ranks == 1 else _ceil_power(chunks * most)
    carried = -(
        -ranks // min((len(host) for host in topology.hosts if len(host) > 1), default=ranks)
    )
    depth = max(_ceil_power((stride + 1) * (2 * carried + 4)), 32)
    # With more ranks, a pair buffer would have left the cache by the time that it is used again.
    has_pair_buffers = topology.shared and 1 < max(map(len, topology.hosts)) <= 8
    return Capacity(depth, ring, stride, chunking, most if has_pair_buffers else 0)


def _floor_power(n: int) -> int:
    return 1 << n.bit_length() >> 1


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()
