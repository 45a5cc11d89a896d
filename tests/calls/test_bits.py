"""An element's bits depend on its inputs and the placement, and on nothing else."""

import itertools

import numpy as np
import oracle
import pytest
from harness import MIXED, Layout
from oracle import cut, reduced, same, samples, scanned

from coterie._plans import cost

LARGEST = 2**20


def lengths_at_switches(topology, itemsize):
    """Lengths on both sides of each change of algorithm, and one that takes several chunks."""

    def choices(length):
        size = length * itemsize
        return cost.choose_all_reduce(topology, size), cost.choose_reduce(topology, size)

    lengths = [1, 150_001 // itemsize]
    for low, high in itertools.pairwise(2**i for i in range((LARGEST // itemsize).bit_length())):
        if choices(low) != choices(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if choices(middle) == choices(low) else (low, middle)
            lengths += [low, high]
    return sorted(set(lengths))


def shared_copy(group, array):
    copy = group.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def check_every_way(group, dtype, op):
    rank, last, topology = group.rank, group.size - 1, group._planner.topology
    lengths = lengths_at_switches(topology, dtype.itemsize)
    xs = samples(group, dtype, lengths[-1])
    whole, running = reduced(xs, op, oracle.hosts(group)), scanned(xs, op, rank + 1)
    for length in lengths:
        # Taken from the end, an element has another position at each length.
        x, total, note = xs[rank][-length:], whole[-length:], (dtype, op, length)
        same(group.all_reduce(x, op), total, note)
        same(group.all_reduce(x, op, async_op=True).wait(), total, note)
        same(group.reduce(x, op, root=last), total if rank == last else None, note)
        same(group.reduce_scatter(x, op), cut(total, group.size)[rank], note)
        same(group.scan(x, op), running[-length:], note)
        for own in (x.copy(), shared_copy(group, x)):
            same(group.all_reduce(own, op, out=own), total, note)
    pieces, totals = (np.split(each, [1, 8, 300, 5000]) for each in (xs[rank], whole))
    same([group.all_reduce(piece, op) for piece in pieces], totals)
    same(group.all_reduce_many(pieces, op), totals)
    return {cost.choose_all_reduce(topology, n * dtype.itemsize) for n in lengths}


def test_alone_concatenated_fused_and_shared_agree(run):
    def job(world):
        cases = [("f4", "sum"), (oracle.bfloat16, "avg"), ("f2", "sum"), ("c16", "prod")]
        return set().union(*(check_every_way(world, np.dtype(dtype), op) for dtype, op in cases))

    algorithms, *others = run(job)
    assert len(algorithms) > 1 or len(others) < 2


@pytest.mark.parametrize(
    ("placement", "size"),
    [
        (Layout(hosts="abcde"), 5),
        (Layout(hosts="aaaaab"), 6),
        (Layout("tcp", "abacac"), 6),
        (Layout(hosts="abcdefgaa"), 9),
        (MIXED, 9),
    ],
    ids=lambda value: f"{value.transport}-{value.hosts}" if isinstance(value, Layout) else None,
)
def test_other_placements(placement, size):
    placement.run(lambda world: check_every_way(world, np.dtype("float32"), "avg"), size)


def test_a_subgroup_reduces_in_its_own_order(layout):
    def job(world):
        if world.rank in (members := [5, 2, 1, 4, 0]):
            check_every_way(world.subgroup(members), np.dtype("float32"), "sum")

    layout.run(job, 6)


def test_the_order_is_the_documented_one(layout):
    def job(world):
        xs = samples(world, "float32", 500)
        a, b, c, d, e, f = xs
        flat, by_host = ((a + b) + (c + d)) + (e + f), (((a + c) + e) + b) + (d + f)
        from_left = a + b + c + d + e + f
        assert len({each.tobytes() for each in (flat, by_host, from_left)}) == 3
        total = by_host if layout.hosts == "abacac" else flat
        same(world.all_reduce(xs[world.rank]), total)
        same(world.all_reduce(xs[world.rank], "avg"), total / np.float32(6))
        same(world.broadcast(world.scan(xs[world.rank]), root=5), from_left)

    layout.run(job, 6)
