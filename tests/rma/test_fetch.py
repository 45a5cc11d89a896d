"""Values by name, when all goes well."""

import os
import time

import ml_dtypes
import numpy as np
import pytest
from faulting import others
from harness import SHM
from holding import hold_gil, release_gil
from numpy.testing import assert_array_equal

import coterie


def test_two_readers_fetch_three_rows_of_a_tall_table(layout):
    def job(world):
        if world.rank == 0:
            rows = coterie.SparseRows([0, 1, 2], np.full((3, 1024), 32.7, np.float32), 20_000)
            return world.publish("emb@7", rows, readers=[1, 2]).wait()
        (rows,) = world.fetch([(0, "emb@7")], timeout=30)
        assert rows.height == 20_000
        assert_array_equal(rows.rows, [0, 1, 2], strict=True)
        assert_array_equal(rows.values, np.full((3, 1024), 32.7, np.float32), strict=True)
        rows.values[0, 0] = 1  # They are the reader's own.

    layout.run(job, 3)


def test_any_array_arrives_as_it_was_in_the_order_asked(layout):
    def values(rank):
        return {
            "empty": np.empty((0, 3), np.int16),
            "": np.array(2.5 + rank),
            "strided": (np.arange(24) + rank).reshape(4, 6)[::-1, ::2],
            "swapped": np.arange(5, dtype=">i4") + np.array(rank, ">i4"),
            "bfloat16": np.full(7, rank, ml_dtypes.bfloat16),
            "records": np.array([(rank, b"ab")], [("n", "i2"), ("s", "S3")]),
            "größe": np.arange(700_001, dtype=np.float32) + rank,
        }

    def job(world):
        handles = [
            world.publish(name, value, readers=range(world.size))
            for name, value in values(world.rank).items()
        ]
        requests = [(rank, name) for name in values(0) for rank in reversed(range(world.size))]
        requests.append(requests[-1])
        fetched = world.fetch(requests)
        for (rank, name), value in zip(requests, fetched, strict=True):
            assert_array_equal(value, values(rank)[name], strict=True)
        assert not np.shares_memory(fetched[-1], fetched[-2])
        assert world.fetch([]) == []
        for handle in handles:
            handle.wait()

    layout.run(job, 3)


def test_an_owner_that_holds_the_gil_is_served_from_its_snapshot(layout, board):
    def job(world):
        if world.rank == 0:
            copied, lent = np.ones(300_000), np.ones(4)
            handles = [world.publish("copied", copied), world.publish("lent", lent, copy=False)]
            copied[:] = lent[:] = 2
            hold_gil(board)
            return [handle.wait() for handle in handles]
        board.when("holding")
        copied, lent = world.fetch([(0, "copied"), (0, "lent")])
        release_gil(board)
        assert (copied == 1).all()
        assert (lent == 2).all()

    layout.run(job, 2)


def test_a_reused_name_never_gives_a_fast_reader_the_old_value(layout):
    def job(world):
        if world.rank == 0:
            for step in range(60):
                world.publish("x", np.array(step)).wait()
        elif world.rank == 1:
            works = [world.fetch([(0, "x")], async_op=True) for _ in range(60)]
            assert [int(work.wait()[0]) for work in works] == list(range(60))
        else:
            for step in range(60):
                time.sleep(0.001 * (world.rank == 2))
                assert world.fetch([(0, "x")])[0] == step

    layout.run(job, 4)


def test_a_name_is_live_until_each_distinct_reader_has_it(layout):
    def job(world):
        if world.rank == 0:
            handle = world.publish("x", 1, readers=[1, 2])
        if world.rank == 1:
            assert world.fetch([(0, "x")]) == [1]
        if world.rank in (1, 3):  # One has had it, and the other is no reader.
            with pytest.raises(coterie.DeadlineError):
                world.fetch([(0, "x")], timeout=0.05)
        world.barrier()
        if world.rank == 0:
            with pytest.raises(ValueError, match="'x' is still published"):
                world.publish("x", 2)
        world.barrier()
        if world.rank == 2:
            assert world.fetch([(0, "x")]) == [1]
        if world.rank == 0:
            handle.wait()
            world.publish("x", 2, readers=[]).wait()
            world.publish("x", 3)  # It is served though its handle is dropped.
        else:
            assert world.fetch([(0, "x")]) == [3]
        world.barrier()

    layout.run(job, 4)


