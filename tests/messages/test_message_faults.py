"""Messages when time runs out, or when a rank leaves. None is lost or delivered twice."""

import contextlib
import itertools
import math
import os
import signal
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from faulting import die, later, others, stop, twin
from polling import eventually

from coterie import DeadlineError, PeerLostError


def test_a_receive_that_times_out_or_is_cancelled_breaks_nothing(layout):
    def ranks(world):
        other = 1 - world.rank
        for src in (other, None):
            began = time.monotonic()
            with pytest.raises(DeadlineError) as caught:
                world.recv(src, timeout=0.05)
            assert caught.value.ranks == [other] and 0.05 <= time.monotonic() - began < 1
        out = np.zeros(1)
        for work in (world.recv(out=out, async_op=True), world.probe(async_op=True)):
            assert work.cancel() and work.done() and work.cancel()
            with pytest.raises(CancelledError):
                work.wait()
        world.barrier()
        world.send(np.ones(1), other)
        matched = world.recv(other, async_op=True)
        eventually(matched.done)
        assert not matched.cancel() and matched.wait() == [1] and out == [0]

    layout.run(ranks, 2)


def test_a_send_that_times_out_is_never_delivered(layout):
    def ranks(world):
        if world.rank == 0:
            work = world.send(np.zeros(50_000), 1, timeout=0.1, async_op=True)
            assert not work.cancel()
            with pytest.raises(DeadlineError) as caught:
                work.wait()
            assert caught.value.ranks == [1]
        else:
            world.probe(0, tag=5, async_op=True)  # It reads the envelope.
        world.barrier()
        if world.rank == 0:
            world.send(np.ones(60_000), 1)
        else:
            assert world.recv(0).sum() == 60_000

    layout.run(ranks, 2)


@pytest.mark.parametrize("with_out", [False, True])
def test_polling_with_short_timeouts_loses_no_large_message(layout, with_out):
    def ranks(world):
        n = 500_000
        if world.rank == 0:
            works = [world.send(np.arange(n) + i, 1, async_op=True) for i in range(8)]
            return [work.wait() for work in works]
        deadline, received = time.monotonic() + 10, 0
        while received < 8:
            assert time.monotonic() < deadline
            out = np.empty(n, int) if with_out else None
            with contextlib.suppress(DeadlineError):
                got = world.recv(0 if received % 2 else None, out=out, timeout=received * 5e-5)
                assert np.array_equal(got, np.arange(n) + received)
                received += 1

    layout.run(ranks, 2)


def test_a_receive_that_gives_up_after_matching_leaves_the_message_in_its_place(layout, board):
    def ranks(world):
        pid = world.broadcast(os.getpid())
        if world.rank == 0:
            works = [world.send(np.full(100_000, i), 1, async_op=True) for i in range(3)]
            world.send(0, 1, tag=1)
            return [work.wait() for work in works]
        world.recv(0, tag=1)
        stop(pid)
        outs = np.zeros((2, 100_000), int)
        works = [world.recv(0, out=outs[i], timeout=0.05 * (i + 1), async_op=True) for i in (0, 1)]
        for work in works:
            with pytest.raises(DeadlineError):
                work.wait()
        outs[:] = -1
        os.kill(pid, signal.SIGCONT)
        assert [world.recv(0).mean() for _ in range(3)] == [0, 1, 2]
        assert (outs == -1).all()

    layout.run(ranks, 2)


@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_what_was_sent_arrives_after_its_sender_has_gone(layout, board, ending):
    def ranks(world):
        pids = world.all_gather(os.getpid())
        if world.rank != 0:
            for i in range(12):
                world.send(np.full(8000, i), 0)
            for i in range(600):
                world.send(i, 0, tag=1)
            return 1 / (ending == "returns")
        eventually(lambda: not any(os.path.exists(f"/proc/{pid}/fd/0") for pid in pids[1:]))
        for src in (1, 2):
            assert [world.recv(src, tag=1) for _ in range(600)] == list(range(600))
            assert [world.recv(src)[-1] for _ in range(12)] == list(range(12))
            with pytest.raises(PeerLostError) as caught:
                world.recv(src)
            assert caught.value.ranks == [src]
        return "all"

    outcome = layout.outcomes(ranks, 3)[0]
    assert outcome.value == "all", outcome.trace


def test_close_finishes_a_send_whose_handle_was_dropped(layout):
    def ranks(world):
        if world.rank == 0:
            world.send(np.arange(1_000_000), 1, async_op=True)
        else:
            assert np.array_equal(world.recv(0), np.arange(1_000_000))

    layout.run(ranks, 2)


