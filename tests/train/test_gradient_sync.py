import ml_dtypes
import numpy as np
import pytest
from faulting import die
from harness import SHM
from polling import eventually

import coterie
from coterie.train import GradientSync

DTYPES = [np.float32, np.float16, np.float32, ml_dtypes.bfloat16, np.float64, np.complex64]
SHAPES = [(3, 5), (), (0, 2), (2000,), (40, 3), (7,), (1,)]


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    return [np.array(rng.normal(size=SHAPES[i % 7]), DTYPES[i % 6]) for i in range(20)]


def same_bits(found, expected):
    assert [(x.dtype, x.shape, x.tobytes()) for x in found] == [
        (x.dtype, x.shape, x.tobytes()) for x in expected
    ]


def test_any_order_gives_the_bits_of_unfused_calls(layout):
    def job(world):
        rng = np.random.default_rng(world.rank)
        for cap, op in [(1, "avg"), (600, "sum"), (1 << 20, "avg")]:
            with GradientSync(world, random_arrays(0), bucket_bytes=cap, op=op) as sync:
                for step in range(2):
                    mine = random_arrays([step, world.rank])
                    expected = [None] * len(mine)
                    for turn, i in enumerate(rng.permutation(len(mine))):
                        sync.add(i, mine[i])
                        # The backward pass may use the group itself.
                        expected[turn] = world.all_reduce(mine[turn], op)
                    same_bits(sync.wait(), expected)

    layout.run(job, 3)


def test_buckets_keep_to_the_cap_and_leave_before_wait():
    def job(world):
        params = [np.ones(length, np.float32) for length in (1024, 5000, 1024, 1024, 1024)]
        sync = GradientSync(world, params, bucket_bytes=8192)

        def sent():
            calls = sync.group.stats()["calls"].get("all_reduce", {"calls": 0, "bytes": 0})
            return calls["calls"], calls["bytes"]

        for i in (2, 4):
            sync.add(i, params[i])
        assert sent() == (0, 0)  # The second bucket is complete, but must follow the first.
        sync.add(3, params[3])
        eventually(lambda: sent() == (2, 3 * 4096))
        sync.add(1, params[1])
        eventually(lambda: sent() == (3, 3 * 4096 + 20_000))
        assert coterie._native.is_shared(sync.wait()[1])

    SHM.run(job, 2)


@pytest.mark.parametrize("wire_dtype", [None, "bfloat16"])
def test_results_are_never_overwritten_and_free_memory_is_reused(wire_dtype):
    def job(world):
        sync = GradientSync(world, [np.zeros(4), np.zeros(2)], wire_dtype=wire_dtype)

        def step(value):
            sync.add(0, np.full(4, float(value)))
            return sync.wait()[0]

        assert len({step(0).ctypes.data for _ in range(4)}) == 1
        holders = [lambda x: x, lambda x: x[1:].T, memoryview, np.from_dlpack] * 2
        kept = [hold(step(value)) for value, hold in enumerate(holders)]
        assert sync.wait() == [None, None]
        assert [each[-1] for each in kept] == list(range(8))
        kept.clear()
        addresses = []
        for value in range(6):
            latest = step(value)
            addresses.append(latest.ctypes.data)
        assert len(set(addresses[2:])) == 2

    SHM.run(job, 2)


