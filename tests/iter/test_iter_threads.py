"""Several readers at once."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coterie.iter import ShardError


@pytest.fixture
def threads():
    """An executor, in an interpreter that switches threads as often as it can."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    executor = ThreadPoolExecutor(4)
    yield executor
    sys.setswitchinterval(before)
    executor.shutdown(wait=False)


def test_threads_that_share_a_worker_lose_nothing(engine, threads):
    it = engine.from_range(40, 1).for_each(lambda x: np.full(5000, x))

    def read(gather):
        return [[int(block.mean()) for block in gather()] for _ in range(3)]

    gathers = [it.gather_async, it.gather_sync, lambda: it.gather_sync(prefetch=3), it.gather_async]
    assert list(threads.map(read, gathers)) == [[list(range(40))] * 3] * 4


def test_threads_read_copies(local, threads):
    copies = local.from_range(5000, 1).gather_async().duplicate(3)
    assert list(threads.map(list, copies)) == [list(range(5000))] * 3


def test_close_wakes_a_reader_on_another_thread(engine, threads):
    it = engine.from_iterators([lambda: (time.sleep(n * 1000) for n in itertools.count())])
    items = it.gather_sync()
    next(items)
    reader = threads.submit(next, items)
    time.sleep(0.1)  # For it to be waiting.
    it.close()
    with pytest.raises(ShardError, match="shard 0 was stopped by close"):
        reader.result()


def test_more_readings_than_a_socket_has_room_for(local):
    it = local.from_range(1, 1)
    first, *rest = (it.gather_async() for _ in range(1000))
    assert list(first.union(*rest, deterministic=True)) == [0] * 1000
