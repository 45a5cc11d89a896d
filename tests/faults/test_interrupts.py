"""Wherever a signal lands in a call, the call has not happened, or its group fails loudly."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from faulting import COLLECTIVES, later, twin
from harness import SHM
from polling import eventually

from coterie import ClosedError, DeadlineError, PeerLostError, SparseRows


class Alarm(Exception):
    pass


def raise_alarm(*_):
    raise Alarm


def raise_alarm_having_dropped_its_arguments(number, frame):
    del number, frame
    raise Alarm


HANDLERS = {
    "Ctrl-C": (signal.default_int_handler, KeyboardInterrupt),
    "function": (raise_alarm_having_dropped_its_arguments, Alarm),
    "partial": (functools.partial(raise_alarm, "more"), Alarm),
}


def signal_once(value):
    """Raises SIGUSR1 the first time that the main thread runs it after `arm`."""
    if threading.current_thread() is threading.main_thread() and os.environ.pop("ARMED", None):
        signal.raise_signal(signal.SIGUSR1)
    return value


def arm(handler=signal.default_int_handler):
    signal.signal(signal.SIGUSR1, handler)
    os.environ["ARMED"] = "1"


class InUnpickling:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return signal_once, (self.value,)


class InConversion:
    def __array__(self, *_, **__):
        return signal_once(np.ones(3))

    def __reduce__(self):
        return signal_once((list, ([1, 1, 1],)))


def interrupt(world, board, name, group, own_call, their_call):
    """Rank 0 is signalled in a call of `group`, and rank 1 at once lets that call finish."""
    pid = world.broadcast(os.getpid())
    if world.rank == 1:
        board.when(name)
        os.kill(pid, signal.SIGUSR1)
        return their_call()
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    before = group.stats()["calls"]
    # Another thread can't see a call counted until the call has begun.
    later(0, lambda: (eventually(lambda: group.stats()["calls"] != before), board.post(name)))
    with pytest.raises(KeyboardInterrupt):
        own_call()


def assert_nothing_waits(group, src):
    with pytest.raises(DeadlineError):
        group.probe(src, timeout=0.02)


def assert_broken(group):
    with pytest.raises(PeerLostError if group.rank else ClosedError, match="interrupted"):
        group.barrier()


def test_a_collective_that_is_interrupted_as_it_ends_breaks_its_group(layout, board):
    rows = SparseRows(np.arange(2), np.ones((2, 3)), 9)
    collectives = COLLECTIVES | {"sparse": lambda group: group.all_reduce(rows)}

    def ranks(world):
        for name, collective in collectives.items():
            group = twin(world)
            call = functools.partial(collective, group)
            with contextlib.suppress(PeerLostError):
                interrupt(world, board, name, group, call, call)
            assert_broken(group)

    layout.run(ranks, 2)


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_collective_that_is_interrupted_in_python_code_breaks_its_group(handler):
    handle, error = HANDLERS[handler]
    calls = [
        lambda group: group.all_reduce(InConversion()),
        lambda group: group.all_reduce(InConversion(), async_op=True).wait(),
        lambda group: group.all_gather_object(InUnpickling(1)),
        lambda group: group.broadcast_object(InUnpickling(1), root=1),
    ]

    def ranks(world):
        for call in calls:
            group = twin(world)
            if world.rank == 0:
                arm(handle)
            with pytest.raises(error) if world.rank == 0 else contextlib.suppress(PeerLostError):
                call(group)
            assert_broken(group)

    SHM.run(ranks, 2)


@pytest.mark.parametrize("length", [1, 200_000])
def test_a_receive_that_is_interrupted_as_it_ends_leaves_its_message(layout, board, length):
    def ranks(world):
        outs = {"new": None, "dense": np.zeros(length), "strided": np.zeros((length, 2))[:, 0]}
        for name, out in outs.items():
            group = twin(world)
            receive = functools.partial(group.recv, 1, out=out)

            def send(group=group):
                return [group.send(np.full(length, value), 0) for value in (1.0, 2.0)]

            interrupt(world, board, name, group, receive, send)
            if world.rank == 0:
                if out is not None:
                    out[:] = -1
                assert [set(receive()) for _ in range(2)] == [{1}, {2}]
                assert group.stats()["peers"][1]["bytes_received"] == 16 * length
                assert_nothing_waits(group, 1)
            world.barrier()

    layout.run(ranks, 2)


@pytest.mark.parametrize("length", [10_000, 200_000])
def test_a_send_that_is_interrupted_as_it_ends_is_not_delivered(layout, board, length):
    def ranks(world):
        group = twin(world)
        send = functools.partial(group.send, np.ones(length), 1)
        got = interrupt(world, board, "send", group, send, lambda: group.recv(0))
        if world.rank == 0:
            group.send(np.full(length, 2.0), 1)
        world.barrier()
        if world.rank == 1:
            assert (got == 2).all()
            assert_nothing_waits(group, 0)
        world.barrier()

    layout.run(ranks, 2)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("posted", [False, True])
def test_a_send_to_the_rank_itself_that_is_interrupted_is_not_delivered(async_op, posted):
    def ranks(world):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x, out, returned = np.ones(8_000_000), np.zeros(8_000_000), False
        world.send(x, 0)
        world.recv(0)
        receive = world.recv(0, out=out, async_op=True) if posted else None
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            world.send(x, 0, async_op=async_op)
            returned = True
            time.sleep(10)
        world.send(2 * x, 0, async_op=async_op)
        assert ((receive.wait() if posted else world.recv(0)) == (1 if returned else 2)).all()

    SHM.run(ranks, 1)


@pytest.mark.parametrize("handler", HANDLERS)
def test_objects_survive_an_interrupt_in_pickling_or_unpickling(handler):
    handle, error = HANDLERS[handler]

    def ranks(world):
        arm(handle)
        if world.rank == 1:
            with pytest.raises((error, TypeError)):
                world.send_object(InConversion(), 0)
            for value in range(4):
                world.send_object(InUnpickling(np.full(20_000 * value + 1, value)), 0)
            return world.all_gather_object(InUnpickling(1))
        for value in range(2):
            arm(handle)
            with pytest.raises(error):
                world.recv_object(1)
            assert set(world.recv_object(1)) == {value}
        starts = [functools.partial(world.recv_object, 1)] * 2
        starts.append(functools.partial(world.all_gather_object, 0))
        results = []
        for start in starts:
            arm(handle)
            work = start(async_op=True)
            with contextlib.suppress(error):  # Unless a background thread unpickles it first.
                work.wait()
            results.append(sorted(set(work.wait())))
        return results

    assert SHM.run(ranks, 2) == [[[2], [3], [0, 1]], [0, 1]]


def test_no_interrupt_is_swallowed_by_a_call_that_raises_anyway():
    def ranks(world):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        world.send(1, 0)

        # In Python 3.13.0, an interrupt at the end of a `while` escapes a `with` around the loop.
        def fail_for(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                with contextlib.suppress(ValueError):
                    world.recv_object(0)
            time.sleep(2)

        for trial in range(200):
            with pytest.raises(KeyboardInterrupt):
                fail_for(1e-4 + trial * 1e-6)

    SHM.run(ranks, 1)


def test_a_message_that_goes_back_is_not_changed_by_its_unpickling():
    class Halved:
        def __reduce__(self):
            return halve, (np.full(50_000, 4.0),)

    def halve(array):
        array /= 2
        return signal_once(array)

    def ranks(world):
        world.send_object(Halved(), 0)
        arm()
        with pytest.raises(KeyboardInterrupt):
            world.recv_object(0)
        return set(world.recv_object(0))

    assert SHM.run(ranks, 1) == [{2}]


@pytest.mark.parametrize(("maker", "error"), [(int, ValueError), (sys.exit, SystemExit)])
def test_an_object_that_cannot_be_unpickled_does_not_block_the_next(maker, error):
    class Bad:
        def __reduce__(self):
            return maker, ("x",)

    def ranks(world):
        world.send_object(Bad(), 0)
        world.send_object("next", 0)
        with pytest.raises(error, match="x"):
            world.recv_object(0)
        return world.recv_object(0)

    assert SHM.run(ranks, 1) == ["next"]


def test_a_handler_may_send_to_the_rank_that_a_send_is_waiting_for(layout, board):
    def ranks(world):
        pid = world.broadcast(os.getpid())
        if world.rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: world.send(np.zeros(50_000), 1, tag=1))
            return world.send(np.ones(50_000), 1)
        world.probe(0)
        os.kill(pid, signal.SIGUSR1)
        works = [world.recv(0, tag=tag, async_op=True) for tag in (0, 1)]
        return [work.wait().sum() for work in works]

    assert layout.run(ranks, 2)[1] == [50_000, 0]