def test_accumulation_missing_gradients_and_sparse_ones(layout):
    def job(world):
        shapes = {"table": (1000, 2), "idle": (4, 2), "all": (3,), "some": (2,), "none": (2,)}
        params = {name: np.zeros(shape) for name, shape in shapes.items()}
        sync = GradientSync(world, params, op="sum", accumulation_steps=3, sparse=["table", "idle"])
        for passes in (3, 2, 3):
            before = sync.group.stats()["calls"]
            for turn in range(passes):
                assert sync.group.stats()["calls"] == before
                sync.add("all", np.full(3, world.rank + 1.0))
                if world.rank == 1 and turn == 0:
                    sync.add("some", np.full(2, 5.0))
                if world.rank:
                    values = np.ones((2, 2))
                    sync.add("table", coterie.SparseRows([world.rank, 999], values, 1000))
                    values[:] = 7
                found = sync.wait(last=passes == 2 and turn == 1)
                assert (found is None) == (turn < passes - 1)
            assert found["all"].tolist() == [6 * passes] * 3
            assert found["some"].tolist() == [5, 5]
            assert found["none"] is None and found["idle"] is None
            assert found["table"].rows.tolist() == [1, 2, 999]
            assert found["table"].values[:, 0].tolist() == [passes, passes, 2 * passes]

    layout.run(job, 3)


def test_bfloat16_on_the_wire_halves_the_bytes_and_rounds_after_accumulating():
    def job(world):
        one, two = np.random.default_rng(world.rank).normal(size=(2, 5000)).astype(np.float32)
        sync = GradientSync(world, [one], wire_dtype="bfloat16", accumulation_steps=2)
        for gradient in (one, two):
            sync.add(0, gradient)
            found = sync.wait()
        expected = world.all_reduce((one + two).astype(ml_dtypes.bfloat16), "avg")
        same_bits(found, [expected.astype(np.float32)])
        assert sync.group.stats()["calls"]["all_reduce"]["bytes"] == 2 * 5000 + 1

    SHM.run(job, 2)


def test_bad_arguments_are_refused_and_lose_nothing():
    def job(world):
        x = np.ones(3)
        for params, options, error, words in [
            (x, {}, TypeError, "sequence or a dict"),
            (iter([]), {}, ValueError, "used up"),
            ([x, "x"], {}, TypeError, "parameter 1 is a str"),
            ([np.arange(3)], {}, TypeError, "int64"),
            ([x], {"op": "max"}, ValueError, "'avg' or 'sum'"),
            ([x], {"bucket_bytes": 0}, ValueError, "at least 1"),
            ([x], {"wire_dtype": np.float16}, ValueError, "bfloat16"),
            ([x], {"sparse": ["x"]}, ValueError, "no parameter 'x'"),
            (
                [x[: world.rank + 1]],
                {},
                coterie.MismatchError,
                r"rank 1: parameter 0 is float64\[2",
            ),
            ([x], {"bucket_bytes": 1 + world.rank}, coterie.MismatchError, "bucket_bytes=2"),
        ]:
            with pytest.raises(error, match=words):
                GradientSync(world, params, **options)
        sync = GradientSync(world, [x, x], sparse=[1])
        for key, gradient, error, words in [
            (2, x, ValueError, "0 to 1"),
            (0, x[:1], ValueError, r"shape \(1,\)"),
            (0, x.astype("f4"), TypeError, "dtype float32"),
            (0, None, TypeError, "must be an array"),
            (0, coterie.SparseRows([0], x[:1], 3), TypeError, "is not listed in sparse="),
            (1, x, TypeError, "is listed in sparse="),
        ]:
            with pytest.raises(error, match=words):
                sync.add(key, gradient)
        sync.add(0, x * world.rank)
        with pytest.raises(ValueError, match="Call wait"):
            sync.add(0, x)
        assert sync.wait()[0].tolist() == [0.5] * 3
        world.barrier()
        sync.close()
        with pytest.raises(coterie.ClosedError):
            sync.add(0, x)

    SHM.run(job, 2)


def test_a_lost_rank_is_named():
    def job(world):
        sync = GradientSync(world, [np.ones(3)] * 2, bucket_bytes=1)
        sync.group.barrier()
        if world.rank == 1:
            die()
        with pytest.raises(coterie.PeerLostError) as caught:
            sync.add(1, np.ones(3))
            sync.wait()
        with pytest.raises(coterie.ClosedError, match="PeerLostError"):
            sync.add(1, np.ones(3))
        return caught.value.ranks

    assert SHM.outcomes(job, 2)[0].value == [1]
