"""Arrays from Group.empty and Group.zeros."""

import gc

import numpy as np
import oracle
import pytest
from harness import SHM
from oracle import reduced, same, samples

from coterie import _native


def test_shapes_and_dtypes_are_as_in_numpy():
    def job(world):
        for shape in (5, (), 0, (2, 0), [3, 4], np.array([2, 3]), np.int8(2)):
            for dtype in (float, "i2", ">f4", bool, "i1,f8", "U3", "M8[s]", "bfloat16", ("f4", 2)):
                zeros, empty = world.zeros(shape, dtype), world.empty(shape, dtype)
                same(zeros, np.zeros(shape, dtype))
                assert (empty.dtype, empty.shape) == (zeros.dtype, zeros.shape)
                assert (
                    _native.is_shared(zeros) and _native.is_shared(empty) and zeros.flags.writeable
                )
        assert not _native.is_shared(np.zeros(5000))
        for error, shape, dtype in [
            (ValueError, -1, float),
            (ValueError, (-2, -2), float),
            (TypeError, 1.5, float),
            (TypeError, None, float),
            (TypeError, 3, object),
            (TypeError, 3, "no such dtype"),
            (MemoryError, 2**50, float),
            (MemoryError, (2**40, 2**40), float),
        ]:
            with pytest.raises(error):
                world.empty(shape, dtype)

    SHM.run(job, 1)


def test_making_one_is_local_and_reused_memory_is_zero():
    def job(world):
        for _ in range(5 * world.rank):
            x = world.zeros(10_000)
            assert not x.any()
            x += 1
        return world.stats()["calls"], world.all_reduce(1)

    assert SHM.run(job, 2) == [({}, 2)] * 2


@pytest.mark.parametrize("shape", [(1100, 3), (50_001, 3)], ids=str)
def test_every_collective_whoever_passes_one(layout, shape):
    def job(world):
        xs = samples(world, "float32", shape)
        # For each rank: whether x is shared, whether `out` is, or neither, or both.
        patterns = ["bbb", "xxx", "ooo", "bnn", "nbb", "bxo"]
        shared, private = world.empty(shape, "f4"), np.empty(shape, "f4")
        room = world.empty(4 * xs[0].size, "f4")
        for name, call, expected in oracle.array_calls(world, xs, oracle.hosts(world)):
            for pattern in patterns:
                x = shared if pattern[world.rank] in "bx" else private
                x[...], out = xs[world.rank], None
                if expected is not None and pattern[world.rank] in "bo":
                    out = room[: expected.size].reshape(expected.shape)
                    out[...] = 0
                result = call(x, out=out)
                same(x, xs[world.rank], (name, pattern))
                x[...] = -1  # A peer that still read it would get this.
                same(result, expected, (name, pattern))

    layout.run(job, 3)


def test_in_place_on_views_with_some_ranks_private(layout):
    def job(world):
        rank, hosts = world.rank, oracle.hosts(world)
        for dtype, op in [("f4", "avg"), ("i1", "max"), ("f2", "sum"), ("c16", "sum")]:
            for length in (4096 // np.dtype(dtype).itemsize, 20_003):
                xs = samples(world, dtype, length)
                total = reduced(xs, op, hosts)
                for private, step in [((), 1), ((0,), 1), ((1, 3), 1), ((), 2), ((), -1)]:
                    whole = (np if rank in private else world).zeros(2 * length + 20, dtype)
                    place = slice(3 * rank + 1, 3 * rank + 1 + length * abs(step))
                    view, after = whole[place][::step], np.zeros_like(whole)
                    view[...], after[place][::step] = xs[rank], total
                    world.all_reduce(view, op, out=view)
                    same(whole, after, (dtype, length, private, step))

    layout.run(job, 4)


def test_parts_of_one_call_and_calls_in_flight_may_differ_in_who_shares(layout):
    def job(world):
        makers = [np if i % 5 == world.rank else world for i in range(10)]
        xs = [maker.zeros(9000 + i) for i, maker in enumerate(makers)]
        for i, x in enumerate(xs):
            x += i + world.rank
        world.all_reduce_many(xs, out=xs)
        for work in [world.all_reduce(x, out=x, async_op=True) for x in xs]:
            work.wait()
        return [np.unique(x).tolist() for x in xs]

    assert layout.run(job, 3) == [[[9 * (i + 1)] for i in range(10)]] * 3


def test_peers_reach_them_in_place():
    def mapped_shared_memory():
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if "RssShmem" in line)

    def job(world):
        x = world.zeros(10 * 2**20)
        x += 1
        before = mapped_shared_memory()
        world.all_reduce(x, out=x)
        assert (x == 2).all()
        # That is more than all of a group's buffers, so it must be the peer's own array.
        assert mapped_shared_memory() - before >= x.nbytes // 2 > 32 * 2**20
        peer = world.stats()["peers"][1 - world.rank]
        assert peer["bytes_sent"] == peer["bytes_received"] >= x.nbytes // 2
        world.barrier()  # A rank that frees its array takes those pages from the other too.

    SHM.run(job, 2)


def test_one_outlives_its_group_and_works_in_others(layout):
    def job(world):
        with world.subgroup([1, 0]) as group:
            x = group.zeros(30_000)
            x += 1
            group.all_reduce(x, out=x)
        view = x[10_000:]
        del group, x
        gc.collect()
        others = [world.zeros(30_000) for _ in range(3)]
        world.all_reduce(view, out=view)
        world.close()
        view += 1
        return _native.is_shared(view), set(view), any(other.any() for other in others)

    assert layout.run(job, 2) == [(True, {5}, False)] * 2
