"""Calls made with async_op=True."""

import asyncio
import gc
import logging.handlers
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulting import hold_gil, twin
from harness import SHM
from polling import eventually

import coterie
from coterie import DeadlineError


def capture_log():
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("coterie").addHandler(log)
    return log.buffer


def test_calls_match_in_the_order_issued_whether_or_not_they_block(layout):
    def ranks(world):
        results = []
        for i in range(60):
            blocks = i % 4 == world.rank
            x = np.full(30_000 if i % 7 == 0 else 3, i)
            results.append(world.all_reduce(x, async_op=not blocks))
        for i, result in reversed(list(enumerate(results))):
            if isinstance(result, coterie.Work):
                assert result.wait() is result.wait() and result.done()
                result = result.wait()
            assert (result == 3 * i).all()

    layout.run(ranks, 3)


def test_the_timeout_of_a_wait_leaves_the_call_running(layout):
    def ranks(world):
        if world.rank == 1:
            world.recv(0)
            return world.all_reduce(1)
        work = world.all_reduce(1, async_op=True)
        assert not work.done() and not work.cancel() and "under way" in repr(work)
        began = time.monotonic()
        for timeout in [0] * 40 + [0.01, 0.15]:
            with pytest.raises(DeadlineError, match="still under way"):
                work.wait(timeout)
        assert 0.16 <= time.monotonic() - began < 1.16
        for timeout, error in ((-1, ValueError), (float("nan"), ValueError), ("1", TypeError)):
            with pytest.raises(error, match="timeout must be"):
                work.wait(timeout)
        world.send(0, 1)
        return work.wait(10)

    assert layout.run(ranks, 2) == [2, 2]


def test_calls_progress_with_nobody_polling_even_while_the_gil_is_held(layout):
    def ranks(world):
        x, other = np.ones(300_000), 1 - world.rank
        group = twin(world)
        works = [world.all_reduce(x, async_op=True), world.all_gather_object(1, async_op=True)]
        works += [world.send(x, other, async_op=True), world.recv(other, async_op=True)]
        if world.rank == 1:
            world.recv(0, tag=1)
            time.sleep(0.2)
            group.all_reduce(x)
            coterie.wait_any(works[:1])
            assert [np.sum(works[i].wait()) for i in (0, 1, 3)] == [600_000, 2, 300_000]
            works[2].wait()
            return time.monotonic()
        # A blocking call on another thread needs no GIL either.
        thread = threading.Thread(target=group.all_reduce, args=(x,))
        thread.start()
        eventually(lambda: group.stats()["calls"])
        world.send(0, 1, tag=1, async_op=True)
        hold_gil(1)
        released = time.monotonic()
        thread.join()
        return released

    released, finished = layout.run(ranks, 2)
    assert finished < released


def test_a_dropped_handle_keeps_the_buffers_until_the_call_is_done(layout):
    def ranks(world):
        if world.rank == 1:
            world.recv(0, tag=1)
            return world.all_reduce(np.ones(100_000)).sum(), world.recv(0).sum()
        x, y, memory = np.full(100_000, 2.0), np.full(100_000, 5.0), np.zeros((100_000, 2))
        world.all_reduce(x, out=memory[:, 0], async_op=True)
        world.send(y, 1, async_op=True)
        inputs = weakref.ref(x), weakref.ref(y)
        del x, y
        gc.collect()
        assert all(ref() is not None for ref in inputs)
        world.send(0, 1, tag=1)
        eventually(lambda: all(ref() is None for ref in inputs))
        eventually(lambda: (memory == [3, 0]).all())

    assert layout.run(ranks, 2)[1] == (300_000, 500_000)


def test_a_pending_call_keeps_its_group_alive(layout):
    def ranks(world):
        time.sleep(0.05 * world.rank)
        return twin(world).all_reduce(1, async_op=True).wait()

    assert layout.run(ranks, 2) == [2, 2]


def test_callbacks_run_in_order_on_another_thread_and_may_call_collectives(layout):
    def ranks(world):
        log, seen, group = capture_log(), queue.Queue(), twin(world)

        def callback(work):
            doubled = group.all_reduce(group.all_reduce(work.wait(), async_op=True).wait())
            seen.put((doubled, threading.current_thread() is threading.main_thread()))

        for i in range(20):
            work = world.all_reduce(i, async_op=True)
            work.add_done_callback(callback)
        assert [seen.get(timeout=10) for _ in range(20)] == [(8 * i, False) for i in range(20)]
        work.add_done_callback(lambda _: 1 / 0)
        work.add_done_callback(seen.put)
        assert seen.get(timeout=10) is work
        assert [record.exc_info[0] for record in log] == [ZeroDivisionError]
        with pytest.raises(TypeError, match="callable"):
            work.add_done_callback(None)

    layout.run(ranks, 2)


def test_callbacks_run_for_calls_that_fail_or_are_cancelled():
    def ranks(world):
        seen = queue.Queue()
        works = [world.recv(timeout=timeout, async_op=True) for timeout in (0.01, 9, 9)]
        for work, end in zip(works, (lambda: None, works[1].cancel, world.close), strict=True):
            work.add_done_callback(seen.put)
            end()
            assert seen.get(timeout=5) is work

    SHM.run(ranks, 1)


def test_a_failure_that_nobody_waited_for_is_logged():
    def ranks(world):
        log = capture_log()
        with pytest.raises(DeadlineError):
            world.recv(tag=1, timeout=0, async_op=True).wait()
        world.recv(tag=2, async_op=True).cancel()
        world.recv(tag=3, timeout=0, async_op=True)
        eventually(lambda: gc.collect() is not None and log)
        return [record.getMessage() for record in log]

    [[message]] = SHM.run(ranks, 1)
    assert "nobody waited" in message and "tag=3" in message


def test_await(layout):
    def ranks(world):
        async def main():
            other = 1 - world.rank
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(world.recv(other, async_op=True), 0.02)
            with pytest.raises(DeadlineError):
                await world.recv(other, timeout=0.01, async_op=True)
            await world.barrier(async_op=True)

            async def send_later():
                await asyncio.sleep(0.02)  # The loop runs while the receive is awaited.
                await world.send(world.rank, other, async_op=True)

            calls = world.recv(other, async_op=True), world.all_reduce(1, async_op=True)
            return await asyncio.gather(*calls, send_later())

        return asyncio.run(main())

    assert layout.run(ranks, 2) == [[1, 2, None], [0, 2, None]]


def test_wait_any(layout):
    def ranks(world):
        if world.rank != 0:
            world.recv(0)
            return world.send(world.rank, 0)
        works = [world.recv(src, async_op=True) for src in (1, 2)]
        with pytest.raises(DeadlineError, match="none of the 2"):
            coterie.wait_any(works, timeout=0.01)
        world.send(0, 2)
        assert coterie.wait_any(iter(works)) is works[1]
        world.send(0, 1)
        assert works[0].wait() == 1 and coterie.wait_any(works, timeout=0) is works[0]
        with pytest.raises(ValueError):
            coterie.wait_any([])
        with pytest.raises(TypeError):
            coterie.wait_any([1])

    layout.run(ranks, 3)


def test_several_threads_wait_for_the_same_calls(layout):
    def ranks(world):
        time.sleep(0.02 * world.rank)
        works = [world.all_gather(np.full(i, world.rank), async_op=True) for i in range(30)]
        with ThreadPoolExecutor(3) as pool:
            seen = list(pool.map(lambda _: [id(work.wait()) for work in works], range(3)))
        assert seen[0] == seen[1] == seen[2]
        assert [work.wait().sum() for work in works] == list(range(30))

    layout.run(ranks, 2)
