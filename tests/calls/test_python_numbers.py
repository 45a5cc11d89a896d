"""Python's ints never wrap or round, and its ints, floats and bools mix between ranks."""

import enum
import functools
import math
import operator
import time

import numpy as np
import pytest
from faulting import twin
from harness import MIXED, SHM
from oracle import same

from coterie import MismatchError, SparseRows

OPS = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max}
BIT_OPS = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}


def with_one(world, odd, value, others):
    return [value if rank == odd else others for rank in range(world.size)]


def check_scalars(world, xs, op, combine):
    x, total = xs[world.rank], functools.reduce(combine, xs)
    results = [
        world.all_reduce(x, op),
        world.all_reduce(x, op=op, async_op=True).wait(),
        world.all_reduce_many([np.ones(2, int), x], op)[1],
    ]
    assert results == [total] * 3, (xs, op)
    assert world.reduce(x, op, root=world.size - 1) == (
        total if world.rank == world.size - 1 else None
    )
    assert world.scan(x, op) == functools.reduce(combine, xs[: world.rank + 1])
    before = functools.reduce(combine, xs[: world.rank]) if world.rank else None
    assert world.scan(x, op, exclusive=True) == before


def test_ints_are_exact_whichever_rank_has_the_large_one(layout):
    def job(world):
        cases = [[big] * world.size for big in (4 * 10**18, -(2**63), 2**21)]
        cases += [with_one(world, *pair, 3) for pair in enumerate([2**63 - 1, 2**63, -(2**200)])]
        for xs in cases:
            for op, combine in (OPS | BIT_OPS).items():
                check_scalars(world, xs, op, combine)
        assert type(world.all_reduce(2**70)) is int
        assert world.all_reduce(enum.IntEnum("Big", {"A": 2**62}).A) == world.size * 2**62

    layout.run(job, 3)
    SHM.run(job, 1)


def test_ints_floats_and_bools_mix(layout):
    def job(world):
        size = world.size
        for i, pair in enumerate(
            [(0, 1.5), (0.5, 3), (True, 2), (False, 0.25), (0, np.float64(2))]
        ):
            for op, combine in OPS.items():
                check_scalars(world, with_one(world, i % size, *pair), op, combine)
        for odd in range(size):
            xs = with_one(world, odd, 0, 1.5)
            assert world.all_reduce(xs[world.rank], "avg") == sum(xs) / size
            assert world.all_reduce(xs[world.rank], "any") == 1
            assert math.isnan(
                world.all_reduce(with_one(world, odd, math.nan, 1)[world.rank], "max")
            )
            same(world.all_gather(xs[world.rank]), np.array(xs))
            same(
                world.all_gather(with_one(world, odd, 7, True)[world.rank]),
                np.array(with_one(world, odd, 7, 1)),
            )
            assert world.broadcast(xs[world.rank], root=odd) == 0
            same(world.scatter([xs[world.rank]] * size, root=odd), np.array([0]))
            out = np.zeros(())
            assert world.all_reduce(xs[world.rank], out=out) is out and out == sum(xs)
        same(world.all_reduce(True), size)
        same(world.all_reduce(world.rank, "avg"), (size - 1) / 2)
        same(world.all_reduce(2**60 + 129, "avg"), (2**60 + 129) / 1)
        same(world.all_reduce([True, False]), np.array([size, 0]))

    layout.run(job, 3)


def test_mixed_floats_have_the_bits_of_plain_ones():
    def job(world):
        x = [1e16, 1, -1e16, 3, 0.1, 7][world.rank]
        same(world.all_reduce(x), world.all_reduce(float(x)))
        same(world.scan(x), world.scan(float(x)))

    for layout in (SHM, MIXED):
        layout.run(job, 6)


