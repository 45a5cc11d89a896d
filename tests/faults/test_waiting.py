"""A rank that waits is idle, lets its other threads run, and heeds Ctrl-C."""

import asyncio
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulting import later, twin
from polling import eventually

import coterie
from coterie import ClosedError, CoterieError, MismatchError, PeerLostError


def interrupt(call):
    """Sends Ctrl-C's signal while `call` waits, and checks that this ends it within a second."""
    sent = []
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = later(0.05, press)
    with pytest.raises(KeyboardInterrupt):
        call()
    assert time.monotonic() - sent[0] < 1
    timer.join()


def test_ctrl_c_in_a_blocking_collective_breaks_the_group(layout):
    def ranks(world):
        small, large, shared = np.ones(1), np.ones(300_000), world.zeros(50_000)
        for x, queued in ((small, False), (large, False), (shared, False), (small, True)):
            group = twin(world)
            group.all_reduce(x, out=x)
            if world.rank == 0:
                ahead = queued and group.barrier(async_op=True)
                interrupt(lambda: group.all_reduce(x, out=x, timeout=math.inf))  # noqa: B023
            world.barrier()
            if queued:
                ahead.wait() if world.rank == 0 else group.barrier()
            with pytest.raises((ClosedError, PeerLostError)[world.rank], match="interrupted"):
                group.all_reduce(x, out=x)
                group.barrier()
            world.barrier()

    layout.run(ranks, 2)


def test_ctrl_c_in_any_other_wait_breaks_nothing(layout):
    def ranks(world):
        if world.rank == 1:
            world.recv(0, tag=1)
            world.send(7, 0)
            assert world.recv(0) == 8
            return world.all_reduce(1)
        work = world.all_reduce(1, async_op=True)

        async def awaiting():
            await work

        for call in (
            work.wait,
            lambda: work.wait(60),
            lambda: coterie.wait_any([work]),
            lambda: asyncio.run(awaiting()),
            lambda: world.recv(1, timeout=math.inf),
            lambda: world.recv_object(),
            lambda: world.probe(1),
            lambda: world.send(np.ones(50_000), 1),
        ):
            interrupt(call)
        world.send(0, 1, tag=1)
        assert world.recv(1) == 7
        world.send(8, 1)
        return work.wait()

    assert layout.run(ranks, 2) == [2, 2]


def test_ctrl_c_cuts_short_a_close_that_is_still_delivering(layout):
    def ranks(world):
        if world.rank == 1:
            with pytest.raises(PeerLostError):
                while True:  # Each message that is taken renews the sender's patience.
                    world.recv(0)
                    time.sleep(0.2)
            return
        works = [world.send(np.ones(50_000), 1, async_op=True) for _ in range(40)]
        interrupt(world.close)
        for work in works[20:]:
            with pytest.raises(ClosedError):
                work.wait()
        with pytest.raises(ClosedError):
            world.barrier()

    layout.run(ranks, 2)


def test_a_signal_handler_that_returns_disturbs_no_call(layout):
    def ranks(world):
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(world.stats()))
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(3):
            time.sleep(0.06 * world.rank)
            assert (world.all_reduce(np.ones(200_000)) == 2).all()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert ticks

    layout.run(ranks, 2)


def test_a_blocked_rank_uses_under_two_percent_of_a_core_and_its_threads_run(layout, board):
    def ranks(world):
        if world.rank == 0:
            board.last("measured", range(1, 6))
            return world.abort()

        def measure():
            time.sleep(0.2)
            began, used = time.monotonic(), time.process_time()
            time.sleep(1.2)
            share = (time.process_time() - used) / (time.monotonic() - began)
            board.post(f"measured.{world.rank}")
            return share

        calls = {
            1: lambda: world.all_reduce(np.ones(300_000)),
            2: lambda: world.all_reduce(np.ones(300_000), timeout=math.inf, async_op=True).wait(),
            3: lambda: coterie.wait_any([world.all_reduce(np.ones(300_000), async_op=True)]).wait(),
            4: lambda: world.recv(timeout=math.inf),
            5: lambda: world.send(np.ones(50_000), 0),
        }
        with ThreadPoolExecutor(1) as pool:
            share = pool.submit(measure)
            with pytest.raises(ClosedError):
                calls[world.rank]()
        return share.result()

    shares = layout.run(ranks, 6)[1:]
    assert max(shares) < 0.02, shares


def test_separate_groups_work_from_separate_threads(layout):
    def ranks(world):
        def work(number, group):
            for i in range(60):
                x = np.full(30_000 if i % 10 == 0 else 2, i + number)
                assert (group.all_reduce(x) == 3 * (i + number)).all()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4), [world, *(twin(world) for _ in range(3))]))

    layout.run(ranks, 3)


def test_a_second_thread_in_a_blocking_collective_is_refused(layout):
    def ranks(world):
        group = twin(world)
        if world.rank == 0:
            first = []
            thread = threading.Thread(target=lambda: first.append(group.all_reduce(1)))
            thread.start()
            eventually(lambda: group.stats()["calls"])
            with pytest.raises(CoterieError, match="another thread"):
                group.all_reduce(10)
            world.barrier()
            thread.join()
            assert first == [2]
        else:
            world.barrier()
            assert group.all_reduce(1) == 2
        # Rank 1 means this for the call that rank 0 refused.
        with pytest.raises(MismatchError, match="another thread"):
            group.all_reduce(100 if world.rank == 0 else 10)

    layout.run(ranks, 2)
