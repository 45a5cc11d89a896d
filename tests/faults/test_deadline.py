"""A deadline names the ranks that had not arrived, and a long wait says whom it is for."""

import logging.handlers
import math
import os
import signal
import time

import numpy as np
import pytest
from faulting import COLLECTIVES, hold_gil, others, stop, twin
from harness import MIXED, SHM

import coterie
from coterie import DeadlineError, _native


def test_every_collective_names_only_the_absent_rank(layout, board):
    def ranks(world):
        groups = [twin(world) for _ in COLLECTIVES]
        cases = list(enumerate(zip(COLLECTIVES.items(), groups, strict=True)))
        # A first call makes the links and plans, so that no rank is absent for being slow.
        for _, ((_, call), group) in cases:
            call(group)
        world.barrier()
        works = [
            (name, case % world.size, call(group, timeout=1, async_op=True))
            for case, ((name, call), group) in cases
            if case % world.size != world.rank
        ]
        for name, absent, work in works:
            with pytest.raises(DeadlineError, match="had not made the call") as caught:
                work.wait()
            assert caught.value.ranks == [absent], name
        world.barrier()

    layout.run(ranks, 4)


def test_a_blocking_call_in_a_subgroup_that_some_members_never_made(layout, board):
    def ranks(world):
        members = [5, 3, 0, 1, 4]
        world.barrier()
        if world.rank in (5, 0, 4):
            group = world.subgroup(members)
            # Only one rank's time runs out, and that ends the call for all.
            board.meet("here", world.rank, [5, 0, 4])
            began = time.monotonic()
            with pytest.raises(TimeoutError, match=r"after 0\.4 s: ranks 1 and 3") as caught:
                group.all_reduce(np.ones(4), timeout=0.4 if world.rank == 0 else math.inf)
            assert caught.value.ranks == [1, 3]
            assert world.rank != 0 or 0.4 <= time.monotonic() - began < 1.4
        world.barrier()
        if world.rank == 3:
            with pytest.raises(DeadlineError):
                world.subgroup(members).all_reduce(np.ones(4))
        world.barrier()

    layout.run(ranks, 6)


def test_a_queued_call_keeps_its_own_deadline(layout, board):
    def ranks(world):
        if world.rank == 1:
            board.when("late")
            return world.all_reduce(1)
        first = world.all_reduce(1, async_op=True)
        with pytest.raises(DeadlineError) as caught:
            world.barrier(timeout=0.05)
        assert caught.value.ranks == [1]
        board.post("late")
        return first.wait()

    assert layout.run(ranks, 2) == [2, 2]


def test_the_worlds_timeout_is_the_default_in_its_subgroups():
    def ranks(_):
        with coterie.init(rank=0, size=1, timeout=0.05) as world:
            twin(world).recv(timeout=None)

    [outcome] = SHM.outcomes(ranks, 1)
    assert type(outcome.error) is DeadlineError and "after 0.05 s" in str(outcome.error)


def test_a_frozen_rank_is_named(layout, board):
    def ranks(world):
        pid = world.broadcast(os.getpid(), root=2)
        board.meet("here", world.rank, others(world))
        if world.rank == 2:
            return board.last("over", [0, 1])
        if world.rank == 0:
            stop(pid)
        board.meet("stopped", world.rank, [0, 1])
        with pytest.raises(DeadlineError, match="may be frozen") as caught:
            world.barrier(timeout=0.2)
        assert (caught.value.ranks, world.lost) == ([2], [])
        board.meet("over", world.rank, [0, 1])
        if world.rank == 0:
            os.kill(pid, signal.SIGCONT)

    layout.run(ranks, 3)


def test_a_rank_that_holds_the_gil_still_answers(layout, board):
    def ranks(world):
        doomed = twin(world)
        if world.rank == 1:
            board.post("holding")
            hold_gil(1.2)
        else:
            board.when("holding")
            with pytest.raises(DeadlineError, match="had not made the call"):
                doomed.barrier(timeout=0.1)
        assert world.all_reduce(1) == 2 and world.lost == []

    layout.run(ranks, 2)


@pytest.mark.slow
def test_holding_the_gil_for_longer_than_a_silent_link_lives_is_no_death():
    def ranks(world):
        if world.rank == 1:
            hold_gil(12)
        return world.all_reduce(1), world.lost

    assert MIXED.run(ranks, 3, timeout=60) == [(3, [])] * 3


def test_a_long_wait_logs_one_warning_unless_it_has_no_deadline(layout, board):
    def ranks(world):
        _native.set_warning_delay(0.4)
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("coterie").addHandler(log)
        if world.rank == 3:
            board.last("waiting", [0, 1, 2])
            time.sleep(1.1)
            world.send(1, 2)
        else:
            board.post(f"waiting.{world.rank}")
        if world.rank == 2:
            world.recv(3)
        world.barrier(timeout=math.inf if world.rank == 1 else None)
        _native.set_warning_delay(60)
        return [record.getMessage() for record in log.buffer if record.levelname == "WARNING"]

    (collective,), endless, (message,), _ = layout.run(ranks, 4)
    assert "barrier()" in collective and "ranks 2 and 3 had not made the call" in collective
    assert "recv(src=3" in message and "waiting for rank 3" in message
    assert endless == []
