"""A rank that is stopped in a call on shared arrays, and wakes when the others have moved on."""

import os
import signal
import time

import pytest
from faulting import busy_twin, others, stop
from harness import SHM

from coterie import CoterieError, DeadlineError, _native

LENGTH = 1 << 20


def test_its_late_writes_do_not_land_and_its_late_reads_do_not_count(layout, board):
    def ranks(world):
        pids = world.all_gather(os.getpid())
        x, out = world.zeros(LENGTH), world.zeros(LENGTH)
        x[:] = 1
        if world.rank == 2:
            work = world.all_reduce(x, out=out, async_op=True)
            time.sleep(0.05)  # for its offer to go out
            board.post("offered")
            with pytest.raises(DeadlineError):
                work.wait()
            return board.post("woke")
        board.when("offered")
        if world.rank == 0:
            stop(pids[2])
        board.meet("stopped", world.rank, [0, 1])
        with pytest.raises(DeadlineError) as caught:
            world.all_reduce(x, out=out, timeout=0.2)
        assert caught.value.ranks == [2]
        assert _native.is_shared(x) and _native.is_shared(out) == (layout != SHM)
        x[:], out[:] = 100, -1
        board.meet("changed", world.rank, [0, 1])
        if world.rank == 0:
            os.kill(pids[2], signal.SIGCONT)
        board.when("woke")
        assert (x == 100).all() and (out == -1).all()

    layout.run(ranks, 3)


@pytest.mark.parametrize("name", ["all_reduce", "broadcast"])
def test_stopped_between_a_check_and_the_copy_that_follows_it(board, name):
    """Rank 1 spends nearly all its time in such a copy, so that is where a stop finds it."""

    def ranks(world):
        pid = world.broadcast(os.getpid(), root=1)
        for turn in range(3):
            group, x = busy_twin(world), world.zeros(LENGTH)
            if world.rank == 1:
                with pytest.raises(CoterieError):
                    while True:
                        assert not getattr(group, name)(x, out=x)[::512].any()
            else:
                getattr(group, name)(x, out=x)
                works = [getattr(group, name)(x, out=x, async_op=True) for _ in range(200)]
                time.sleep(0.004)
                stop(pid)
                group.abort("rank 1 is frozen")
                with pytest.raises(CoterieError):
                    for work in works:
                        work.wait()
                x[:] = 7
                os.kill(pid, signal.SIGCONT)
            board.meet(f"turn{turn}", world.rank, others(world))
            assert world.rank == 1 or (x == 7).all()
            x[:] = 1
            assert (world.all_reduce(x, out=x) == 2).all()

    SHM.run(ranks, 2)
