"""NumPy's arrays in shared memory, and large results that reuse memory."""

import io
import os
import threading

import numpy as np
import pytest
from harness import SHM

import coterie
from coterie import _native

LARGE = 100_000


def address(array):
    return array.ctypes.data


def test_large_arrays_are_shared_inside_the_block_and_in_its_thread_alone():
    elsewhere = []
    with pytest.raises(KeyError), coterie.shared_arrays():
        made, computed, small = np.ones(LARGE), np.arange(LARGE) * 2, np.ones(10)
        thread = threading.Thread(target=lambda: elsewhere.append(np.ones(LARGE)))
        thread.start()
        thread.join()
        raise KeyError
    arrays = [made, computed, small, *elsewhere, np.ones(LARGE)]
    assert [_native.is_shared(each) for each in arrays] == [True, True, False, False, False]
    assert computed.sum() == LARGE * (LARGE - 1)


def test_freed_memory_is_reused_and_zeroed():
    with coterie.shared_arrays():
        first = np.ones(LARGE + 1)
        where = address(first)
        del first
        second, third = np.zeros(LARGE + 1), np.zeros(LARGE + 1)
    assert address(second) == where != address(third)
    assert not second.any() and not third.any()


def test_arrays_grow_shrink_and_fail_as_numpy_s_own_do():
    with coterie.shared_arrays():
        x = np.arange(LARGE)
        for length in 3 * LARGE, 50, 2 * LARGE:
            x.resize(length, refcheck=False)
            assert x[:50].tolist() == list(range(50)) and x[-1] == (49 if length == 50 else 0)
        assert np.loadtxt(io.StringIO("1 2\n" * LARGE)).sum() == 3 * LARGE
        assert np.full(LARGE, "a", object).sum() == "a" * LARGE
        assert np.zeros(0).size == 0
        with pytest.raises(MemoryError):
            np.empty(2**50, np.uint8)


def test_a_forked_child_never_takes_its_parent_s_spare_memory():
    def job(world):
        with coterie.shared_arrays():
            np.ones(LARGE)
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                os.read(reader, 1)
                os._exit(int(np.full(LARGE, 7.0).min() != 7))
            mine = np.full(LARGE, 3.0)
            os.write(writer, b".")
            return os.waitpid(child, 0)[1], mine.max()

    assert SHM.run(job, 1) == [(0, 3)]


def test_collectives_on_them_are_right_and_give_shared_results(layout):
    def job(world):
        with coterie.shared_arrays():
            for step in range(20):
                total = world.all_reduce(np.arange(LARGE) + world.rank * step)
                assert _native.is_shared(total)
                assert np.array_equal(total, 3 * np.arange(LARGE) + 3 * step)

    layout.run(job, 3)
