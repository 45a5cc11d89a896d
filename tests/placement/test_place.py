import itertools
import json

import numpy as np
import pytest
from harness import SHM, Layout
from manual import code_of

import coterie


def mesh(*shape):
    """One byte each way between neighbours."""
    points = np.indices(shape).reshape(len(shape), -1)
    return (sum(abs(axis[:, None] - axis) for axis in points) == 1).astype(int)


def shuffled(traffic, seed):
    order = np.random.default_rng(seed).permutation(len(traffic))
    return traffic[np.ix_(order, order)]


def slots(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def cut(traffic, hosts):
    return traffic[hosts[:, None] != hosts].sum()


def placed_cut(traffic, sizes):
    order = coterie.place(traffic, sizes)
    assert sorted(order) == list(range(len(traffic)))
    return cut(traffic, slots(sizes)[order])


@pytest.mark.parametrize(("sizes", "edges"), [([4] * 4, 8), ([8] * 2, 4), ([2] * 8, 16)])
def test_the_best_layout_of_a_shuffled_mesh(sizes, edges):
    for seed in range(30):
        assert placed_cut(shuffled(mesh(4, 4), seed), sizes) == 2 * edges, seed


@pytest.mark.parametrize("sizes", [(4, 4), (2, 2, 2, 2), (3, 3, 2), (1, 2, 5), (2, 3, 1, 2)])
def test_small_cases_match_brute_force(sizes):
    layouts = np.array(list(set(itertools.permutations(slots(sizes).tolist()))))
    apart = (layouts[:, :, None] != layouts[:, None, :]).reshape(len(layouts), -1)
    random = np.random.default_rng(0)
    for density in [0.2, 0.5, 1] * 5:
        traffic = random.integers(0, 100, (8, 8)) * (random.random((8, 8)) < density)
        assert placed_cut(traffic, sizes) == (apart @ traffic.ravel()).min()


def test_the_given_order_stays_unless_another_is_better():
    random = np.random.default_rng(1)
    sizes = [9, 1, 16, 7, 7]
    for _ in range(3):
        traffic = random.integers(0, 9, (40, 40)) ** 4
        for _ in range(3):  # Each round starts from the last one's result, so gains get rare.
            order = coterie.place(traffic, sizes)
            gain = cut(traffic, slots(sizes)) - cut(traffic, slots(sizes)[order])
            assert gain > 0 or order == list(range(40))
            traffic = traffic[np.ix_(np.argsort(order), np.argsort(order))]
    for traffic, size in [(np.ones((6, 6)), 2), (np.zeros((6, 6)), 2), (mesh(6), 2), (mesh(6), 1)]:
        assert coterie.place(traffic, size) == list(range(6))
    assert coterie.place(shuffled(mesh(6), 0), 10**30) == list(range(6))
    assert coterie.place([[0]], 1) == [0]


def test_any_scale_of_numbers():
    traffic = shuffled(mesh(4, 4), 0)
    order = coterie.place(traffic, 4)
    for scaled in [traffic * 1e308, traffic * 5e-324, traffic << 62, traffic > 0, traffic.tolist()]:
        assert coterie.place(scaled, 4) == order
    assert coterie.place(traffic + np.diag([np.inf] * 16), 4) == order

    traffic = np.zeros((6, 6), int)
    traffic[0, 1], traffic[2, 4] = 2**52, 1
    assert placed_cut(traffic, [2, 2, 2]) == 0


def test_the_forms_of_slots_per_host():
    traffic = shuffled(mesh(10), 0)
    order = coterie.place(traffic, 4)
    assert cut(traffic, slots([4, 4, 2])[order]) == 4
    listed = [range(4), [], [7, 6, 5, 4], (8, 9)]
    for same in [np.int8(4), [4, 4, 2], np.array([4, 0, 4, 99, 5]), listed]:
        assert coterie.place(traffic, same) == order
    in_turn = coterie.place(traffic, [range(0, 10, 2), range(1, 10, 2)])
    assert cut(traffic, np.array(in_turn) % 2) == 2


def test_a_thousand_ranks():
    assert placed_cut(shuffled(mesh(32, 32), 0), [16] * 64) == 2 * (2 * 7 * 32)


@pytest.mark.parametrize(
    ("traffic", "slots_per_host", "error", "words"),
    [
        ({"peers": {}}, 1, TypeError, "all_gather_object"),
        (
            [{"peers": {}}, {"peers": {}}],
            1,
            ValueError,
            "not the stats.. of rank 0 in a group of 2",
        ),
        ([{"peers": {1: {"bytes_sent": 1}}}, None], 1, TypeError, r"traffic\[1\] is not what"),
        (None, 1, TypeError, "square matrix"),
        ([[0, 1], [1]], 1, ValueError, "rows differ"),
        (np.ones((2, 3)), 1, ValueError, r"shape \[2, 3\]"),
        ([], 1, ValueError, r"shape \[0\]"),
        ([[0, -1], [0, 0]], 1, ValueError, "from rank 0 to rank 1 is -1"),
        ([[0, 0], [np.nan, 0]], 1, ValueError, "from rank 1 to rank 0 is nan"),
        (mesh(4), 0, ValueError, "at least 1"),
        (mesh(4), 2.0, TypeError, "must be an integer"),
        (mesh(4), {"a": 4}, TypeError, "an entry for each host"),
        (mesh(4), [2, 1], ValueError, "3 slots, but traffic has 4 ranks"),
        (mesh(4), [5, -1], ValueError, "negative"),
        (mesh(4), [[0, 1], [1, 2]], ValueError, "rank 1 more than once"),
        (mesh(4), [[0, 1], [2]], ValueError, "3 slots"),
        (mesh(4), [[0, 1], 2], TypeError, "must be a sequence"),
    ],
)
def test_bad_arguments(traffic, slots_per_host, error, words):
    with pytest.raises(error, match=words):
        coterie.place(traffic, slots_per_host)


def halo_step(group, traffic):
    """All ranks' stats, and the bytes that really went over TCP."""
    neighbours = np.flatnonzero(traffic[group.rank]).tolist()
    for neighbour in neighbours:
        group.send(np.zeros(1000, np.uint8), neighbour)
    for neighbour in neighbours:
        group.recv(neighbour)
    stats = group.all_gather_object(group.stats())
    peers = [peer for own in stats for peer in own["peers"].values()]
    return stats, sum(peer["bytes_sent"] for peer in peers if peer["transport"] == "tcp")


def test_the_order_cuts_the_real_bytes_between_hosts():
    traffic, hosts = shuffled(mesh(4, 4), 3), "aaaabbbbccccdddd"

    def record_and_regroup(world):
        stats, before = halo_step(world, traffic)
        order = coterie.place(stats, 4)
        assert coterie.place(json.loads(json.dumps(stats)), 4) == order
        return order, before, halo_step(world.subgroup(order), traffic)[1]

    results = Layout(hosts=hosts).run(record_and_regroup, 16, timeout=60)
    order = results[0][0]
    assert results == [(order, 1000 * cut(traffic, slots([4] * 4)), 16_000)] * 16
    assert results[0][1] > 32_000

    relaunched = Layout(hosts="".join(hosts[slot] for slot in order))
    assert relaunched.run(halo_step, 16, traffic, timeout=60)[0][1] == 16_000


def test_traffic_recorded_on_one_host_places_ranks_on_several():
    traffic = shuffled(mesh(2, 3), 1)

    def record(world):
        neighbours = np.flatnonzero(traffic[world.rank]).tolist()
        world.exchange({rank: np.zeros(10_000) for rank in neighbours}, neighbours)
        return world.stats()

    order = coterie.place(SHM.run(record, 6), [2, 4])
    assert cut(traffic, slots([2, 4])[order]) == 4


def test_the_manual():
    code = code_of("docs/placement.md")

    def run(world):
        names = {"given": world}
        exec(code.replace("coterie.init()", "given"), names)
        placed = names["placed"]
        return placed.stats()["peers"][(placed.rank + 2) % 4]["transport"]

    assert Layout(hosts="aabb").run(run, 4) == ["shm"] * 4
