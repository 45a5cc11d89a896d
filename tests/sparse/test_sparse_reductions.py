import numpy as np
import oracle
import pytest
import tables
from harness import MIXED, SHM, TCP
from tables import check, sample, traffic

from coterie import SparseRows

JOBS = [
    pytest.param(SHM, 1, id="alone"),
    pytest.param(SHM, 2, id="shm-2"),
    pytest.param(SHM, 7, id="shm-7", marks=pytest.mark.slow),
    pytest.param(TCP, 3, id="tcp-3"),
    pytest.param(MIXED, 6, id="mixed-6"),
]


def check_reductions(world, xs, op, hosts, note):
    x, height, root = xs[world.rank], xs[0].height, world.size - 1
    before = x.rows.copy(), x.values.copy()
    rows, values = tables.reduced(xs, op, hosts)
    check(world.all_reduce(x, op), (rows, values), height, note)
    result = world.reduce(x, op, root=root)
    if world.rank == root:
        check(result, (rows, values), height, note)
    else:
        assert result is None
    each, extra = divmod(height, world.size)
    start, stop = (each * r + min(r, extra) for r in (world.rank, world.rank + 1))
    owned = {"block": (start <= rows) & (rows < stop), "cyclic": rows % world.size == world.rank}
    for name, own in owned.items():
        check(world.reduce_scatter(x, op, layout=name), (rows[own], values[own]), height, note)
    check(x, before, height, "the input changed")


@pytest.mark.parametrize(("where", "size"), JOBS)
def test_every_route_gives_the_bits_of_the_dense_reduction(where, size):
    def rank(world):
        hosts, ranks = oracle.hosts(world), range(world.size)
        cases = {
            str(dtype): [sample(40 + r, 50, dtype, (5,), r) for r in ranks]
            for dtype in [*oracle.FLOATS, *oracle.COMPLEX, "int8", "uint64"]
        }
        cases |= {
            "all empty": [sample(0, 9) for _ in ranks],
            "no height": [SparseRows([], np.zeros((0, 2)), 0) for _ in ranks],
            "some empty": [sample(r % 2 * 20, 30, "float32", (3,), r) for r in ranks],
            "fewer rows than ranks": [sample(3, 2, "float64", (), r) for r in ranks],
            "no width": [sample(5, 9, "float32", (0,), r) for r in ranks],
            "highest": [sample(200, 2**63 - 1, "float32", (2, 2), r) for r in ranks],
            "merged already": [SparseRows([1, 4], oracle.sample("f4", 2, r), 5) for r in ranks],
            "several chunks": [sample(700, 900, "float16", (601,), r) for r in ranks],
        }
        for route in tables.ROUTES:
            tables.take_route(route)
            for i, (name, xs) in enumerate(cases.items()):
                op = "avg" if i % 2 and xs[0].values.dtype.kind not in "iu" else "sum"
                check_reductions(world, xs, op, hosts, f"for {name}, {op}, {route}")

    where.run(rank, size)


def test_zeros_stay_in_the_union_and_odd_floats_do_not_depend_on_the_route():
    def rank(world):
        nan = np.array(0xFFC12345, np.uint32).view(np.float32)
        rows = [[0, 1, 2, 4], [0, 3], [4]][world.rank]
        values = np.array([[1, -0.0, nan, -0.0], [-1, 1e-45], [-0.0]][world.rank], np.float32)
        expected = np.arange(5), np.array([0, -0.0, np.nan, 1e-45, -0.0], np.float32)
        for route in tables.ROUTES:
            tables.take_route(route)
            check(world.all_reduce(SparseRows(rows, values, 6)), expected, 6, route)

    SHM.run(rank, 3)


@pytest.mark.parametrize(("where", "size"), [(SHM, 4), (TCP, 2)], ids=["shm-4", "tcp-2"])
def test_ranks_with_few_rows_join_a_rank_with_many(where, size):
    def rank(world):
        xs = [sample(n, 10**6, "float32", (16,), n) for n in (3, 20_000, 0, 50)]
        check_reductions(world, xs[: world.size], "sum", None, "")

    where.run(rank, size)


PATTERNS = {
    "zipf": lambda rng, rank: rng.zipf(1.1, 8000) % 2**40,
    "clustered": lambda rng, rank: rng.integers(0, 6000, 4000),
    "strided": lambda rng, rank: rng.integers(0, 6000, 4000) * 8 * 1024,
    "shared head, own tail": lambda rng, rank: np.r_[:3000, 9000 + rank : 13_000 : 8],
    "the same": lambda rng, rank: np.tile(np.arange(4000), 5),
}


@pytest.mark.parametrize("width", [1, 32])
def test_traffic_follows_the_union_and_is_even(width):
    def rank(world):
        found = {}
        for name, pattern in PATTERNS.items():
            rows = pattern(np.random.default_rng(world.rank), world.rank)
            x = SparseRows(rows, np.ones((len(rows), width)), 2**40)
            total, moved = traffic(world, lambda x=x: world.all_reduce(x))
            found[name] = moved / (total.rows.nbytes + total.values.nbytes)
        return found

    results = TCP.run(rank, 8)  # Over TCP, a message to several ranks counts for each.
    for name in PATTERNS:
        moved = np.array([found[name] for found in results])
        assert moved.max() < 2.5, name
        assert moved.sum(1).max() < 1.5 * moved.sum(1).min(), name


def test_overlapping_rows_are_reduced_without_their_numbers():
    def rank(world):
        x = SparseRows(np.arange(40_000) * 7, np.ones(40_000), 2**40)
        _, chosen = traffic(world, lambda: world.all_reduce(x))
        tables.take_route("partitioned")
        _, partitioned = traffic(world, lambda: world.all_reduce(x))
        assert (world.all_reduce(chosen) < 0.85 * world.all_reduce(partitioned)).all()

    SHM.run(rank, 4)
