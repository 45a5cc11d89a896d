"""What a Group's call on an array of some size sends: by its plans, and on real ranks."""

import functools

import numpy as np

from coterie._plans import all_reduce, barrier, broadcast, cost, pairwise, reduce, scan, slicing
from simulator import SPECIFICATIONS, Lengths, traffic

# For each call: its algorithm for (topology, size), and that one's arguments.
CALLS = {
    "barrier": (lambda *_: barrier.barrier, ()),
    "all_reduce": (cost.choose_all_reduce, ()),
    "reduce": (cost.choose_reduce, (0,)),
    "reduce_scatter": (cost.choose_reduce_scatter, ()),
    "scan": (lambda *_: scan.chain, (False,)),
    "broadcast": (lambda *_: broadcast.tree, (0,)),
    "all_gather": (lambda topology, _: cost.choose_all_gather(topology), ()),
    "gather": (lambda topology, _: cost.pairs(topology).gather, (0,)),
    "scatter": (lambda topology, _: cost.pairs(topology).scatter, (0,)),
    "all_to_all": (lambda topology, _: cost.pairs(topology).all_to_all, (False,)),
    "shift": (lambda *_: pairwise.shift, (1, True)),
}
# In these, a block is one rank's share of the array.
SHARED_OUT = {"reduce_scatter", "all_gather", "gather", "scatter", "all_to_all"}


def counted(algorithm, topology, block, *arguments):
    roles = SPECIFICATIONS[algorithm].roles(topology, Lengths((block,)), *arguments)
    return traffic.count(topology, _plans(algorithm, topology, arguments), roles)


@functools.lru_cache(maxsize=1)
def _plans(algorithm, topology, arguments):
    return SPECIFICATIONS[algorithm].plans(topology, arguments)


def counted_call(name, topology, size):
    """`size` is that of the whole array: a rank's input, or the result of a gather."""
    choose, arguments = CALLS[name]
    algorithm = choose(topology, size)
    if algorithm in (all_reduce.slices, reduce.slices):
        size //= len(slicing.slice_owners(topology))
    elif name in SHARED_OUT and algorithm is not all_reduce.tree:
        size //= topology.size
    return counted(algorithm, topology, size, *arguments)


def sent(world, sizes):
    """The topology, and by (call, size) the bytes that this rank sends over memory and TCP."""

    def totals():
        peers = world.stats()["peers"].values()
        kinds = ("shm", "tcp")
        return np.array([sum(p["bytes_sent"] for p in peers if p["transport"] == k) for k in kinds])

    moved = {}
    for size in sizes:
        # The others also send descriptors, whose lengths the simulator makes up.
        for name in sorted(CALLS.keys() - {"barrier", "broadcast", "scatter", "shift"}):
            before, share = totals(), world.size if name.endswith("gather") else 1
            getattr(world, name)(np.ones(size // 4 // share, np.float32))
            moved[name, size] = tuple(totals() - before)
    return world._planner.topology, moved