def test_a_receive_from_anyone_delivers_and_then_raises_once_for_each_death(layout, board):
    def ranks(world):
        if world.rank in (1, 2, 3):
            world.send(world.rank, 0)
            world.recv(0)
            return die() if world.rank == 1 else 1 / (world.rank == 3)
        if world.rank == 4:
            world.recv(0)
            return world.send(4, 0)
        for rank in (1, 2, 3):
            world.send(0, rank)
        eventually(lambda: world.lost == [1, 2])
        assert sorted(world.recv() for _ in range(3)) == [1, 2, 3]
        for rank in (1, 2):
            with pytest.raises(PeerLostError) as caught:
                world.recv()
            assert caught.value.ranks == [rank]
        with pytest.raises(DeadlineError):
            world.recv(timeout=0.1)
        world.send(0, 4)
        assert world.recv() == 4
        for _ in range(2):
            with pytest.raises(PeerLostError) as caught:
                world.recv(timeout=math.inf)
        return caught.value.ranks

    outcome = layout.outcomes(ranks, 5)[0]
    assert outcome.value == [1, 2, 3, 4], outcome.trace


def test_a_receive_from_anyone_ends_when_all_others_have_closed_a_subgroup(layout):
    def ranks(world):
        with twin(world) as group:
            if world.rank == 0:
                with pytest.raises(PeerLostError) as caught:
                    group.recv(timeout=5)
                assert caught.value.ranks == others(world, 0)
        world.barrier()

    layout.run(ranks, 12)


def test_calls_that_wait_for_a_killed_rank_raise_within_a_second(layout, board):
    def ranks(world):
        if world.rank == 2:
            board.last("waiting", [0, 1])
            board.post("end")
            die()
        endless = {"timeout": math.inf, "async_op": True}
        works = [world.send(np.ones(50_000), 2, **endless), world.probe(2, **endless)]
        works += [world.recv(2, **endless), world.recv_object(**endless)]
        board.post(f"waiting.{world.rank}")
        for call in (*(work.wait for work in works), lambda: world.send(1, 2)):
            with pytest.raises(PeerLostError) as caught:
                call()
            assert caught.value.ranks == [2]
        assert board.since("end") < 1
        world.send(5, 1 - world.rank, tag=1)
        return world.recv(1 - world.rank, tag=1)

    outcomes = layout.outcomes(ranks, 3)
    assert [o.value for o in outcomes[:2]] == [5, 5], [o.trace for o in outcomes]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_in_the_middle_of_a_message(layout, board, victim):
    def ranks(world):
        if world.rank == victim:
            later(0.05, lambda: (board.post("end"), die()))
        x = np.zeros(1_000_000)
        with pytest.raises(PeerLostError) as caught:
            for turn in itertools.count():
                if world.rank == 0:
                    x[0] = x[-1] = turn
                    world.send(x, 1)
                else:
                    assert world.recv(0, out=x)[0] == x[-1] == turn
        assert board.since("end") < 1
        return caught.value.ranks

    outcome = layout.outcomes(ranks, 2)[1 - victim]
    assert outcome.value == [victim], outcome.trace


@pytest.mark.parametrize("length", [1, 4000])
def test_unread_messages_of_closed_groups_hold_no_credit(layout, length):
    def ranks(world):
        for _ in range(20):
            with twin(world) as group:
                for _ in range(20 if length > 1 else 1000):
                    group.send(np.ones(length), 1 - world.rank, timeout=10)
                group.barrier()

    layout.run(ranks, 2)


def test_a_send_that_lacks_credit_goes_on_when_a_group_with_unread_messages_is_closed(layout):
    def ranks(world):
        group, x = twin(world), np.arange(8000)
        if world.rank == 1:
            world.barrier()
            group.close()
            world.barrier()
            assert [world.recv(0)[-1] for _ in range(3)] == [7999, 8000, 8001]
            return
        with pytest.raises(DeadlineError):
            while True:
                group.send(x, 1, timeout=0.2)
        works = [world.send(x + i, 1, async_op=True) for i in range(3)]
        assert not any(work.done() for work in works)
        world.barrier()
        for work in works:
            work.wait()
        world.barrier()

    layout.run(ranks, 2)


def test_a_receive_that_times_out_lists_the_tags_that_wait(layout):
    def ranks(world):
        if world.rank == 1:
            for tag in (7, 7, -3):
                world.send(0, 0, tag=tag)
            world.send(np.ones(50_000), 0, tag=9)
            for tag in range(20):
                world.send(0, 0, tag=100 + tag)
            return world.barrier()
        world.probe(1, tag=9)
        with pytest.raises(DeadlineError) as few:
            world.recv(1, timeout=0.01)
        world.recv(1, tag=9), world.probe(1, tag=119)
        with pytest.raises(DeadlineError, match=r"tag 105 from rank 1, and more\.$"):
            world.recv_object(timeout=0, async_op=True).wait()
        world.barrier()
        return str(few.value).splitlines()[-1]

    listed = "tag 7 from rank 1, tag -3 from rank 1, tag 9 from rank 1"
    assert layout.run(ranks, 2)[0] == f"These messages wait to be received: {listed}."
