"""The collectives on picklable values, and the barrier."""

import fractions
import time

import numpy as np
import pytest
from harness import LAYOUTS, MIXED, SHM, TCP
from oracle import same, sample


def values_of(rank):
    grid = sample("f4", (4, 3), rank)
    nested = {"c": grid, "f": np.asfortranarray(grid), "strided": grid[::2, 1], "no": grid[:0]}
    large = [sample("i1", 200_001 * rank, 1), "é" * 20_000]
    odd = np.array(["2001-02-03"], "M8[D]")
    return [None, rank, b"", fractions.Fraction(rank, 7), grid, nested, large, (odd, bytearray(3))]


def test_any_value_in_each_call(run):
    def job(world):
        rank, size = world.rank, world.size
        for i, values in enumerate(zip(*map(values_of, range(size)), strict=True)):
            root, own = i % size, values[rank]
            same(world.all_gather_object(own), list(values))
            same(world.gather_object(own, root=root), list(values) if rank == root else None)
            same(world.broadcast_object(own, root=root), values[root])
            same(world.scatter_object(values if rank == root else None, root=root), own)
            same(world.all_gather_object(own, async_op=True).wait(), list(values))
        closure = world.broadcast_object(lambda: rank, root=size - 1)
        assert closure() == size - 1

    run(job)


def test_arrays_travel_out_of_band_and_arrive_usable():
    def job(world):
        class Witness:
            def __reduce_ex__(self, protocol):
                return int, (protocol,)

        x = np.arange(1001.0)
        protocol, _, first, again = world.all_gather_object([Witness(), np.ones(3, "i1"), x, x])[0]
        assert protocol == 5
        assert first is again and first.flags.aligned
        # One that was in the pickle itself would have been copied out of the bytes that arrived.
        base = first
        while isinstance(base, np.ndarray | memoryview):
            arrived, base = base, base.base if isinstance(base, np.ndarray) else base.obj
        assert arrived.nbytes > x.nbytes + 100
        first += 1
        same(x, np.arange(1001.0))

    SHM.run(job, 2)


def test_a_value_that_fails_to_unpickle_fails_only_those_who_get_it(layout):
    def job(world):
        class Fragile:
            def __reduce__(self):
                return int, ("not a number",)

        if world.rank == 1:
            with pytest.raises(ValueError, match="not a number"):
                world.scatter_object()
        else:
            assert world.scatter_object([0, Fragile(), 2]) == world.rank
        return world.all_reduce(1)

    assert layout.run(job, 3) == [3] * 3


@pytest.mark.parametrize(("layout", "size"), [(SHM, 3), (TCP, 3), (MIXED, 9)], ids=LAYOUTS)
def test_nobody_leaves_a_barrier_before_the_last_has_come(layout, size):
    def job(world):
        times = []
        for late in range(size):
            time.sleep(0.01 * (world.rank == late))
            came = time.monotonic()
            world.barrier()
            times.append((came, time.monotonic()))
        return times

    came, left = np.array(layout.run(job, size)).T
    assert (left.min(axis=1) >= came.max(axis=1)).all()


def test_all_to_all_object(run):
    def job(world):
        def value(src, dst):
            return {"from": src, "to": dst, "data": np.arange(src * dst * 3000), "none": None}

        ranks = range(world.size)
        sent = [value(world.rank, dst) for dst in ranks]
        later = world.all_to_all_object(tuple(sent), async_op=True)
        for got in world.all_to_all_object(sent), later.wait():
            np.testing.assert_equal(got, [value(src, world.rank) for src in ranks])
        with pytest.raises(ValueError, match="objs"):
            world.all_to_all_object([*sent, None])

    run(job)
