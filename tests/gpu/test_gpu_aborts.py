"""An abort ends NCCL's work with wrong values, on every rank. No call may return those."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from faulting import Board, is_alive, later, stop, twin
from gpu import simulation
from gpu.machines import CALLS, NCCL, Machine, Simulated, both_routes, same
from harness import TCP
from polling import eventually

import coterie
from coterie._gpu import routes


def connected(world, kit):
    x, group = kit.put(np.ones((100, 6))), twin(world)
    for name in ("all_reduce", "message"):
        CALLS[name](group, x)
    world.barrier()
    return group, x


def leaves_nothing_to_do(world, kit):
    x, peer = kit.put(np.ones((100, 6))), 1 - world.rank
    window, spaced = world.window(np.zeros(600)), kit.put(np.ones((200, 6)))[::2]
    calls = CALLS | {
        "strided": lambda g, x: g.all_reduce(x, out=spaced),
        "small": lambda g, x: g.recv(0, out=spaced[:2]) if g.rank else g.send(x[:2], 1),
        "no out": lambda g, x: g.recv(0) if g.rank else g.send(x, 1),
        "put": lambda g, x: window.put(x, peer),
        "get": lambda g, x: window.get(spaced, peer),
        "get_blocks": lambda g, x: window.get_blocks(x, peer, [0], [0], 500),
    }
    for name, call in calls.items():
        call(world, x)
        assert not simulation.unfinished, name
    world.barrier()


@both_routes
def test_a_blocking_call_has_no_work_left_on_the_gpu(machine, tmp_path):
    machine.run(tmp_path, leaves_nothing_to_do, 2)


def is_aborted(world, kit):
    routes.ABORT_DELAY = 0.05
    for call in CALLS.values():
        group, x = connected(world, kit)
        gate = threading.Event()
        with kit.other_stream():
            kit.stall(lambda gate=gate: world.rank == 1 or gate.is_set())
            with pytest.raises((coterie.DeadlineError, coterie.PeerLostError)):
                call(group, x, timeout=0.2 if world.rank == 0 else 20)
        gate.set()
        world.barrier()


def test_every_call_whose_work_is_aborted_raises(tmp_path):
    NCCL.run(tmp_path, is_aborted, 2)


def interrupt_once_launched():
    eventually(lambda: simulation.unfinished)
    os.kill(os.getpid(), signal.SIGINT)


def ends_early(world, kit, how):
    group, x = connected(world, kit)
    if world.rank == 1:
        with pytest.raises(coterie.PeerLostError) as caught:
            group.all_reduce(x)
        assert caught.value.ranks == [0]
    else:
        kit.stall(lambda: False)
        if how == "close":
            work = group.all_reduce(x, async_op=True)
            eventually(lambda: simulation.unfinished)
            group.close()
            with pytest.raises(coterie.ClosedError):
                work.wait()
        else:
            later(0, interrupt_once_launched)
            with pytest.raises(KeyboardInterrupt):
                group.all_reduce(x)
        with pytest.raises(coterie.ClosedError):
            group.all_reduce(x)
        own = kit.driver.library.communicators[0]
        eventually(lambda: own.aborted)
        assert own.aborted_at - own.launched_at >= routes.ABORT_DELAY
    world.barrier()


@pytest.mark.parametrize("how", ["close", "interrupt"])
def test_a_rank_that_breaks_off_tells_the_others_and_aborts_later(how, tmp_path):
    NCCL.run(tmp_path, ends_early, 2, how)


def closes_at_once(world, kit):
    group, x = connected(world, kit)
    with group:
        work = group.all_reduce(x[:2], async_op=True)
    same(kit, work.wait(), np.full((2, 6), 2.0))


@both_routes
def test_close_lets_a_call_in_the_background_finish(machine, tmp_path):
    machine.run(tmp_path, closes_at_once, 2)


def ends_late(world, kit, board, wakes):
    """Rank 1 can't tell whether rank 0 has finished, or has aborted and its word is delayed."""
    routes.ABORT_DELAY, pids = 0.1, world.all_gather_object(os.getpid())
    group, x = connected(world, kit)
    if world.rank == 0:
        group.all_reduce(x)
        board.post("finished")
    else:

        def freeze_rank_0():
            board.when("finished")
            stop(pids[0])
            time.sleep(routes.ABORT_DELAY)
            if wakes:
                later(0.5, lambda: (board.post("woken"), os.kill(pids[0], signal.SIGCONT)))

        kit.driver.library.before_end = freeze_rank_0
        if wakes:
            same(kit, group.all_reduce(x), np.full((100, 6), 2.0))
            assert (board.directory / "woken").is_symlink()
        else:
            try:
                with pytest.raises(coterie.DeadlineError) as caught:
                    group.all_reduce(x, timeout=1)
            finally:
                os.kill(pids[0], signal.SIGCONT)
            assert caught.value.ranks == [0]
    world.barrier()


@pytest.mark.parametrize("wakes", [True, False])
def test_work_that_ends_late_counts_once_every_rank_has_answered(wakes, tmp_path):
    NCCL.run(tmp_path, ends_late, 2, Board(tmp_path), wakes)


def outlasts_the_others(world, kit):
    routes.ABORT_DELAY, x = 0, kit.put(np.ones(600))
    pids = world.all_gather_object(os.getpid())
    world.all_reduce(x)
    if world.rank == 0:
        kit.driver.library.before_end = lambda: eventually(lambda: not any(map(is_alive, pids[1:])))
    same(kit, world.all_reduce(x), np.full(600, float(world.size)))


def test_ranks_that_finish_and_exit_do_not_fail_a_late_one(tmp_path):
    Machine(Simulated, 8, TCP).run(tmp_path, outlasts_the_others, 6)
