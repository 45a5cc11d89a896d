"""Ctrl-C, wherever it lands in a one-sided call, and awaits that are cancelled."""

import asyncio
import itertools
import os
import signal

import numpy as np
import pytest
from faulting import state_of
from harness import SHM
from interrupting import interrupted
from polling import eventually

import coterie


def test_an_interrupted_fetch_leaves_its_values_on_offer():
    def job(world):
        for moment in itertools.count():
            rows = coterie.SparseRows(np.array([1]), np.array([moment]), 3)
            requests = [(0, "x"), (1, "x")]
            handle = world.publish("x", rows if world.rank == 0 else moment, readers=[1])
            raised = False
            if world.rank == 1:
                raised, got = interrupted(lambda r=requests: world.fetch(r), moment)
                if raised:
                    assert "live" in repr(handle)
                    got = world.fetch(requests)
                assert (got[0].values[0], got[1]) == (moment, moment)
            handle.wait()
            if not world.all_reduce(raised, "any"):
                return moment

    assert min(SHM.run(job, 2)) > 20


def test_an_interrupted_publish_leaves_the_name_free():
    def job(world):
        for moment in itertools.count():
            raised, _ = interrupted(lambda: world.publish("x", -1, readers=[0]), moment)
            if not raised:
                return moment
            world.publish("x", moment, readers=[0])
            assert world.fetch([(0, "x")]) == [moment]

    assert SHM.run(job, 1)[0] > 10


@pytest.mark.parametrize("shared", [False, True])
def test_an_interrupted_atomic_is_never_applied_twice_nor_a_notification_lost(shared):
    def job(world):
        broken, one = 0, np.ones(1, ">i8")  # Swapped bytes take the call through Python.
        for moment in itertools.count():
            array, raised = (world if shared else np).zeros(1, np.int64), [False]
            with world.window(array) as win:
                if world.rank == 0:
                    raised = [interrupted(lambda: win.wait_notify(1), moment)[0]]
                    if raised[0]:
                        win.wait_notify(1)
                    with pytest.raises(coterie.DeadlineError):
                        win.wait_notify(1, timeout=0)
                else:
                    batch = win.batch(0)
                    batch.notify()
                    batch.submit().wait()
                world.barrier()
                if (
                    world.rank == 1
                    and (raised := interrupted(lambda: win.fetch_add(one, 0), moment))[0]
                ):
                    try:
                        assert win.fetch_add(1, 0) == 0
                    except coterie.ClosedError as error:
                        assert "interrupted" in str(error)
                        broken += 1
                if not world.all_reduce(raised[0], "any"):
                    return broken
            assert array[0] == 1 - world.rank

    assert SHM.run(job, 2)[1] > 0


def test_an_await_that_is_cancelled_after_its_call_has_finished_uses_nothing_up():
    async def cancel_late(work):
        task = asyncio.ensure_future(work)
        eventually(lambda: "done" in repr(work))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    def job(world):
        world.publish("once", 1, readers=[0])
        handle = world.publish("any", 1, readers="any")
        requests = [(0, "once"), (0, "any")]
        asyncio.run(cancel_late(world.fetch(requests, async_op=True)))
        handle.withdraw()
        world.publish("once", 2, readers=[0])
        world.publish("any", 2, readers="any")
        with pytest.raises(coterie.DeadlineError):
            world.fetch([*requests, (0, "never")], timeout=0.01)
        assert [world.fetch(requests), world.fetch(requests)] == [[1, 2], [2, 2]]

        win = world.window(np.zeros(1))
        batch = win.batch(0)
        batch.notify()
        batch.submit().wait()
        asyncio.run(cancel_late(win.wait_notify(0, async_op=True)))
        win.wait_notify(0, timeout=5)

    SHM.run(job, 1)


def test_a_cancelled_await_of_a_transfer_does_not_wait_for_a_frozen_target():
    async def put(win):
        async with asyncio.timeout(0.1):
            await win.put(np.ones(1), 1, async_op=True)

    def job(world):
        win = world.window(np.zeros(1))
        pid = world.all_gather(os.getpid())[1]
        if world.rank == 1:
            os.kill(pid, signal.SIGSTOP)
        eventually(lambda: state_of(pid) == "T")
        with pytest.raises(TimeoutError) as caught:
            asyncio.run(put(win))
        assert not isinstance(caught.value, coterie.DeadlineError)
        with pytest.raises(coterie.ClosedError, match="interrupted"):
            win.put(np.ones(1), 1)
        return "ended"

    assert SHM.outcomes(job, 2, timeout=600, abandon=[1], limit=30)[0].value == "ended"


def test_a_float_window_refuses_an_int_that_it_would_round():
    def job(world):
        array = np.zeros(1, np.float32)
        with world.window(array) as win:
            win.put(2**24, 0)
            with pytest.raises(ValueError, match="16777217, beyond float32"):
                win.put(2**24 + 1, 0)
        return array[0]

    assert SHM.run(job, 1) == [2**24]
