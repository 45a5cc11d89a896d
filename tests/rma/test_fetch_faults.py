"""Values by name, when a rank is late, frozen or gone."""

import os
import signal
from concurrent.futures import CancelledError

import numpy as np
import pytest
from faulting import die, later, stop, twin

import coterie


def test_deadlines_name_the_rank_and_the_value_and_lose_nothing(layout):
    def job(world):
        if world.rank == 0:
            handle = world.publish("early", np.arange(100_000))
        world.barrier()
        if world.rank == 0:
            world.recv(1)
            with pytest.raises(
                coterie.DeadlineError, match=r"readers of 'early'.*rank 2"
            ) as caught:
                handle.wait(timeout=0.1)
            assert caught.value.ranks == [2]
        if world.rank == 1:
            world.fetch([(0, "early")])
            world.send(0, 0)
        if world.rank == 2:
            with pytest.raises(coterie.DeadlineError, match="'late' from rank 1") as caught:
                world.fetch([(0, "early"), (1, "late")], timeout=1)
            assert caught.value.ranks == [1]
            assert "early" not in str(caught.value)
        assert world.all_reduce(1) == 3
        if world.rank == 1:
            handle = world.publish("late", 5, readers=[2])
        if world.rank == 2:
            early, late = world.fetch([(0, "early"), (1, "late")])
            assert (early.sum(), late) == (4_999_950_000, 5)
        else:
            handle.wait()

    layout.run(job, 3)


@pytest.mark.parametrize("end", [die, lambda: None])
def test_a_peer_that_is_gone_is_an_error_on_both_sides(layout, end):
    def job(world):
        world.barrier()
        if world.rank == 1:
            return end()
        call = world.publish("x", 1).wait if world.rank == 0 else lambda: world.fetch([(1, "x")])
        for _ in range(2):
            with pytest.raises(coterie.PeerLostError, match="'x'") as caught:
                call()
            assert caught.value.ranks == [1]
        assert 1 in world.lost
        if world.rank == 2:
            assert world.fetch([(0, "x")]) == [1]
            world.send(0, 0)
        else:
            world.recv(2)

    first, _, last = layout.outcomes(job, 3)
    assert not first.error, first.trace
    assert not last.error, last.trace


def test_a_reader_that_leaves_at_once_has_still_given_its_receipt(layout):
    def job(world):
        for step in range(10):
            with twin(world) as group:
                if world.rank == 0:
                    group.publish("x", step).wait()
                else:
                    assert group.fetch([(0, "x")]) == [step]

    layout.run(job, 3)


def test_a_withdrawn_value_is_not_read_again_nor_delivered_in_part(layout):
    def job(world):
        pids = world.all_gather(os.getpid())
        if world.rank == 1:
            world.fetch([(0, "linked")])
            work = world.fetch([(0, "x"), (0, "asked")], async_op=True)
            world.publish("asking", 0).wait()
            return np.unique(work.wait()[0]).tolist()
        world.publish("linked", 0).wait()
        world.fetch([(1, "asking")])
        stop(pids[1])
        old = np.ones(8_000_000)  # More than the way to a frozen rank can hold.
        handle = world.publish("x", old, copy=False)
        with pytest.raises(coterie.DeadlineError):
            handle.wait(timeout=0.1)
        handle.withdraw()
        old[:] = 2
        os.kill(int(pids[1]), signal.SIGCONT)
        handle = world.publish("x", np.full(100_000, 3.0))
        world.publish("asked", 0).wait()
        return handle.wait()

    assert layout.run(job, 2)[1] == [3]


def test_a_fetch_that_is_cancelled_or_interrupted_uses_nothing_up(layout):
    def job(world):
        if world.rank == 1:
            work = world.fetch([(0, "x")], async_op=True)
            assert work.cancel()
            with pytest.raises(CancelledError):
                work.wait()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            later(0.1, os.kill, os.getpid(), signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                world.fetch([(0, "x")])
        world.barrier()
        if world.rank == 0:
            world.publish("x", 4).wait()
        else:
            assert world.fetch([(0, "x")]) == [4]

    layout.run(job, 2)


def test_an_abort_ends_the_waits_on_both_sides(layout):
    def job(world):
        group = twin(world)
        if world.rank == 2:
            return later(0.1, group.abort, "enough").join(), world.barrier()
        call = group.publish("x", 1).wait if world.rank == 0 else lambda: group.fetch([(0, "y")])
        with pytest.raises(coterie.ClosedError, match="enough"):
            call()
        return world.barrier()

    layout.run(job, 3)
