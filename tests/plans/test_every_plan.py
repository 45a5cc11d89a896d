"""The simulator's verdict on the algorithms that Coterie runs."""

import importlib
import inspect
import pkgutil

import pytest
from hardware import made_up_host
from simulator import SPECIFICATIONS, Lengths, check

from coterie import _plans
from coterie._plans import all_gather, all_reduce, cost, pairwise, walks
from coterie._plans.topology import Topology

every_algorithm = pytest.mark.parametrize(
    "specification", SPECIFICATIONS.values(), ids=lambda specification: specification.name
)

# Each letter is a rank's host.
HOSTS = [
    *("ab", "abc", "abcde", "abcdefghijk"),
    *("aabb", "abab", "aaabbbccc", "aabbccddeeff"),
    *("aab", "abb", "aaabcc", "abacac", "aaaaaaaaab", "aabbbbbbbbbbb", "abcabdaeafa"),
]
SPREAD = [
    *(Topology.of(hosts) for hosts in HOSTS),
    *(Topology.of(hosts, shared=False) for hosts in ("aa", "aaaaa", "abacac", "aabbbbbbccc")),
    *(Topology.of("a" * size, ranks_per_core=4) for size in (2, 3, 4, 9, 20)),
    Topology.of(range(17)),
    Topology.of([0, 0, *[1] * 19]),  # Two ranks carry all the blocks of the other host.
    *(made_up_host(*parts) for parts in [(2, 1, 1), (2, 1, 3), (2, 2, 3), (2, 1, 13), (3, 2, 2)]),
    made_up_host(2, 2, 3, order=lambda cpus: cpus[::4] + cpus[1::4] + cpus[2::4] + cpus[3::4]),
    Topology.of("a" * 12 + "b" * 12, domains=made_up_host(2, 2, 3).domains * 2),
]


def one_host(size):
    return Topology.of([0] * size)


def is_tight(size):
    """Whether one more rank would get other buffers, so that these are as full as they get."""
    return cost.capacity(one_host(size)) != cost.capacity(one_host(size + 1))


def one_variant(specification, number):
    def variants(topology):
        every = specification.variants(topology)
        return [every[number % len(every)]]

    return specification._replace(variants=variants)


@every_algorithm
def test_1_to_64_ranks_on_one_host(specification):
    for topology in filter(specification.suits, map(one_host, range(1, 65))):
        size = topology.size
        saturate = size <= 8 or size == 64 or is_tight(size)
        check(specification, topology, [Lengths.uneven(topology, size)], saturate=saturate)


@every_algorithm
def test_several_hosts_sockets_tcp_and_crowded_cores(specification):
    for seed, topology in enumerate(filter(specification.suits, SPREAD)):
        small = Lengths((0, 8, cost.most_bundled(topology)), seed=seed)
        few_large = Lengths((*[8] * topology.size, 2**17), seed=seed)
        check(
            specification,
            topology,
            [small, few_large, Lengths.uneven(topology, seed)],
            saturate=True,
        )