def test_a_value_for_anyone_stays_until_it_is_withdrawn(layout):
    def job(world):
        handle = world.publish("x", world.rank, readers="any")
        for _ in range(3):
            assert world.fetch([(rank, "x") for rank in range(3)]) == [0, 1, 2]
        with pytest.raises(ValueError, match="withdraw"):
            handle.wait()
        world.barrier()
        handle.withdraw()
        handle.withdraw()
        handle.wait()
        world.barrier()
        early = world.fetch([(rank, "x") for rank in others(world, world.rank)], async_op=True)
        world.barrier()
        assert not early.done()
        world.barrier()
        handle = world.publish("x", -1)
        assert early.wait() == [-1, -1]
        handle.wait()

    layout.run(job, 3)


def test_groups_keep_their_names_apart(layout):
    def job(world):
        pair = world.subgroup([1, 0])
        handles = [world.publish("x", 10 + world.rank), pair.publish("x", 20 + pair.rank)]
        assert pair.fetch([(1 - pair.rank, "x")]) == [21 - pair.rank]
        assert world.fetch([(1 - world.rank, "x")]) == [11 - world.rank]
        for handle in handles:
            handle.wait()

    layout.run(job, 2)


def test_a_rank_that_only_offers_things_sleeps(layout):
    def wakes():
        count = 0
        for thread in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{thread}/status") as status:
                fields = dict(line.split(":", 1) for line in status)
            if fields["Name"].strip() == "coterie":
                count += int(fields["voluntary_ctxt_switches"])
        return count

    def job(world):
        world.publish("x", 1, readers="any")
        win = world.window(np.ones(1))
        for _ in range(2):
            assert world.fetch([(1 - world.rank, "x")]) == [1]
            win.accumulate(1, 1 - world.rank)
            world.barrier()
            time.sleep(0.1)
            before = wakes()
            time.sleep(0.4)
            assert before > 0
            assert wakes() - before < 6  # Ticks would make 8, and the other rank may be late.
            world.barrier()

    layout.run(job, 2)


def test_bad_arguments_are_refused():
    def job(world):
        for error, words, call in [
            (TypeError, "must be a string", lambda: world.publish(7, 1)),
            (ValueError, "4096 bytes", lambda: world.publish("x" * 5000, 1)),
            (TypeError, "value must be an array", lambda: world.publish("x", {})),
            (ValueError, "'any', not 'all'", lambda: world.publish("x", 1, readers="all")),
            (ValueError, "ranks are 0 to 0", lambda: world.publish("x", 1, readers=[1])),
            (ValueError, "more than once", lambda: world.publish("x", 1, readers=[0, 0])),
            (TypeError, "copy must be", lambda: world.publish("x", 1, copy="no")),
            (TypeError, r"\(rank, name\) pairs", lambda: world.fetch((0, "x"))),
            (ValueError, "ranks are 0 to 0", lambda: world.fetch([(1, "x")])),
            (ValueError, "timeout", lambda: world.fetch([(0, "x")], timeout=-1)),
        ]:
            with pytest.raises(error, match=words):
                call()
        world.publish("x", 1).wait()
        world.close()
        for call in (lambda: world.publish("x", 1), lambda: world.fetch([(0, "x")])):
            with pytest.raises(coterie.ClosedError):
                call()

    SHM.run(job, 1)


def test_an_owner_that_has_just_served_others_itself_is_served_once_it_computes(layout, board):
    def job(world):
        other = 1 - world.rank
        for step in range(300):
            handle = world.publish(f"x@{step}", np.full(2, step))
            assert world.fetch([(other, f"x@{step}")])[0].tolist() == [step, step]
            handle.wait()
        if world.rank == 0:
            handle = world.publish("late", np.arange(3))
            hold_gil(board)
            return handle.wait()
        board.when("holding")
        assert world.fetch([(0, "late")])[0].tolist() == [0, 1, 2]
        return release_gil(board)

    layout.run(job, 2)
