"""Batches, and the rules for posting them, with tiny depths and pieces."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coterie


def each_window(world, length, depth=8, largest=2**20):
    """A window on a plain array, and then one on a shared array."""
    for make in (np.zeros, world.zeros):
        array = make(length, np.int32)
        with world.window(array, queue_depth=depth) as win:
            win._tune(largest=largest)
            yield win, array
            world.barrier()


def test_a_hundred_thousand_descriptors_pass_through_a_depth_of_eight(layout, count=100_000):
    def job(world):
        order = np.random.default_rng(1).permutation(count)
        x = np.arange(count, dtype=np.int32)
        for win, array in each_window(world, count):
            if world.rank == 0:
                win.put_blocks(x, 1, x, order, 1, timeout=600)
                stats = win.stats()
                assert (stats["posted"], stats["signalled"]) == (count, count // 4)
                assert 0 < stats["peak_outstanding"] <= 8
            world.barrier(timeout=600)
            assert world.rank == 0 or (array[order] == x).all()

    layout.run(job, 2)


def test_without_the_rules_the_queue_would_overflow(layout):
    def job(world):
        if any(peer["transport"] == "verbs" for peer in world.stats()["peers"].values()):
            return  # There it really does, which has a test of its own.
        for win, _ in each_window(world, 100):
            win._tune(reckless=True)
            win.put_blocks(np.ones(1, np.int32), 1 - world.rank, 0, np.arange(100), 1)
            assert win.stats() == {"posted": 100, "signalled": 100, "peak_outstanding": 100}

    layout.run(job, 2)


def test_only_fences_and_the_last_real_request_are_signalled(layout):
    def job(world):
        x = np.ones(10, np.int32)
        for win, array in each_window(world, 40, depth=512, largest=16):
            batch = win.batch(1 - world.rank)
            batch.fence()
            batch.submit().wait()
            assert win.stats() == {"posted": 0, "signalled": 0, "peak_outstanding": 0}
            batch.put(x, 0)
            batch.put(x[:0], 40)
            batch.fence()
            batch.fence()
            batch.put(x, 10)
            batch.put(x[:1], 20)
            batch.put(x[:0], 0)
            batch.submit().wait()
            assert win.stats() == {"posted": 7, "signalled": 2, "peak_outstanding": 4}
            world.barrier()
            assert array.tolist() == [1] * 21 + [0] * 19

    layout.run(job, 2)


@pytest.mark.parametrize("depth", [1, 3])
def test_the_last_descriptor_may_split_into_many_pieces(layout, depth):
    def job(world):
        x = np.arange(500, dtype=np.int32)
        for win, _ in each_window(world, 501, depth, largest=7):
            out = np.zeros(501, np.int32)
            assert win.batch(1 - world.rank).submit().wait() is None
            batch = win.batch(1 - world.rank)
            batch.put(x, 1)
            batch.fence()
            batch.get(out, 0)
            batch.submit().wait()
            assert_array_equal(out[1:], x)
            assert win.stats()["posted"] == 286 + 287
            assert win.stats()["peak_outstanding"] <= depth

    layout.run(job, 2)


def test_nothing_passes_a_fence_and_a_batch_can_go_again(layout):
    def job(world):
        for win, array in each_window(world, 4096 + 1000, largest=400):
            passing, ones = np.zeros(1000, np.int32), np.ones(1000, np.int32)
            batch = win.batch(1 - world.rank)
            batch.accumulate(ones, 0)
            batch.fence()
            batch.get(passing, 0)
            batch.fence()
            batch.put(passing, 4096)
            batch.notify(3)
            for step in range(1, 21):
                work = batch.submit()
                win.wait_notify(1 - world.rank, 3)
                assert (array[4096:] == step).all()
                work.wait()
                world.barrier()

    layout.run(job, 2)


def test_a_notification_after_reads_frees_what_was_read(layout):
    def job(world):
        out = np.empty(100_000, np.int32)
        for win, array in each_window(world, len(out), largest=4096):
            batch = win.batch(1 - world.rank)
            if world.rank == 0:
                batch.get(out, 0)
            batch.notify()
            for step in range(10):
                if world.rank == 1:
                    array[:] = step
                    batch.submit()
                    win.wait_notify(0)
                    array[:] = -1
                else:
                    win.wait_notify(1)
                    batch.submit().wait()
                    assert (out == step).all()

    layout.run(job, 2)


def test_many_batches_finish_with_nobody_waiting(layout, count=500):
    def job(world):
        for win, array in each_window(world, count + 1):
            if world.rank == 0:
                for index in range(count):
                    batch = win.batch(1)
                    batch.put(np.array([index], np.int32), index)
                    batch.accumulate(1, count)
                    batch.notify(index % 2)
                    batch.submit(timeout=600)
                world.recv(1, timeout=600)
                assert win.stats()["peak_outstanding"] <= 8
            else:
                for index in range(count):
                    win.wait_notify(0, index // (count // 2))
                assert array.tolist() == list(range(count + 1))
                with pytest.raises(coterie.DeadlineError, match=r"wait_notify\(src=0") as caught:
                    win.wait_notify(0, 1, timeout=0)
                assert caught.value.ranks == [0]
                world.send(0, 0)

    layout.run(job, 2)


def test_adding_to_a_batch_leaves_a_submission_alone(layout):
    def job(world):
        for win, array in each_window(world, 2000, depth=2, largest=4):
            batch = win.batch(1 - world.rank)
            batch.accumulate(np.ones(200, np.int32))
            first = batch.submit()
            batch.put_blocks(np.full(1, 7, np.int32), 0, np.arange(1990, 2000), 1)
            first.wait()
            world.barrier()
            assert array.sum() == 200

    layout.run(job, 2)


def test_a_batch_with_one_bad_descriptor_moves_nothing(layout):
    def job(world):
        x = np.ones(10, np.int32)
        for win, array in each_window(world, 100):
            batch = win.batch(1 - world.rank)
            batch.put(x, 0)
            batch.notify()
            batch.put_blocks(x, 0, [10, 20, 91, 30], 10)
            with pytest.raises(ValueError, match=r"descriptor 3 is out of range.* offset 91"):
                batch.submit()
            with pytest.raises(ValueError, match="descriptor 1 is out of range"):
                win.put_blocks(x, 1 - world.rank, 0, [0, 2**63 - 1], [1, 2**63 - 1])
            world.barrier()
            assert not array.any()
            assert win.stats()["posted"] == 0

    layout.run(job, 2)
