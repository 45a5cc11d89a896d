import itertools
import json
import os
from collections import Counter

import pytest
from hardware import write_sysfs

from coterie._launch.binding import layout
from coterie._system.cores import domain, hardware


def machine(cores_per_node, threads):
    """Numbered as Linux does: all first threads, then all second threads."""
    total, cores = sum(cores_per_node), itertools.count()
    return [
        [[core + total * t for t in range(threads)] for core in itertools.islice(cores, count)]
        for count in cores_per_node
    ]


def test_two_sockets():
    nodes = machine([2, 2], threads=2)
    assert layout(nodes, 1) == [[0, 4, 1, 5, 2, 6, 3, 7]]
    assert layout(nodes, 2) == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert layout(nodes, 3) == [[0, 4], [1, 5], [2, 6, 3, 7]]
    assert layout(nodes, 8) == [[0], [4], [1], [5], [2], [6], [3], [7]]


def test_nodes_get_ranks_by_their_size():
    assert layout(machine([6, 2], threads=1), 4) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("cores", [[1], [7], [4, 4], [1, 9], [3, 5, 2], [6] * 8], ids=str)
def test_any_number_of_ranks(cores, threads):
    nodes = machine(cores, threads)
    node_of = {cpu: i for i, node in enumerate(nodes) for core in node for cpu in core}
    for size in range(1, 2 * len(node_of) + 3):
        ranks = layout(nodes, size)
        uses = Counter(cpu for cpus in ranks for cpu in cpus)
        assert len(ranks) == size and all(ranks)
        assert uses.keys() == node_of.keys()
        if size <= len(node_of):
            assert set(uses.values()) == {1}
        if size <= sum(cores):
            assert all(len(cpus) % threads == 0 for cpus in ranks)
        if size >= len(nodes):
            assert all(len({node_of[cpu] for cpu in cpus}) == 1 for cpus in ranks)
        homes = [node_of[cpus[0]] for cpus in ranks]
        assert homes == sorted(homes)


def test_hardware_keeps_to_the_allowed_cpus(tmp_path):
    sysfs = write_sysfs(tmp_path, sockets=2, caches=2, cores=2, threads=2)
    assert hardware([0, 1, 2, 7, 8], sysfs) == [[[[[0, 8], [1]], [[2]]]], [[[[7]]]]]


def test_bound_ranks_each_lie_in_one_cache_and_unbound_ones_in_none(tmp_path):
    sysfs = write_sysfs(tmp_path, sockets=2, caches=2, cores=3, threads=2)

    def domains(size):
        return [domain(cpus, sysfs) for cpus in layout(hardware(range(24), sysfs), size)]

    assert domains(1) == [(-1, -1, -1)]
    assert domains(2) == [(0, 0, -1), (6, 1, -1)]
    assert domains(6) == [(0, 0, 0), (0, 0, 0), (0, 0, 3), (6, 1, 6), (6, 1, 6), (6, 1, 9)]


def test_hardware_without_sysfs(tmp_path):
    assert hardware([3, 1], str(tmp_path)) == [[[[[1], [3]]]]]
    assert domain([1], str(tmp_path)) == (-1, -1, -1)


@pytest.mark.parametrize("bind", [True, False])
def test_ranks_run_where_the_layout_says(run, bind):
    job = run("print(sorted(os.sched_getaffinity(0)))", 3, ["--bind"] if bind else [])
    expected = layout(hardware(), 3) if bind else [os.sched_getaffinity(0)] * 3
    seen = [json.loads(line[4:]) for line in sorted(job.stdout.splitlines())]
    assert seen == [sorted(cpus) for cpus in expected]
