"""Groups of more than 8 ranks, whose calls go through trees and in bundles."""

import pathlib
import re

import numpy as np
import pytest
from hardware import write_sysfs
from harness import MIXED, SHM, TCP, Layout

import coterie


def pairwise_sum(terms):
    if len(terms) == 1:
        return terms[0]
    left = 1 << (len(terms) - 1).bit_length() - 1
    return pairwise_sum(terms[:left]) + pairwise_sum(terms[left:])


def reductions(group, length):
    rank, size = group.rank, group.size
    hosts = group._planner.topology.hosts
    periods = np.random.default_rng(length).standard_normal((size, 251), np.float32)

    def sum_of(xs):
        return np.resize(pairwise_sum([pairwise_sum(xs[list(host)]) for host in hosts]), length)

    x, total = np.resize(periods[rank], length), sum_of(periods)
    shared = group.empty(length, np.float32)
    shared[:] = x
    assert group.all_reduce(x).tobytes() == total.tobytes()
    assert group.all_reduce(shared, out=shared).tobytes() == total.tobytes()
    assert np.array_equal(group.reduce_scatter(x), np.array_split(total, size)[rank])
    for root in (0, size - 2):
        found = group.reduce(x, root=root)
        assert np.array_equal(found, total) if rank == root else found is None
    wide = sum_of(periods.astype(np.float16).astype(np.float32))
    assert np.array_equal(group.all_reduce(x.astype(np.float16)), wide.astype(np.float16))


def moves(group, length_of):
    """The block from rank i for rank j has `length_of(i, j)` numbers."""
    rank, ranks = group.rank, range(group.size)

    def block(source, target):
        return np.arange(length_of(source, target)) + 1000 * source + target

    def same(found, blocks):
        return np.array_equal(found, np.concatenate(blocks))

    mine, theirs = [block(rank, to) for to in ranks], [block(by, rank) for by in ranks]
    counts, everyone = [len(each) for each in mine], [block(by, 1) for by in ranks]
    assert same(group.all_to_all(np.concatenate(mine), counts=counts), theirs)
    assert all(map(np.array_equal, group.all_to_all(mine), theirs))
    # Between many hosts it would take a connection for each pair.
    distances = [1, 2, -1] if len(group._planner.topology.hosts) > 8 else ranks
    sources = [(rank - distance) % group.size for distance in distances]
    targets = [(rank + distance) % group.size for distance in distances]
    arrived = group.exchange({to: mine[to] for to in targets}, sources)
    assert all(np.array_equal(arrived[by], theirs[by]) for by in sources)
    assert same(group.all_gather(mine[1]), everyone)
    assert all(map(np.array_equal, group.all_gather_object(mine[1]), everyone))
    for root in (2, group.size - 1):
        is_root = rank == root
        gathered = group.gather(mine[1], root=root)
        assert same(gathered, everyone) if is_root else gathered is None
        given = np.concatenate(mine) if is_root else None
        assert same(
            group.scatter(given, root=root, counts=counts if is_root else None), [theirs[root]]
        )
        assert same(group.broadcast(mine[1] if is_root else None, root=root), [everyone[root]])
    assert same(group.shift(mine[1], periodic=True), [everyone[rank - 1]])


def everything(world):
    # A new group has no channel of its own at first.
    for group in [world, world.subgroup(range(world.size)[::-1])][: 1 + (world.size < 64)]:
        moves(group, lambda by, to: (by + 2 * to) % 5)
        moves(group, lambda by, to: 70_000 if (by, to) == (world.size - 1, 1) else 1)
        moves(group, lambda by, to: (by + to) % 3 * 100_000 // world.size)
        for length in (0, 3, 1000, 200_001):
            reductions(group, length)
        assert group.all_reduce(2**70 if group.rank == 3 else 1) == 2**70 + group.size - 1
        assert group.scan(1) == group.rank + 1
    return world._planner.topology


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        (SHM, 9),
        (MIXED, 11),
        pytest.param(TCP, 10, marks=pytest.mark.slow),
        pytest.param(Layout(hosts="aaabbbcccddd"), 12, marks=pytest.mark.slow),
        pytest.param(SHM, 66, marks=pytest.mark.slow),
        pytest.param(Layout(hosts="abcdefghijklmnopqrstuvw"), 68, marks=pytest.mark.slow),
    ],
    ids=["one host", "unequal hosts", "tcp", "equal hosts", "66 on one host", "68 on 23 hosts"],
)
@pytest.mark.timeout(400)
def test_every_collective(layout, size):
    layout.run(everything, size, timeout=200, limit=380)


def test_every_collective_on_a_host_with_sockets_and_caches(tmp_path):
    layout = Layout(sysfs=write_sysfs(tmp_path, sockets=2, caches=2, cores=3))
    topology = layout.run(everything, 12, timeout=60)[0]
    assert not topology.crowded
    assert topology.domains[4:8] == ((0, 0, 3), (0, 0, 3), (6, 1, 6), (6, 1, 6))


@pytest.mark.skipif(not pathlib.Path("/proc/self/numa_maps").exists(), reason="needs NUMA in Linux")
def test_slots_lie_on_their_readers_node(tmp_path):
    def preferred_nodes(world):
        maps = pathlib.Path("/proc/self/numa_maps").read_text()
        return re.findall(r"prefer:(\d+) file=/memfd:coterie", maps)

    # Every machine has a node 0, on which rank 1's slots for rank 0 must then lie.
    layout = Layout(sysfs=write_sysfs(tmp_path, sockets=2, caches=1, cores=1))
    assert "0" in layout.run(preferred_nodes, 2)[1]
    assert SHM.run(preferred_nodes, 2) == [[], []]


@pytest.mark.parametrize("layout", [SHM, MIXED], ids=["one host", "unequal hosts"])
def test_a_mismatch_reaches_every_rank(layout):
    def job(world):
        x = np.ones(world.size)
        for usual, odd in [
            ("all_gather", "gather"),
            ("all_reduce", "all_to_all"),
            ("scatter", "reduce"),
        ]:
            group = world.subgroup(range(world.size))
            with group, pytest.raises(coterie.MismatchError, match=odd):
                getattr(group, odd if group.rank == 7 else usual)(x)

    layout.run(job, 10)
