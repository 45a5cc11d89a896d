"""Matching, order and buffering of point-to-point messages."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulting import others, twin

from coterie import DeadlineError

EAGER = 64 * 1024


def pattern(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def test_messages_describe_themselves(layout):
    def ranks(world):
        arrays = [pattern(n) for n in (0, 1, 80, 97, 8192, EAGER, EAGER + 1, 3_000_001)]
        arrays += [np.arange(24.0).reshape(2, 3, 4)[:, ::-1, 1], np.array(1j), np.ones((0, 3))]
        arrays += [np.array([(1, b"ab")], "i4,S2"), np.arange(3, dtype=">i2")]
        for src, dst in ((0, 1), (2, 0)):
            for x in arrays:
                if world.rank == src:
                    assert world.send(x, dst) is None
                elif world.rank == dst:
                    got = world.recv(src)
                    assert got.shape == x.shape and np.array_equal(got, x)
                    assert got.dtype.newbyteorder("=") == x.dtype.newbyteorder("=")
                    assert got.flags.writeable

    layout.run(ranks, 3)


def test_order_holds_per_sender_and_tag_whatever_the_sizes(layout):
    def ranks(world):
        def script(sender):
            draw = random.Random(sender)
            return [(draw.randrange(3), draw.choice([2, 2, 500, 9000])) for _ in range(100)]

        if world.rank != 0:
            messages = enumerate(script(world.rank))
            works = [world.send(np.full(n, i), 0, tag=t, async_op=True) for i, (t, n) in messages]
            return [work.wait() for work in works]
        for tag in (2, 0, 1):
            expected = {
                rank: [(i, n) for i, (t, n) in enumerate(script(rank)) if t == tag]
                for rank in others(world, 0)
            }
            seen = {rank: [] for rank in expected}
            for _ in range(sum(map(len, expected.values()))):
                x, src = world.recv(tag=tag, return_source=True)
                assert (x == x[0]).all()
                seen[src].append((x[0], len(x)))
            assert seen == expected

    layout.run(ranks, 4)


def test_receives_match_in_the_order_posted(layout):
    def ranks(world):
        works = [world.recv(src, async_op=True) for src in (1 - world.rank, None, 1 - world.rank)]
        world.barrier()
        for size in (50_000, 1, 2):
            world.send(np.ones(size), 1 - world.rank)
        assert [len(work.wait()) for work in works] == [50_000, 1, 2]

    layout.run(ranks, 2)


def test_thousands_of_small_sends_need_no_receive_and_credit_comes_back(layout, board):
    def ranks(world):
        for turn in range(4):
            if world.rank == 0:
                for i in range(5000):
                    world.send(np.array([i]), 1)
                world.send(pattern(EAGER), 1)
                board.post(f"sent{turn}")
            else:
                board.when(f"sent{turn}")
                assert [world.recv(0)[0] for _ in range(5000)] == list(range(5000))
                assert np.array_equal(world.recv(0), pattern(EAGER))
                world.send(0, 0)
            if world.rank == 0:
                world.recv(1)

    layout.run(ranks, 2)


def test_without_credit_a_send_waits_for_its_receive_and_holds_up_nothing(layout):
    def ranks(world):
        x = np.zeros(EAGER // 8)
        if world.rank == 0:
            works = [world.send(x + i, 1, async_op=True) for i in range(100)]
            works.append(world.send(np.ones(0), 1, async_op=True))
            world.send(np.ones(50_000), 1, tag=1)
            assert works[0].done() and not works[99].done()
            world.barrier()
            return [work.wait() for work in works]
        assert len(world.recv(0, tag=1)) == 50_000
        world.barrier()
        assert [world.recv(0)[-1] for _ in range(100)] == list(range(100))
        assert len(world.recv(0)) == 0

    layout.run(ranks, 2)


def test_messages_left_in_closed_groups_give_their_credit_back(layout):
    def ranks(world):
        for _ in range(5):
            with twin(world) as group:
                for _ in range(14 * (world.rank == 0)):
                    group.send(pattern(EAGER), 1, timeout=2)
                group.barrier()
            world.barrier()
            for src in (0, 1):
                world.send(0, 1 - src) if world.rank == src else world.recv(src)

    layout.run(ranks, 2)


def test_unmatched_messages_block_neither_tags_nor_groups_nor_collectives(layout):
    def ranks(world):
        group, other = twin(world), 1 - world.rank
        large = world.send(pattern(2_000_000), other, tag=1, async_op=True)
        world.send(1, other, tag=2)
        group.send(2, other, tag=2)
        world.send(3, other, tag=-(2**63))
        assert world.all_reduce(np.ones(50_000))[0] == 2
        assert world.recv(tag=-(2**63)) == 3
        assert (group.recv(tag=2), world.recv(tag=2)) == (2, 1)
        assert not large.done()
        world.barrier()
        assert np.array_equal(world.recv(tag=1), pattern(2_000_000))
        large.wait()

    layout.run(ranks, 2)


def test_the_input_may_change_once_send_returns(layout):
    def ranks(world):
        for x in (np.zeros(4), np.zeros(8000), np.zeros(400_000), world.zeros(400_000)):
            if world.rank == 0:
                world.send(x, 1)
                x[:] = 1
            else:
                assert not world.recv(0).any()

    layout.run(ranks, 2)


def test_send_to_self(layout):
    def ranks(world):
        posted = world.recv(world.rank, async_op=True)
        for size in (3, 1_000_000, 5):
            x = pattern(size)
            world.send(x, world.rank)
            x[:] = 0
        assert np.array_equal(posted.wait(), pattern(3))
        assert np.array_equal(world.recv(), pattern(1_000_000))
        assert world.probe() == (world.rank, 0)
        assert np.array_equal(world.recv(world.rank, out=np.empty(5, np.uint8)), pattern(5))

    layout.run(ranks, 2)


def test_a_message_that_does_not_suit_the_receive_stays_queued(layout):
    def ranks(world):
        for n in (4, 50_000):
            if world.rank == 0:
                world.send(np.arange(n, dtype=float), 1)
                continue
            for out in (np.zeros(n - 1), np.zeros(n + 1), np.zeros(n, int), np.zeros((2, n // 2))):
                with pytest.raises(ValueError, match="still there"):
                    world.recv(0, out=out)
                assert not out.any()
            with pytest.raises(ValueError, match="expects an object"):
                world.recv_object(0)
            memory = np.zeros((n, 2))
            out = memory[:, 1]
            assert world.recv(0, out=out) is out
            assert np.array_equal(out, np.arange(n)) and not memory[:, 0].any()

    layout.run(ranks, 2)


def test_probe_waits_for_a_message_and_leaves_it(layout):
    def ranks(world):
        group = world.subgroup([2, 0, 1])
        if group.rank == 0:
            with pytest.raises(DeadlineError):
                group.probe(timeout=0)
        group.barrier()
        if group.rank == 2:
            group.send(1, 0, tag=7)
            group.send(np.ones(50_000), 0, tag=8)
        elif group.rank == 0:
            assert group.probe(tag=8) == (2, 8)
            assert group.probe() == group.probe(2, timeout=0) == (2, 7)
            with pytest.raises(DeadlineError):
                group.probe(1, timeout=0)
            assert group.recv(tag=7, return_source=True) == (1, 2)
            assert group.probe() == (2, 8)
            assert len(group.recv(2, tag=8)) == 50_000
        group.barrier()

    layout.run(ranks, 3)


def test_objects(layout):
    def ranks(world):
        if world.rank == 0:
            with pytest.raises(TypeError, match="pickled"):
                world.send_object(threading.Lock(), 1)
            for value in (None, lambda x: x + 1, {"weights": pattern(1_000_000)}):
                world.send_object(value, 1, tag=3)
            return
        with pytest.raises(ValueError, match="still there"):
            world.recv(0, tag=3)
        assert world.recv_object(tag=3, return_source=True) == (None, 0)
        assert world.recv_object(0, tag=3, async_op=True).wait()(1) == 2
        weights = world.recv_object(0, tag=3)["weights"]
        assert np.array_equal(weights, pattern(1_000_000)) and weights.flags.writeable

    layout.run(ranks, 2)


def test_threads_share_a_group_for_messages(layout):
    def ranks(world):
        def converse(tag):
            for i in range(100):
                x = np.full(10_000 if i % 10 == 0 else 1, i + tag)
                sent = world.send(x, (world.rank + 1) % 3, tag=tag, async_op=True)
                assert np.array_equal(world.recv((world.rank - 1) % 3, tag=tag), x)
                sent.wait()

        with ThreadPoolExecutor(3) as pool:
            conversations = pool.map(converse, range(3))
            assert all(world.all_reduce(i) == 3 * i for i in range(50))
            list(conversations)

    layout.run(ranks, 3)


def test_a_string_that_is_passed_and_ignored_is_not_kept(layout):
    def ranks(world):
        text = str(world.rank) * 100_000
        before = sys.getrefcount(text)
        assert world.broadcast_object(text)[0] == "0"
        assert sys.getrefcount(text) == before

    layout.run(ranks, 2)
