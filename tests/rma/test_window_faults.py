"""Windows, when a rank closes, dies or freezes."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from faulting import die, later, state_of, stop, twin
from harness import SHM
from polling import eventually

import coterie
from coterie import _native

both_arrays = pytest.mark.parametrize("shared", [False, True])


def zeros(world, shared, length, dtype=np.float64):
    return (world.zeros if shared else np.zeros)(length, dtype)


def endless(win, rank, x):
    """A batch that is sure to be under way for a long time."""
    batch = win.batch(rank)
    batch.put_blocks(x, 0, np.zeros(200_000, int), len(x))
    batch.notify()
    return batch


def passed(*outcomes):
    for outcome in outcomes:
        assert not outcome.error, outcome.trace
        assert outcome.exitcode is None


@both_arrays
def test_a_target_that_is_killed_mid_batch_fails_only_its_own_calls(layout, shared):
    def job(world):
        array = zeros(world, shared, 100_000)
        win = world.window(array, queue_depth=8)
        if world.rank == 1:
            eventually(array.any)
            die()
        if world.rank == 0:
            works = [endless(win, 1, np.ones(100_000)).submit(), win.put(1, 1, async_op=True)]
            calls = [work.wait for work in works] + [lambda: win.put(1, 1)]
        else:
            calls = [lambda: win.wait_notify(1), lambda: win.get(np.ones(1), 1)]
        for call in calls:
            with pytest.raises(coterie.PeerLostError) as caught:
                call()
            assert caught.value.ranks == [1]
        batch = win.batch(2 - world.rank)
        batch.put(5, 0)
        batch.notify()
        batch.submit().wait()
        win.wait_notify(2 - world.rank)
        assert array[0] == 5

    first, _, last = layout.outcomes(job, 3)
    passed(first, last)


@both_arrays
def test_a_target_that_freezes_mid_batch_is_named_and_writes_nothing_late(layout, shared):
    def job(world):
        pid = int(world.all_gather(os.getpid())[1])
        array = zeros(world, shared, 50_000)
        array[:] = 1
        win = world.window(array, queue_depth=8)
        if world.rank == 1:
            with pytest.raises(coterie.PeerLostError, match=r"batch .* timed out"):
                win.wait_notify(0)
            return world.barrier()
        out = np.zeros(50_000)
        batch = win.batch(1)
        batch.get_blocks(out, 0, np.zeros(200_000, int), len(out))
        batch.notify()
        win.fetch_add(0, 1)
        work = batch.submit(timeout=0.4)
        stop(pid)
        for call in (work.wait, lambda: win.put(1, 1)):
            with pytest.raises(coterie.DeadlineError) as caught:
                call()
            assert caught.value.ranks == [1]
        out[:] = 0
        os.kill(pid, signal.SIGCONT)
        world.barrier()
        assert not out.any()
        return win.put(1, 0)

    layout.run(job, 2)


def test_a_target_that_wakes_drops_what_its_origin_has_given_up(layout):
    def job(world):
        pid = int(world.all_gather(os.getpid())[1])
        array = np.zeros(4)
        win = world.window(array)
        if world.rank == 0:
            win.accumulate(1, 1, 0)
            time.sleep(0.1)
            threads = os.listdir(f"/proc/{pid}/task")
            eventually(lambda: all(state_of(pid, thread) == "S" for thread in threads))
            stop(pid)
            with pytest.raises(coterie.DeadlineError):
                win.accumulate(1, 1, 1, timeout=0.1)
            os.kill(pid, signal.SIGCONT)
        world.barrier()
        time.sleep(0.1)
        return array.tolist()

    assert layout.run(job, 2)[1] == [1, 0, 0, 0]


@both_arrays
@pytest.mark.parametrize("freezes", [False, True])
def test_no_write_lands_after_a_close(layout, shared, freezes):
    def job(world):
        pid = int(world.all_gather(os.getpid())[0])
        array = zeros(world, shared, 100_000)
        win = world.window(array)
        if world.rank == 0:
            with pytest.raises(coterie.ClosedError, match=r"rank 1 .* (closed|taken) the window"):
                endless(win, 1, np.ones(100_000)).submit().wait()
            return world.barrier()
        eventually(array.any)
        if freezes:
            stop(pid)
        win.close()
        assert array.any()
        array[:] = 0
        os.kill(pid, signal.SIGCONT)
        world.barrier()
        assert not array.any()
        win.close()
        for call in (lambda: win.put(1, 0), lambda: win.wait_notify(0)):
            with pytest.raises(coterie.ClosedError, match="closed the window"):
                call()
        return None

    layout.run(job, 2)


@both_arrays
def test_no_write_lands_after_an_abort_by_another_rank(layout, shared):
    def job(world):
        pid, group = int(world.all_gather(os.getpid())[0]), twin(world)
        array = zeros(world, shared, 100_000)
        win = group.window(array)
        if world.rank == 0:
            with pytest.raises(coterie.ClosedError):
                endless(win, 2, np.ones(100_000)).submit().wait()
        elif world.rank == 1:
            group.abort(world.recv_object(2))
        else:
            eventually(array.any)
            stop(pid)
            world.send_object("enough", 1)
            with pytest.raises(coterie.ClosedError, match="enough"):
                win.wait_notify(0)
            array[:] = 0
            os.kill(pid, signal.SIGCONT)
        world.barrier()
        assert not array.any()

    layout.run(job, 3)


def test_an_array_stays_shared_unless_a_rank_froze_in_it_and_then_its_other_windows_know():
    def job(world):
        pid = int(world.all_gather(os.getpid())[0])
        array = world.zeros(100_000)
        with world.window(array) as win:
            win.put(0, 1)
            world.barrier()
        assert _native.is_shared(array)
        while not world.all_reduce(not _native.is_shared(array), "any"):
            win, other = world.window(array), world.window(array)
            if world.rank == 0:
                with pytest.raises(coterie.ClosedError):
                    endless(win, 1, np.ones(100_000)).submit().wait()
            else:
                eventually(array.any)
                stop(pid)
                win.close()
                array[:] = 0
                os.kill(pid, signal.SIGCONT)
        if world.rank == 0:
            with pytest.raises(coterie.ClosedError, match="out of shared memory"):
                other.put(1, 1)
        with world.window(array) as win:
            win.put(2, 1)
            world.barrier()
        return array[0]

    assert SHM.run(job, 2) == [0, 2]


def test_a_rank_that_freezes_among_atomics_holds_nobody_up():
    def job(world):
        pid = int(world.all_gather(os.getpid())[1])
        array = world.zeros(2000, np.int64)
        win, added = world.window(array), 0
        if world.rank == 1:
            over = world.recv(0, async_op=True)
            while not over.done():
                win.fetch_add(1, 0, 1000)
                added += 1
        else:
            eventually(array.any)
            for _ in range(100):
                stop(pid)
                win.accumulate(np.ones(2000, np.int64), 0, timeout=10)
                os.kill(pid, signal.SIGCONT)
                for _ in range(50):
                    win.accumulate(np.ones(2000, np.int64), 0, timeout=10)
            added = 5100
            world.send(0, 1)
        total = world.all_reduce(added)
        assert world.rank == 1 or (array[1000], array[0]) == (total, added)

    SHM.run(job, 2)


def test_the_target_checks_ranges_too(layout):
    def job(world):
        memory = np.zeros(8)
        win = world.window(memory[:4])
        if win._routes()[1 - world.rank] == "served":
            win._native.connect(world, [8, 8], [True, True], [{}, {}])  # The lengths are wrong.
            with pytest.raises(coterie.ClosedError, match="doesn't fit its window"):
                win.put_blocks(np.ones(2), 1 - world.rank, 0, [0, 3], 2)
        world.barrier()
        assert not memory.any()

    layout.run(job, 2)


@both_arrays
def test_both_sides_may_leave_as_soon_as_their_calls_return(layout, shared):
    def job(world):
        for step in range(8):
            with twin(world) as group:
                array = zeros(world, shared, 50_000)
                win = group.window(array)
                if world.rank == 0:
                    batch = win.batch(1)
                    batch.put(np.full(50_000, 1.0 + step))
                    batch.notify()
                    work = batch.submit()
                    [work.wait, win.close, group.close][step % 3]()
                    work.wait()
                else:
                    win.wait_notify(0)
                    assert (array == 1 + step).all()
                    if step % 2:
                        win.close()

    layout.run(job, 2)


def test_waits_end_with_the_window_the_group_or_an_interrupt(layout):
    def job(world):
        group = twin(world)
        first, second, third = (group.window(np.zeros(1)) for _ in range(3))
        first.put(1, 1 - world.rank)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        later(0.1, os.kill, os.getpid(), signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            first.wait_notify(1 - world.rank)
        world.barrier()
        if world.rank == 0:
            later(0.05, first.close)
        with pytest.raises(coterie.ClosedError, match=r"rank 0 .* closed the window"):
            first.wait_notify(0)
        work = second.wait_notify(1 - world.rank, async_op=True)
        world.barrier()
        if world.rank == 0:
            group.abort("enough")
        for call in (work.wait, lambda: third.put(1, 0)):
            with pytest.raises(coterie.ClosedError, match="enough"):
                call()
        world.barrier()
        group.close()
        with pytest.raises(coterie.ClosedError, match="is closed"):
            third.get(np.ones(1), 0)
        third.close()

    layout.run(job, 2)


def test_threads_may_share_a_window_and_a_forked_child_may_not(layout):
    def job(world):
        array = np.zeros(1, np.int64)
        win = world.window(array)
        if (child := os.fork()) == 0:
            try:
                win.put(1, 0)
            except coterie.ClosedError:
                win.close()
                os._exit(7)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        def add():
            for index in range(100):
                win.fetch_add(1, index % 2)

        threads = [threading.Thread(target=add) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        world.barrier()
        return int(array[0])

    assert layout.run(job, 2) == [300, 300]
