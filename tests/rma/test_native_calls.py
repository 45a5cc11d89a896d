"""A window's blocking calls with ordinary arguments, which run no Python code."""

import inspect
import itertools
import signal
import sys

import numpy as np
import pytest
from harness import SHM

import coterie

CALLS = ("put", "get", "accumulate", "fetch_add", "compare_swap")
OPS = ("sum", "max", "any", "bxor", "avg", "other")
SIDES = ((1, -1), (1, 0), (1, 1), (-1, 0), (-1, -1))


def functions_entered(call, *arguments, **options):
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        call(*arguments, **options)
    finally:
        sys.setprofile(None)
    return entered


def assert_native(win, rank, x, out, numbers):
    calls = [("put", (x, rank), {"timeout": 30}), ("get", (out,), {"rank": rank, "offset": 1})]
    calls += [("accumulate", (x, np.int32(rank), 1), {"op": coterie.ReduceOp.MAX})]
    for number in numbers:
        calls += [("put", (number, rank), {"async_op": False}), ("fetch_add", (number, rank), {})]
        calls += [("compare_swap", (number, number, rank, 2), {})]
    for name, arguments, options in calls:
        getattr(win, name)(*arguments, **options)  # Python is asked once about each dtype.
        assert functions_entered(getattr(win, name), *arguments, **options) == [], name


def test_ordinary_calls_enter_no_python_function(layout):
    def job(world):
        for make, dtype in itertools.product((np.zeros, world.zeros), (np.int64, np.float16)):
            with world.window(make(4, dtype)) as win:
                x, numbers = np.ones(3, dtype), [1, True, dtype(1), np.ones(1, dtype)]
                for rank in range(world.size):
                    assert_native(win, rank, x, x.copy(), numbers + [0.1] * (dtype is np.float16))
                assert functions_entered(win.put, [1, 2], 0)
                world.barrier()

    layout.run(job, 2)


@pytest.mark.slow
def test_nor_do_those_with_tensors():
    def job(world):
        import torch

        with world.window(world.zeros(4, torch.float32)) as win:
            assert_native(win, 1 - world.rank, torch.ones(3), torch.ones(3), [torch.tensor(1.0)])
            world.barrier()

    SHM.run(job, 2)


def outcome(call, *arguments):
    try:
        result = call(*arguments)
    except (TypeError, ValueError, OverflowError) as error:
        return type(error), str(error)
    return type(result), repr(result)


@pytest.mark.parametrize(
    ("shared", "dtypes"), [(True, "? i1 u1 i8 u8 f2 f4 f8 c8 S2"), (False, "c16")]
)
def test_the_binding_and_python_give_the_same_results_errors_and_counts(shared, dtypes):
    edges = [sign * 2**bits + step for bits in (7, 8, 11, 24, 53, 63) for sign, step in SIDES]
    numbers = [
        True,
        0,
        *edges,
        0.1,
        -0.0,
        65519.0,
        1e5,
        1e39,
        float("inf"),
        float("nan"),
        1e39j,
        2j,
    ]

    def story(world, dtype, method):
        array, other = (world if shared else np).zeros(3, dtype), 1 - world.rank
        one, said = np.ones(1, dtype), []
        values = [*numbers, one, one[0], one.reshape(()), one[:0], np.ones((1, 2), dtype)]
        values += [np.ones(4, dtype), np.ones(1, np.int16), np.float64(1), np.array([None]), None]
        before = world.stats()["calls"]
        with world.window(array) as win:
            places = [(other, 0), (other, 2), (other, 3), (other, -1), (2, 0), (True, 0)]
            for value, place in itertools.product(values, places):
                out = value.copy() if isinstance(value, np.ndarray) else value
                said += [
                    outcome(method("fetch_add"), win, value, *place),
                    outcome(method("put"), win, value, *place),
                    outcome(method("compare_swap"), win, value, one, *place),
                    outcome(method("compare_swap"), win, True, value, *place),
                    *(outcome(method("accumulate"), win, value, *place, op) for op in OPS),
                    outcome(method("get"), win, out, *place),
                    win.get(np.empty(3, dtype), other).tobytes(),
                ]
            said.append(win.stats())
            world.barrier()
        after = world.stats()["calls"]
        for name, column in itertools.product(CALLS, ("calls", "bytes")):
            said.append(after.get(name, {}).get(column, 0) - before.get(name, {}).get(column, 0))
        return said

    def job(world):
        for dtype in dtypes.split():
            native = story(world, dtype, lambda name: getattr(coterie.Window, name))
            python = story(world, dtype, lambda name: inspect.unwrap(getattr(coterie.Window, name)))
            assert [(a, b) for a, b in zip(native, python, strict=True) if a != b] == [], dtype

    SHM.run(job, 2)


def test_each_call_is_counted_once(layout):
    def job(world):
        with world.window(world.zeros(4, np.int64)) as win:
            other, x = 1 - world.rank, np.ones(2, np.int64)
            for _ in range(3):
                win.put(x, other)
                win.fetch_add(1, other)
            win.put([1, 2], other)
            win.get_blocks(x, other, [0, 2], [0, 1], 1)
            win.accumulate(x, other, async_op=True).wait()
            with pytest.raises(ValueError, match="out of range"):
                win.compare_swap(0, 1, other, 4)
            assert win.stats() == {"posted": 10, "signalled": 9, "peak_outstanding": 2}
            world.barrier()
        calls = world.stats()["calls"]
        return {
            name: (calls[name]["calls"], calls[name]["bytes"]) for name in calls if name in CALLS
        }

    expected = {"put": (4, 64), "get": (1, 16), "accumulate": (1, 16), "fetch_add": (3, 24)}
    assert layout.run(job, 2) == [expected] * 2


def test_a_small_call_stays_behind_those_that_are_queued():
    def job(world):
        with world.window(world.zeros(5000, np.int64)) as win:
            for step in range(1, 200):
                work = win.accumulate(np.ones(5000, np.int64), 1 - world.rank, async_op=True)
                assert win.fetch_add(0, 1 - world.rank, 4999) == step
                work.wait()
            world.barrier()

    SHM.run(job, 2)


def test_no_small_accumulate_is_lost_to_a_large_one():
    def job(world):
        array = world.zeros(1000)
        with world.window(array) as win:
            for _ in range(2000):
                win.accumulate(np.ones(1000 if world.rank == 1 else 100), 0)
            world.barrier()
        return array[[0, 99, 100]].tolist()

    assert SHM.run(job, 3)[0] == [6000, 6000, 2000]


def test_a_signal_in_a_native_call_keeps_it_from_being_applied_twice():
    def job(world):
        array = world.zeros(1, np.int64)
        with world.window(array) as win:
            if world.rank == 1:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                olds = []
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 0.05)
                    # No bytecode runs in here, so only the call itself can see the signal.
                    olds.extend(map(win.fetch_add, itertools.repeat(1), itertools.repeat(0)))
                with pytest.raises(coterie.ClosedError, match="interrupted"):
                    win.fetch_add(1, 0)
            returned = world.broadcast_object(len(olds) if world.rank else None, root=1)
        assert world.rank == 1 or array[0] - returned in (0, 1)

    SHM.run(job, 2)