def test_lists_are_exact_or_overflow_on_all_ranks(layout):
    def job(world):
        size, rank = world.size, world.rank
        calls = {
            "all_reduce": world.all_reduce,
            "reduce": world.reduce,
            "scan": world.scan,
            "reduce_scatter": world.reduce_scatter,
            "all_reduce_many": lambda x: world.all_reduce_many([1.5, x])[1],
        }
        for odd in range(size):
            xs = with_one(world, odd, [[2**62 + 1, -5]], [[1, 2]])
            total = np.sum(xs, 0)
            same(world.all_reduce(xs[rank]), total)
            same(world.scan(xs[rank]), np.sum(xs[: rank + 1], 0))
            same(world.reduce_scatter(xs[rank]), np.array_split(total, size)[rank])
            same(calls["all_reduce_many"](xs[rank]), total)
            mixed = with_one(world, odd, [0, 0], [0.5, 3])
            same(world.all_reduce(mixed[rank]), np.sum(mixed, 0))
            same(world.reduce_scatter(mixed[rank]), np.array_split(np.sum(mixed, 0), size)[rank])
            for big, others in [([1, 2**70], [1, 1]), ([0.5, 2**53 + 1], [0.5, 0])]:
                for call in [*calls.values(), world.all_gather, world.gather]:
                    with pytest.raises(OverflowError, match="the result has"):
                        call(with_one(world, odd, big, others)[rank])
        for call in calls.values():
            for x in ([0, -(2**62) - 1], [np.int64(0), -(2**62) - 1], [(0.5, 2**53 - rank)]):
                with pytest.raises(OverflowError):
                    call(x)
        with pytest.raises(OverflowError):
            world.all_reduce(range(2**32, 2**32 + 2), "prod")
        with pytest.raises(OverflowError, match="out is int64"):
            world.all_reduce(2**63 // size + 1, out=np.zeros((), int))
        with pytest.raises(OverflowError, match="rounded"):
            world.all_gather(0.5 if rank else 2**53 + 1)

    layout.run(job, 3)


def test_long_lists_and_many_ranks_agree_on_the_exact_part():
    def job(world):
        for odd in (4, 9):
            for length in (1, 20_000):
                xs = with_one(world, odd, [0.5] * length, [1] * length)
                same(world.all_reduce(xs[world.rank]), np.full(length, 9.5))
                same(
                    world.reduce(xs[world.rank], root=3),
                    np.full(length, 9.5) if world.rank == 3 else None,
                )
            check_scalars(world, with_one(world, odd, 2**70, 1), "sum", operator.add)
            xs = with_one(world, odd, 0.5, 1)
            same(world.gather(xs[world.rank], root=3), np.array(xs) if world.rank == 3 else None)

    MIXED.run(job, 10)


def test_lists_join_in_the_dtype_that_holds_them_all(layout):
    def job(world):
        rank = world.rank
        same(world.all_gather([[], [2**62 + 1], [3, 4]][rank]), np.array([2**62 + 1, 3, 4]))
        same(world.all_gather([1, 2**63, 2][rank]), np.array([1, 2**63, 2], np.uint64))
        x = [[[1], [2]], [[0.5], [1.5]], [[True], [False]]][rank]
        same(
            world.all_gather(x, axis=1, return_counts=True),
            (np.array([[1, 0.5, 1], [2, 1.5, 0]]), [1] * 3),
        )
        xs = [[0, 1, 2], [0.5, 1.5, 2.5], [3, 4, 5]]
        same(world.all_to_all(xs[rank]), np.array(xs)[:, rank])
        room = np.zeros(3)
        assert world.all_gather(xs[rank][0], out=room) is room and room.tolist() == [0, 0.5, 3]

    layout.run(job, 3)


def test_an_array_on_any_rank_sets_the_dtype(layout):
    def job(world):
        rank = world.rank
        for python, numpys in [(2, np.int64(2)), (0.5, np.array(0.5)), ([1, 2], np.array([1, 2]))]:
            x = numpys if rank == 1 else python
            same(np.asarray(world.all_reduce(x)), np.asarray(3 * numpys))
            same(np.asarray(world.all_reduce_many([x, 2**70])[0]), np.asarray(3 * numpys))
            same(world.all_gather(x), np.tile(numpys, 3))
        assert world.all_reduce(np.True_ if rank == 1 else False, "any")
        same(world.all_reduce(np.ones(1, bool) if rank else [False], "all"), np.array([False]))
        same(world.all_reduce([np.int64(2**62)]), np.array([3 * 2**62 - 2**64]))

        for python, numpys in [(1, np.ones(())), (0.5, np.int64(1)), (2**70, np.int64(1))]:
            for name in ("all_reduce", "scan", "all_gather", "gather"):
                with pytest.raises(MismatchError):
                    getattr(twin(world), name)(numpys if rank == 1 else python)
            with pytest.raises(MismatchError):
                world.all_reduce_many([numpys if rank == 1 else python, 1])
        with pytest.raises(MismatchError):
            twin(world).all_reduce(np.ones(2, int if rank else float))

    layout.run(job, 3)


def test_ranks_that_wait_with_different_types_are_no_mismatch(layout):
    def job(world):
        if world.rank == 0:
            time.sleep(0.1)  # The others ask each other where they stand.
        return world.scan([1, 0.5, 2][world.rank])

    assert layout.run(job, 3) == [1, 1.5, 3.5]


def test_a_small_scalar_takes_no_more_messages_than_an_array():
    def job(world):
        def sent(x):
            before = world.stats()["peers"][1 - world.rank]["bytes_sent"]
            world.all_reduce(x)
            return world.stats()["peers"][1 - world.rank]["bytes_sent"] - before

        return [sent(x) for x in (np.ones(()), 10**15, 0.5, True)]

    assert SHM.run(job, 2) == [[8] * 4] * 2


def test_sparse_rows_refuse_ints_that_could_wrap():
    with pytest.raises(OverflowError, match=r"np\.array\(values\)"):
        SparseRows([0], [3 * 10**18], 1)
    assert SparseRows([0, 0], [2, 3], 1).to_dense().tolist() == [5]
