"""What a signal's handler may do while its thread waits in a call."""

import os
import pathlib
import signal
import time

import numpy as np
import pytest
from harness import SHM
from polling import LONG, eventually

import coterie
from coterie import _native


def soon(handler, seconds=0.1):
    signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, seconds)


@pytest.mark.parametrize("call", ["all_reduce", "shared", "in the background", "send", "recv"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_child_that_is_forked_in_a_wait_leaves_the_call_to_its_parent(
    layout, board, call, raises
):
    def job(world):
        x, parent = (world.zeros if call == "shared" else np.zeros)(1 << 18), os.getpid()
        x[:] = world.rank + 1
        sender = int(call == "recv")

        def make():
            if call in ("send", "recv"):
                return (
                    world.send(x + 2 - sender, 1 - sender) if world.rank == sender else world.recv()
                )
            if call == "in the background":
                return world.all_reduce(x, async_op=True).wait()
            return world.all_reduce(x)

        def fork():
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                board.post("over")
            elif raises:
                raise SystemExit

        world.barrier()
        soon(fork) if world.rank == 0 else board.when("over")
        try:
            result = make()
        except (coterie.ClosedError, SystemExit):
            if os.getpid() == parent:
                raise
            os._exit(0)
        if os.getpid() != parent:
            os._exit(1)
        assert result is None or (result == 3).all()
        board.when("over")
        world.barrier()

    layout.run(job, 2)


def test_other_calls_go_on_while_a_handler_runs(layout, board):
    def job(world):
        if world.rank == 1:
            board.when("handling")
            assert world.recv(0).all()
            board.post("received")
            return world.send(0, 0)
        sent = world.send(np.ones(1 << 18), 1, async_op=True)
        soon(lambda: (board.post("handling"), board.when("received")))
        world.recv(1)
        sent.wait()

    layout.run(job, 2)


def test_the_warning_of_a_long_wait_swallows_no_interrupt():
    def job(world):
        import logging

        class Interrupting(logging.Handler):
            def emit(self, record):
                signal.raise_signal(signal.SIGINT)

        _native.set_warning_delay(0.3)
        logging.getLogger("coterie").addHandler(Interrupting())
        with pytest.raises(KeyboardInterrupt):
            world.recv(0, timeout=5)

    SHM.run(job, 1)


def test_a_group_that_is_closed_in_a_call_of_several_rounds_lets_the_service_thread_sleep():
    def wakes():
        tasks = pathlib.Path("/proc/self/task").iterdir()
        (task,) = (each for each in tasks if (each / "comm").read_text() == "coterie\n")
        return (task / "status").read_text().partition("voluntary_ctxt_switches:")[2].split()[0]

    def job(world):
        with world.subgroup([0, 1]) as group:
            if world.rank == 0:
                group.all_reduce(coterie.SparseRows([1], np.ones((1, 4)), 9), async_op=True)
            else:
                with pytest.raises(coterie.PeerLostError):
                    group.recv(0)
        eventually(lambda: wakes() == (time.sleep(0.2), wakes())[1], LONG)
        world.barrier()

    SHM.run(job, 2)
