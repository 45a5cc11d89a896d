"""A deadline spares the ranks that have done their part, and those that wait for another."""

import os
import signal

import numpy as np
import pytest
from faulting import stop, twin
from polling import LONG, eventually

from coterie import DeadlineError

LARGE = 32 << 20  # More than any buffer holds, so that both ends must stay to see it through.


def blamed(*works):
    """The ranks named by the first of these calls that fails."""
    with pytest.raises(DeadlineError) as caught:
        for work in works:
            work.wait()
    return caught.value.ranks


def test_a_root_that_waits_for_another_rank_is_not_late_for_the_next_call(layout, board):
    def ranks(world):
        group = twin(world)
        group.gather(0)
        if world.rank == 0:
            with pytest.raises(DeadlineError) as caught:
                work = group.gather(0, async_op=True)
                board.post("waiting")
                board.when("over")
                group.barrier()
            return caught.value.ranks, work.done()
        if world.rank == 1:
            board.when("over")
            return group.gather(0)
        board.when("waiting")
        work = group.gather(0, async_op=True)
        found = blamed(group.barrier(timeout=0.3, async_op=True))
        board.post("over")
        return found, work.wait()

    root, _, other = layout.run(ranks, 3)
    assert root[0] == other[0] == [1]


def test_a_frozen_rank_that_has_sent_its_part_is_not_blamed(layout, board):
    def ranks(world):
        pids = world.all_gather(os.getpid())
        group = twin(world)
        group.gather(np.zeros(1, np.uint8))
        x = np.zeros(LARGE if world.rank == 1 else 1, np.uint8)
        if world.rank == 0:
            board.last("sent", [1, 2])
            stop(pids[1]), stop(pids[2])
            found = blamed(group.gather(x, timeout=0.1, async_op=True))
            os.kill(pids[1], signal.SIGCONT), os.kill(pids[2], signal.SIGCONT)
            board.post("over")
            return found
        before = group.stats()["peers"][0]["bytes_sent"]
        group.gather(x, async_op=True)
        eventually(lambda: group.stats()["peers"][0]["bytes_sent"] > before, LONG)
        board.post(f"sent.{world.rank}")
        board.when("over")

    assert layout.run(ranks, 3)[0] == [1]


def test_every_rooted_call_names_only_the_rank_that_froze_in_it(layout, board):
    names = ["gather", "reduce", "scatter", "broadcast"]

    def ranks(world):
        pid = world.broadcast(os.getpid(), root=2)
        groups, x = [twin(world) for _ in names], np.zeros(LARGE, np.uint8)
        calls = [getattr(group, name) for group, name in zip(groups, names, strict=True)]
        for call in calls:
            call(x[:4])
        world.barrier()
        if world.rank == 2:
            works = [call(x, async_op=True) for call in calls]
            board.post("entered")
            return board.when("over") and None
        if world.rank == 0:
            board.when("entered")
            stop(pid)
        board.meet("stopped", world.rank, [0, 1, 3])
        works = [call(x, async_op=True) for call in calls]
        # A rank that has finished one of those must not count as absent from the next.
        works += [group.barrier(async_op=True) for group in groups if world.rank != 1]
        board.meet("called", world.rank, [0, 1, 3])
        # The root is still in each call, which rank 1 may have finished, when its time is up.
        lates = [group.barrier(timeout=0.3, async_op=True) for group in groups if world.rank == 1]
        found = [blamed(late) for late in lates]
        board.meet("judged", world.rank, [0, 1, 3])
        if world.rank == 0:
            os.kill(pid, signal.SIGCONT)
            board.post("over")
        del works
        return found

    assert layout.run(ranks, 4)[1] == [[2]] * len(names)