@every_algorithm
def test_blocks_longer_than_the_buffers(specification):
    layouts = [one_host(3), Topology.of("abacac"), Topology.of("abc", shared=False)]
    layouts += [Topology.of("aaaabbbcc")] * (not any(map(specification.suits, layouts)))
    for topology in filter(specification.suits, layouts):
        depth, ring, _, (_, most, _), _ = cost.capacity(topology)
        chunks = 2 * max(depth, ring // most)
        lopsided = [Lengths((0, 8, chunks * most), seed=seed) for seed in range(2)]
        check(one_variant(specification, 1), topology, [Lengths.full(topology, chunks), *lopsided])


@every_algorithm
def test_empty_and_tiny_arrays(specification):
    for topology in filter(
        specification.suits,
        [*map(one_host, range(1, 5)), *map(Topology.of, ["abaca", "abacabacd"])],
    ):
        check(specification, topology, [Lengths((0,)), Lengths((8,))])


@every_algorithm
def test_shared_arrays_on_any_of_the_ranks(specification):
    layouts = [one_host(2), one_host(3), Topology.of("aab"), Topology.of("aaaabbbcc")]
    for topology in filter(specification.suits, layouts):
        for bits in range(2**topology.size - 1, 0, -1 if topology.size < 9 else -101):
            shared = [rank for rank in range(topology.size) if bits >> rank & 1]
            uneven = Lengths.uneven(topology, bits)
            check(
                one_variant(specification, bits), topology, [uneven], saturate=True, shared=shared
            )


def test_shared_all_reduce_for_1_to_64_ranks():
    """All ranks meet, or all but one start over, with either of the ordinary plans."""
    for size in range(1, 65):
        topology = one_host(size)
        uneven = [Lengths.uneven(topology, size)]
        whole, sliced = (
            SPECIFICATIONS[all_reduce.everyone_reduces],
            SPECIFICATIONS[all_reduce.slices],
        )
        check(whole, topology, uneven, shared=range(size))
        check(whole, topology, uneven, shared=set(range(size)) - {size * 2 // 3})
        if size <= 16:
            crowded = Topology.of([0] * size, ranks_per_core=4)
            for shared in (range(size), range(size - 1), range(1, size), [size // 2]):
                check(sliced, crowded, uneven, saturate=True, shared=shared)
            check(sliced, topology, uneven, saturate=True, shared=range(size))
            check(sliced, topology, uneven, saturate=True, shared=range(size - 1))


LARGE = {
    "256 on 2 sockets of 8 caches": made_up_host(2, 8, 16),
    "256 unbound": one_host(256),
    "256 crowded": Topology.of([0] * 256, ranks_per_core=4),
    "130 on 2 sockets": made_up_host(2, 1, 65),
    "96 on 2 sockets of 8 caches": made_up_host(2, 8, 6),
    "80 dealt round the sockets": made_up_host(
        2, 1, 40, order=lambda c: sorted(c, key=lambda i: i % 40)
    ),
    "66 over TCP": Topology.of([0] * 66, shared=False),
    "70 hosts": Topology.of(range(70)),
    "23 hosts of 3": Topology.of(rank // 3 for rank in range(69)),
    "2 hosts of 70": Topology.of(rank % 2 for rank in range(140)),
    "hosts of 1 to 12": Topology.of(host for host in range(13) for _ in range(host)),
    "hosts of 70 and 1": Topology.of([0] * 70 + [1]),
    "12 hosts of 8, less a rank": Topology.of(rank // 8 for rank in range(1, 96)),
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", LARGE)
def test_large_hosts_and_clusters(name):
    topology = LARGE[name]
    for number, specification in enumerate(SPECIFICATIONS.values()):
        # Those with a block for each pair take long, and have no trees.
        is_slow = specification.algorithm in (all_gather.direct, pairwise.all_to_all)
        if specification.suits(topology) and not (is_slow and topology.domains):
            check(one_variant(specification, number), topology, [Lengths((8,))], saturate=True)


def test_recursive_doubling_on_1_to_64_hosts():
    for hosts in range(1, 65):
        topology = Topology.of([*range(hosts), 0, hosts // 2])
        check(SPECIFICATIONS[all_reduce.tree], topology, saturate=True)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "algorithm",
    [all_reduce.tree, pytest.param(all_reduce.slices, marks=pytest.mark.slow)],
)
def test_all_reduce_of_1024_ranks_on_128_hosts(algorithm):
    """benchmarks/scale.py checks every plan at this size, and saturates them all."""
    topology = Topology.of(rank // 8 for rank in range(1024))
    saturate = algorithm is not all_reduce.slices
    check(SPECIFICATIONS[algorithm], topology, [Lengths.full(topology, 1)], saturate=saturate)


def test_every_algorithm_has_a_specification():
    pieces = {each for _, each in inspect.getmembers(walks, inspect.isfunction)}
    written = set()
    for info in pkgutil.walk_packages(_plans.__path__, "coterie._plans."):
        module = importlib.import_module(info.name)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            first = next(iter(inspect.signature(function).parameters.values()), None)
            if (
                first
                and not name.startswith("_")
                and first.annotation in ("Plan", _plans.steps.Plan)
            ):
                written.add(function)
    shared = {each.shared_algorithm for each in SPECIFICATIONS.values()} - {None}
    assert written - pieces == set(SPECIFICATIONS) | shared, (
        "every algorithm needs a line in tests/simulator/specifications.py"
    )
