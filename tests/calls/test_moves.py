"""The collectives that only move data."""

import ml_dtypes
import numpy as np
import oracle
import pytest
from harness import MIXED, SHM, Layout
from oracle import cut, same, sample, samples


def test_all_gather_keeps_leading_ones_and_pads_nothing(layout):
    def job(world):
        blocks = [np.full((1, 1, 3, 3), 0.01 * (rank + 1), np.float32) for rank in range(3)]
        gathered = world.all_gather(blocks[world.rank])
        assert gathered.shape == (3, 1, 3, 3)
        same(gathered, np.concatenate(blocks))
        xs = samples(world, "float32", lambda rank: ([3, 0, 5][rank], 2))
        same(world.all_gather(xs[world.rank]), np.concatenate(xs))

    layout.run(job, 3)


def test_gathers_on_any_axis_with_any_lengths(run):
    def job(world):
        rank, size, root = world.rank, world.size, world.size // 2
        # The second has the total of even blocks, which rank 0 will have guessed.
        patterns = [[2] * 6, [2, 1, 3, 0, 2, 4], [3, 0, 5, 1, 0, 0], [0] * 6, [0, 30_000, 1] * 2]
        for counts in (pattern[:size] for pattern in patterns):
            for others in [(), (2, 3), (0, 2)]:
                for axis in {0, len(others) // 2, -1}:
                    xs = [sample("i4", (n, *others), i) for i, n in enumerate(counts)]
                    xs = [np.ascontiguousarray(np.moveaxis(x, 0, axis)) for x in xs]
                    x, joined = xs[rank], np.concatenate(xs, axis)
                    same(world.all_gather(x, axis=axis), joined)
                    same(world.all_gather(x, axis=axis, return_counts=True), (joined, counts))
                    got = world.gather(x, root=root, axis=axis)
                    same(got, joined if rank == root else None)
                    got = world.gather(x, root=root, axis=axis, return_counts=True)
                    same(got, (joined, counts) if rank == root else (None, None))

    run(job)


def test_broadcast_and_scatter_from_each_root(run):
    def job(world):
        rank, size = world.rank, world.size
        for root in range(size):
            for shape in [(), (0,), (size - 1,), (7, 2), (4, 0), (70_001,)]:
                x = sample("f4", shape, root)
                # The others may pass nothing, or an array like the root's.
                for passes in (rank == root, rank == root or rank % 2, True):
                    given = (x if rank == root else np.zeros_like(x)) if passes else None
                    result = world.broadcast(given, root=root)
                    same(result, x)
                    assert not np.shares_memory(result, x)
                    if shape:
                        same(world.scatter(given, root=root), cut(x, size)[rank])
            counts = np.roll([3, 0, 5, 1, 0, 2][:size], root)
            x = sample("i2", (counts.sum(), 2))
            block = cut(x, size, counts)[rank]
            same(world.scatter(x, root=root, counts=counts), block)
            given = {"x": x, "counts": counts} if rank == root else {"x": None}
            same(world.scatter(**given, root=root), block)

    run(job)


def test_all_to_all_with_counts_that_receivers_do_not_know(run):
    def job(world):
        rank, size = world.rank, world.size
        for scale, others in [(1, ()), (1, (2,)), (1, (0,)), (0, (3,)), (20_001, ())]:
            counts = np.random.default_rng(size).integers(0, 4, (size, size)) * scale
            xs = [sample("f4", (row.sum(), *others), i) for i, row in enumerate(counts)]
            blocks = [cut(x, size, row)[rank] for x, row in zip(xs, counts, strict=True)]
            joined, arrived = np.concatenate(blocks), counts[:, rank].tolist()
            same(world.all_to_all(xs[rank], counts=counts[rank]), joined)
            got = world.all_to_all(xs[rank], counts=counts[rank].tolist(), return_counts=True)
            same(got, (joined, arrived))
            got = world.all_to_all(cut(xs[rank], size, counts[rank]), return_counts=True)
            same(got, (blocks, arrived))
            same(world.all_to_all(xs[rank]), np.concatenate([cut(x, size)[rank] for x in xs]))

    run(job)


def test_all_to_all_on_every_pair_of_axes(layout):
    def job(world):
        rank = world.rank
        for split in range(3):
            for concat in range(-3, 0):
                for counts in (None, [4, 0, 1]):
                    shapes = np.full((3, 3), 5)
                    if split != concat % 3:
                        shapes[:, concat] = [2, 0, 3]
                    xs = [sample("i2", shape, i) for i, shape in enumerate(shapes)]
                    blocks = [cut(x, 3, counts, split)[rank] for x in xs]
                    joined = np.concatenate(blocks, concat)
                    options = {"counts": counts, "split_axis": split, "concat_axis": concat}
                    same(world.all_to_all(xs[rank], **options), joined)
                    got = world.all_to_all(xs[rank], **options, return_counts=True)
                    same(got, (joined, [block.shape[concat] for block in blocks]))

    layout.run(job, 3)


def described(source, target):
    """An array whose dtype and shape its receiver can't guess."""
    shapes = [(), (3,), (0, 2), (2, 1, 2), (40_001,)]
    dtype = oracle.DTYPES[(3 * source + target) % len(oracle.DTYPES)]
    return sample(dtype, shapes[(source + 2 * target) % 5], source, target)


def test_arrays_that_describe_themselves(run):
    def job(world):
        rank, size, ranks = world.rank, world.size, range(world.size)
        got = world.all_to_all([described(rank, to) for to in ranks])
        same(got, [described(source, rank) for source in ranks])
        assert all(each.flags.aligned and each.flags.writeable for each in got)

        for by in (0, 1, -1, 2, size, -size - 1, 10**20):
            source = rank - by
            expected = described(source, 1) if source in ranks else None
            same(world.shift(described(rank, 1), by), expected)
            same(world.shift(described(rank, 1) if rank + by in ranks else None, by), expected)
            same(world.shift(described(rank, 1), by, periodic=True), described(source % size, 1))

        rng = np.random.default_rng(0)
        for density in (0, 0.2, 0.5, 1):
            edges = rng.random((size, size)) < density
            sources = np.flatnonzero(edges[:, rank]).tolist()[::-1]
            sent = {to: described(rank, int(to)) for to in np.flatnonzero(edges[rank])}
            same(world.exchange(sent, sources), {by: described(by, rank) for by in sources})

    run(job)


def test_a_ring_of_exchanges_larger_than_the_buffers_does_not_deadlock(layout):
    def job(world):
        left, right = (world.rank - 1) % 3, (world.rank + 1) % 3
        x = np.full(3_000_000, world.rank, np.int32)
        got = world.exchange({right: x, left: x[:5]}, {left, right})
        return {source: (len(x), x.min(), x.max()) for source, x in got.items()}

    assert layout.run(job, 3)[1] == {0: (3_000_000, 0, 0), 2: (5, 2, 2)}


def test_moves_take_any_dtype_of_fixed_size(layout):
    def job(world):
        rank = world.rank
        records = [
            "i1,f8,S3",
            np.dtype([("a;", ">i2"), ("b", "f8", (2, 3))], align=True),
            [("in", [("t", "M8[ms]"), ("h", ml_dtypes.bfloat16)], (2,)), (("title", "é"), "U2")],
            np.dtype("i4,i2,i8")[["f2", "f0"]],
        ]
        others = ["M8[ns]", "m8[3D]", ">M8[s]", "S5", "U3", ">U3", "V7", "V2", "V0", np.longdouble]
        others += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, bool]
        for dtype in map(np.dtype, [*records, *others]):
            # Bytes of 0 and 1, mostly 0, make valid values of all of them.
            raw = np.random.default_rng(0).random((2, 4 * dtype.itemsize + 1)) < 0.3
            raw[:, 0::4] = raw[:, 3::4] = False
            a, b = xs = [np.ndarray((2, 2), dtype, each) for each in raw]
            x, other = xs[rank], xs[1 - rank]

            def joined(*blocks, axis=0, dtype=dtype):
                return np.concatenate(blocks, axis, dtype=dtype)

            same(world.all_gather(x), joined(a, b))
            same(world.gather(x, axis=1), None if rank else joined(a, b, axis=1))
            same(world.broadcast(None if rank else a), a)
            same(world.scatter(None if rank else a), a[rank : rank + 1])
            same(world.shift(x, periodic=True), other)
            same(world.shift(x, periodic=True, out=np.empty_like(x)), other)
            same(world.exchange({1 - rank: x}, [1 - rank]), {1 - rank: other})
            same(world.all_to_all([x, x], return_counts=True), (xs, [2, 2]))
            rows = [each[rank : rank + 1] for each in xs]
            same(world.all_to_all(x), joined(*rows))
            same(world.all_to_all(x, concat_axis=1), joined(*rows, axis=1))
            with pytest.raises(ValueError, match=r"out is int8\[1\], but what arrived is .*2, 2"):
                world.shift(x, periodic=True, out=np.empty(1, "i1"))

    layout.run(job, 2)


