import numpy as np
import oracle
import pytest
import tables
from harness import SHM, TCP
from tables import check, sample, traffic

from coterie import SparseRows


@pytest.mark.parametrize("size", [1, 4])
def test_gathers_broadcasts_and_messages_carry_merged_rows(layout, size):
    def rank(world):
        root, ahead, behind = size - 1, (world.rank + 1) % size, world.rank - 1
        for count, dtype, shape in [(0, "f4", (2,)), (9, oracle.bfloat16, (3,)), (9000, "c16", ())]:
            xs = [
                sample(count * (r != 1), 2**40 if r else 7000, dtype, shape, r) for r in range(size)
            ]
            xs = [SparseRows(x.rows, x.values, 2**40) for x in xs]
            x, expected = xs[world.rank], [tables.merged(x) for x in xs]
            gathered = world.gather(x, root=root, async_op=True).wait()
            assert (gathered is None) == (world.rank != root)
            for found in filter(None, [world.all_gather(x), gathered]):
                for each, wanted in zip(found, expected, strict=True):
                    check(each, wanted, 2**40)
            check(world.broadcast(x, root=root), expected[root], 2**40)
            check(world.broadcast(None if world.rank else x), expected[0], 2**40)
            sending = world.send(x, ahead, tag=3, async_op=True)
            received, source = world.recv(tag=3, return_source=True)
            check(received, expected[behind], 2**40)
            assert (source, sending.wait()) == (behind % size, None)

    layout.run(rank, size)


def test_repeats_do_not_travel():
    def rank(world):
        x = SparseRows(np.arange(10_000) % 2, np.ones((10_000, 8)), 2)
        for call in [world.all_gather, world.gather, world.broadcast, world.reduce_scatter]:
            assert traffic(world, lambda call=call: call(x))[1].max() < 1000
        _, moved = traffic(world, lambda: world.recv() if world.rank else world.send(x, 1))
        assert moved.max() < 1000

    SHM.run(rank, 2)


def test_sparse_rows_that_a_receive_can_not_take_stay_to_be_received():
    def rank(world):
        world.send(x := SparseRows([1], [2.0], 3), 0)
        for receive in [lambda: world.recv(out=np.zeros(3)), world.recv_object]:
            with pytest.raises(ValueError, match=r"is SparseRows of float64\[3\]. It is still"):
                receive()
        check(world.recv(), (x.rows, x.values), 3)

    SHM.run(rank, 1)


def shard_of(world, table, name):
    if name == "cyclic":
        return table[world.rank :: world.size]
    return np.array_split(table, world.size)[world.rank]


@pytest.mark.parametrize("size", [1, 5])
def test_gather_rows_gives_each_rank_its_rows_in_its_order(layout, size):
    def rank(world):
        rng = np.random.default_rng(world.rank)
        for table in [
            oracle.sample("float32", (1003, 70)),
            oracle.sample(oracle.bfloat16, (3, 2, 2)),
            np.arange(11).astype(">i2"),
            np.arange(11).astype("U3"),
            np.ones((7, 0)),
        ]:
            for name in ("block", "cyclic"):
                shard = shard_of(world, table, name)
                for ids in [
                    rng.integers(0, len(table), (world.rank * 400, 3), np.int32),
                    np.arange(len(table)),
                    np.array(2),
                ]:
                    oracle.same(world.gather_rows(shard, ids, layout=name), table[ids, ...])
                oracle.same(
                    world.gather_rows(shard, [], layout=name, async_op=True).wait(), table[:0]
                )

    layout.run(rank, size)


def test_gather_rows_moves_each_distinct_row_once():
    def rank(world):
        ids = np.tile(np.arange(0, 30, 2), 100)  # Five are this rank's own.
        _, moved = traffic(world, lambda: world.gather_rows(np.ones((10, 1000)), ids))
        assert (moved // 8000 == 10).all()

    TCP.run(rank, 3)


def test_bad_ids_fail_one_rank_and_bad_shards_all_and_the_group_goes_on():
    def rank(world):
        shard = np.full(2, world.rank)
        if world.rank == 1:
            with pytest.raises(ValueError, match=r"ids\[0, 1\] is 6, but the table has 6 rows"):
                world.gather_rows(shard, [[0, 6]])
        else:
            assert world.gather_rows(shard, [3, 5]).tolist() == [1, 2]
        with pytest.raises(ValueError, match=r"have \[0, 1, 2\] rows, .* into \[1, 1, 1\]"):
            world.gather_rows(shard[: world.rank], [0], async_op=True).wait()
        assert world.all_reduce(1) == 3

    SHM.run(rank, 3)


@pytest.mark.slow
def test_tensors_give_tensors():
    def rank(world):
        import torch

        for dtype in (torch.float32, torch.bfloat16):
            x = SparseRows(torch.tensor([3, world.rank, 3]), torch.ones(3, 2, dtype=dtype), 4)
            own, total = x.to_dense(), world.all_reduce(x.to_dense(), "avg")
            for route in tables.ROUTES:
                tables.take_route(route)
                torch.testing.assert_close(world.all_reduce(x, "avg").to_dense(), total)
            owned = world.reduce_scatter(x, "avg", async_op=True).wait()
            torch.testing.assert_close(owned.values, total[owned.rows])
            torch.testing.assert_close(world.all_gather(x)[world.rank].to_dense(), own)
            world.send(x, world.rank)
            torch.testing.assert_close(world.recv().to_dense(), own)
            first = world.broadcast(None if world.rank else x)
            torch.testing.assert_close(first.rows, torch.tensor([0, 3]))
            found = world.gather_rows(total[world.rank :: 3], x.rows, layout="cyclic")
            torch.testing.assert_close(found, total[x.rows])

    SHM.run(rank, 3)


def test_sparse_rows_are_no_out_and_take_none():
    def rank(world):
        x = SparseRows([1], [2.0], 3)
        for call in [world.all_reduce, world.reduce_scatter, world.all_gather, world.broadcast]:
            with pytest.raises(TypeError, match=r"no out=.*use the SparseRows that it returns"):
                call(x, out=x)
        for call in [world.recv, lambda out: world.all_reduce(np.ones(3), out=out)]:
            with pytest.raises(TypeError, match="can be written to, not SparseRows"):
                call(out=x)

    SHM.run(rank, 1)
