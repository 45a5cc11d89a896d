"""What is counted from the plans, and that real ranks do what was counted."""

import math
import pathlib
import subprocess
import sys

import numpy as np
import pytest
from hardware import made_up_host
from harness import LAYOUTS, MIXED
from simulator import SPECIFICATIONS, calls
from simulator.calls import counted, counted_call

import coterie
from coterie._plans import all_reduce, broadcast, cost, scan
from coterie._plans.topology import Topology

SCALE = pathlib.Path(__file__).parents[2] / "benchmarks" / "scale.py"
SIZES = [8 << shift for shift in range(2, 24)]


def counted_all_reduce(topology, size):
    return counted_call("all_reduce", topology, size)


@pytest.mark.parametrize("hosts", ["aabb", "abab", "abba"])
def test_no_more_crosses_between_2_hosts_of_2_ranks_than_of_1(hosts):
    pairs, singles = Topology.of(hosts), Topology.of("ab")
    for size in SIZES:
        crossing = sum(counted_all_reduce(pairs, size).network_bytes)
        assert crossing == sum(counted_all_reduce(singles, size).network_bytes) == 2 * size
        crossing = sum(counted(broadcast.tree, pairs, size, 1).network_bytes)
        assert crossing == sum(counted(broadcast.tree, singles, size, 1).network_bytes)


def test_counts_for_a_case_small_enough_to_work_out():
    """Each rank sends its neighbour two slices, and later passes it two finished ones."""
    steps, memory, network, connections, seconds, *_ = counted(
        all_reduce.slices, Topology.of("aabb"), 1000
    )
    assert (steps, memory, network, connections) == ([8] * 4, [4000] * 4, [2000] * 4, [1] * 4)
    near, far = cost.SHARED_MEMORY, cost.NETWORK
    across = far.round(1, 2000)  # A host's two ranks share its network.
    # The third stage has one message of each kind, and the fourth passes the remote slice on.
    beside = near.overhead + 1000 * near.per_byte
    assert seconds == pytest.approx(near.round(2, 1000) + 2 * across + beside + near.round(1, 1000))


def test_later_chunks_add_only_the_time_of_the_bottleneck():
    topology = Topology.of("abcdefgh")
    most, link = cost.capacity(topology).chunking.most, cost.NETWORK
    short, long = (counted(scan.chain, topology, n * most, False).seconds for n in (1, 11))
    assert short > 7 * most * link.per_byte
    assert long - short == pytest.approx(10 * (link.overhead + most * link.per_byte))


def test_a_host_of_256_ranks_reads_few_lines_and_little_crosses_its_sockets():
    topology, size = made_up_host(2, 8, 16), 64 * 2**20
    for name in ("barrier", "all_reduce"):
        assert max(counted_call(name, topology, 8).lines) <= 32
    # Each socket must take in an array's worth: what the other has added, or the results.
    assert counted_call("all_reduce", topology, size).bytes_across_sockets == 2 * size
    for name in ("broadcast", "reduce_scatter"):
        assert counted_call(name, topology, size).bytes_across_sockets < 1.001 * size


@pytest.mark.parametrize(
    "name", ["reduce", "gather", "scatter", "all_gather", "reduce_scatter", "all_to_all"]
)
def test_connections_grow_with_the_logarithm_of_the_hosts_or_for_large_calls_with_the_hosts(name):
    for hosts in (8, 32):
        topology = Topology.of(rank // 2 for rank in range(2 * hosts))
        small, large = (
            max(counted_call(name, topology, size).connections) for size in (512, 2**24)
        )
        assert small <= 2 * math.log2(hosts)
        assert large < hosts


def test_buffers_are_bounded_and_chunks_stay_long():
    clusters = [Topology.of(rank // each for rank in range(1024)) for each in (8, 64, 256)]
    hosts = [made_up_host(2, 8, 16), *(Topology.of([0] * size) for size in (32, 64, 128, 512))]
    for topology in clusters + hosts:
        assert cost.capacity(topology).chunking.most >= 32 * 1024, len(topology.hosts)
    for topology in clusters + hosts + [Topology.of([0] * size) for size in range(1, 300, 7)]:
        depth, ring, _, _, pair_buffer = cost.capacity(topology)
        assert ring + len(topology.hosts[0]) * (128 * depth + 3 * pair_buffer) <= 11 * 2**20


@pytest.mark.parametrize(
    ("layout", "size"),
    [*((each, 6) for each in LAYOUTS.values()), (MIXED, 12)],
    ids=[*LAYOUTS, "relayed"],
)
def test_real_ranks_send_what_is_counted(layout, size):
    sizes = (size * 64, size * 256 * 1024)
    results = layout.run(calls.sent, size, sizes)
    for name, length in results[0][1]:
        count = counted_call(name, results[0][0], length)
        predicted = list(zip(count.memory_bytes, count.network_bytes, strict=True))
        assert [moved[name, length] for _, moved in results] == predicted, (name, length)


def test_every_rank_chooses_the_same_algorithm(layout):
    def choices(world, sizes):
        seen = []
        for group in (world, world.subgroup([5, 3, 4, 0, 1, 2]), world.split(world.rank < 4)):
            topology = group._planner.topology
            chosen = [cost.choose_all_gather(topology)]
            for size in sizes:
                chosen += [
                    cost.choose_all_reduce(topology, size),
                    cost.choose_reduce(topology, size),
                ]
            seen.append((tuple(group.ranks), (topology, group._planner.capacity, tuple(chosen))))
        return seen

    views = {}
    for seen in layout.run(choices, 6, SIZES):
        for members, view in seen:
            views.setdefault(members, []).append(view)
    assert len(views) == 4
    for members, each in views.items():
        assert each == [each[0]] * len(members)


def test_only_algorithms_that_keep_the_promised_order_are_chosen():
    layouts = [*("a" * n for n in (1, 2, 3, 64)), "ab", "abcde", "aab", "aabb", "abacac", range(64)]
    for hosts in layouts:
        for shared, ranks_per_core in [(True, 1), (True, 4), (False, 1)]:
            topology = Topology.of(hosts, shared, ranks_per_core)
            chosen = {cost.choose_all_gather(topology)}
            for size in (0, 8, *SIZES):
                chosen |= {
                    cost.choose_all_reduce(topology, size),
                    cost.choose_reduce(topology, size),
                }
            assert all(SPECIFICATIONS[algorithm].suits(topology) for algorithm in chosen), topology


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_64_real_ranks_start_and_all_reduce():
    def total(world):
        small = world.all_reduce(np.array([world.rank + 1]))
        large = world.all_reduce(np.arange(32768, dtype=np.int32) + world.rank)
        return small.item(), bool((large == 64 * np.arange(32768) + 2016).all())

    assert coterie.spawn(total, 64, timeout=100) == [(2080, True)] * 64


def test_the_scale_command_checks_every_plan_and_prints_the_table():
    command = [sys.executable, SCALE, "--hosts", "4", "--ranks-per-host", "4"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    checked = {line.partition("(")[0] for line in done.stderr.splitlines()}
    flat_only = SPECIFICATIONS[all_reduce.everyone_reduces].name
    assert checked == {each.name for each in SPECIFICATIONS.values()} - {flat_only}
    # A rank sends 3/4 of its host's quarter of the array, twice, to one rank on each other host.
    assert "| all_reduce | 64 MiB | 96 MiB | 24 MiB | 3 |" in done.stdout