def check_all_calls(world):
    hosts = oracle.hosts(world)
    for shape in [(2, 1), (world.size + 3, 3), (9001, 2)]:
        xs = samples(world, "float32", shape)
        for name, call, expected in oracle.array_calls(world, xs, hosts):
            same(call(xs[world.rank]), expected, name)
    same(world.all_gather_object(world.rank), list(range(world.size)))
    same(world.barrier(), None)


def test_every_collective_on_few_ranks(run):
    run(check_all_calls)


@pytest.mark.parametrize(
    ("placement", "size"),
    [(SHM, 9), (MIXED, 11), (Layout(hosts="abcdefghi"), 9), (Layout("tcp", "aabbccdde"), 9)],
    ids=["one host", "unequal hosts", "a host each", "tcp"],
)
def test_every_collective_on_more_than_eight_ranks(placement, size):
    placement.run(check_all_calls, size)


@pytest.mark.slow
def test_a_broadcast_of_over_2_to_the_31_bytes_arrives_whole():
    def job(world):
        # The pattern's length is prime, so a chunk in the wrong place shows.
        pattern, rows = sample("u1", 1_000_003), 2148
        x = world.broadcast(None) if world.rank else np.tile(pattern, rows)
        if world.rank == 0:
            world.broadcast(x, out=x)
        assert x.shape == (rows * len(pattern),)
        assert len(x) > 2**31
        return all(np.array_equal(row, pattern) for row in x.reshape(rows, -1))

    assert SHM.run(job, 2, timeout=80) == [True, True]
