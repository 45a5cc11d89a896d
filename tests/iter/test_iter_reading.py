"""What pipelines give, on both engines. Starting an actor is slow, so shards are few."""

import collections
import dataclasses
import itertools
import os
import pathlib
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from polling import LONG, eventually

from coterie.iter import LocalIterator


def until_exists(path):
    while not os.path.exists(path):
        time.sleep(0.005)


class Sampler:
    def __init__(self):
        self.weight = self.made = 0

    def __iter__(self):
        while True:
            self.made += 1
            yield self.weight


def test_lock_step_updates_and_prefetch(engine):
    it = engine.from_iterators([Sampler(), Sampler])
    items = it.gather_sync()
    for weight in (1, 2, 3):
        items.for_shards(lambda sampler, weight=weight: setattr(sampler, "weight", weight))
        assert next(items) == weight
        assert items.for_shards(lambda sampler: sampler.made) == [weight, weight]
        assert next(items) == weight
        assert items.for_shards(lambda sampler: sampler.made) == [weight, weight]
    assert items.take(0) == []
    assert items.for_shards(lambda sampler: sampler.made) == [3, 3]
    with pytest.raises(ZeroDivisionError, match="shard 0"):
        items.for_shards(lambda _: 1 / 0)
    assert next(items) == 3

    ahead = it.batch_across_shards(prefetch=4)
    assert next(ahead) == [3, 3]
    assert all(5 < made <= 9 for made in ahead.for_shards(lambda sampler: sampler.made))

    pairs = it.gather_async().zip_with_source_actor()
    workers = set()
    while len(workers) < 2:
        workers.add(next(pairs)[0])
    assert {worker for worker, _ in it.gather_sync().zip_with_source_actor().take(4)} == workers


def test_relatives_are_independent_and_readings_continue(engine):
    base = engine.from_iterators([lambda: itertools.count()])
    doubled = base.for_each(lambda x: 2 * x)
    assert [base.take(2), doubled.take(2), base.take(2), doubled.take(1)] == [
        [0, 1],
        [0, 2],
        [2, 3],
        [4],
    ]
    # What one reading fetched ahead goes to the next.
    readings = [base.gather_async, lambda: base.get_shard(0), base.gather_sync] * 2
    assert [x for read in readings for x in read().take(30)] == list(range(4, 184))
    with pytest.raises(TypeError, match="before first use"):
        pickle.dumps(base)


def test_two_readings_of_a_list_do_not_share_a_cursor(engine):
    it = engine.from_range(5, 1)
    assert list(zip(it.gather_sync(), it.gather_async(), strict=True)) == [(n, n) for n in range(5)]


def test_a_source_may_read_another_pipeline(engine):
    inner = engine.from_range(3, 1).for_each(lambda x: -x)
    assert engine.from_iterators([lambda: inner.take(3)]).take(9) == [0, -1, -2]


def test_items_of_every_kind_keep_their_values(engine):
    @dataclasses.dataclass
    class Point:
        x: int

        def where(self):
            return pid

    pid, method = os.getpid(), Point.where

    def items():
        grid = np.arange(6.0).reshape(2, 3)
        yield from (None, 1.5, "text", b"x" * 100_000, Point(3), np.float32(2), np.array(7))
        yield from (grid, grid.T, grid[:, ::2], grid.astype(">i2"), np.empty((0, 3)))
        yield from (np.array(["a", None]), np.zeros(2, "i4,f8"), np.arange(3).astype("M8[s]"))
        yield np.ma.masked_less(grid, 2)
        yield {"big": np.arange(700_000), "small": [grid, grid]}
        yield np.arange(900_000)
        yield from (np.uint64(2**64 - 1), np.float16(0.1), np.True_, np.longdouble(1) / 3)
        yield (
            np.broadcast_to(np.arange(900), 900),
            grid.T,
            np.array(7),
            grid.astype(">i2"),
            grid[:0],
        )
        yield from [grid] * 300 + [grid.T.copy().T] + [grid] * 3 + [grid.astype(int), grid, 5]
        buffer, log = np.zeros(1000), [0]
        for number in range(1500):  # Many times what the shared memory holds.
            buffer[:] = log[0] = number
            yield buffer
            if number % 400 < 50:
                yield log

    held = list(engine.from_iterators([items]).gather_async())
    for got, expected in zip(held, items(), strict=True):
        assert type(got) is type(expected)
        np.testing.assert_equal(got, expected)
        if isinstance(got, np.ndarray):
            assert (got.dtype, got.shape, got.flags.writeable) == (
                expected.dtype,
                expected.shape,
                True,
            )
        if isinstance(got, tuple):
            assert [(a.dtype, a.shape) for a in got] == [(a.dtype, a.shape) for a in expected]
            assert all(a.flags.writeable for a in got)
    assert Point.where is method


def test_arrays_come_through_an_arena_that_stays_small(local):
    def arena_bytes(_):
        from coterie._native import arena

        return os.fstat(arena.descriptor()).st_blocks * 512

    sizes = [30 << 20, *range(20_000, 1_000_000, 5000)]
    items = local.from_items(sizes, 1).for_each(lambda n: np.full(n, n % 251, "u1")).gather_async()
    assert [(len(a), a.min(), a.max()) for a in items] == [(n, n % 251, n % 251) for n in sizes]
    assert 0 < items.for_shards(arena_bytes)[0] < 10 << 20  # The stream had 130 MB.


def test_from_items_takes_a_snapshot_of_an_array(engine):
    array = np.arange(10).reshape(5, 2)
    it = engine.from_items(array)
    array[:] = 0
    assert repr(it) == "ParallelIterator[from_items[ndarray, 5, shards=2]]"
    np.testing.assert_equal(it.take(9), np.arange(10).reshape(5, 2))
    rows = list(np.arange(6, dtype=">i2").reshape(3, 2))
    assert [(row.tolist(), row.dtype) for row in engine.from_items(rows, 1).take(3)] == [
        (row.tolist(), row.dtype) for row in rows
    ]
    assert repr(engine.from_items([], 1)) == "ParallelIterator[from_items[None, 0, shards=1]]"
    assert engine.from_items([1], 2, repeat=True).take(3) == [1, 1, 1]
    assert list(engine.from_range(7, 3).batch_across_shards()) == [[0, 2, 4], [1, 3, 5], [6]]


def test_no_item_waits_for_a_slow_one_and_a_union_skips_it(engine, tmp_path):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")

    def items():
        yield from np.arange(50)[:, None]
        until_exists(first)
        yield np.array([50])
        until_exists(second)
        yield 51

    slow = engine.from_iterators([items]).gather_async()
    assert slow.take(50) == list(range(50))
    pathlib.Path(first).touch()
    assert next(slow) == 50
    (rest, _) = slow.duplicate(2)
    union = rest.union(LocalIterator(lambda _: "abc"))
    assert union.take(3) == ["a", "b", "c"]

    threading.Timer(0.3, pathlib.Path(second).touch).start()
    before = time.thread_time()
    assert list(union) == [51]
    assert time.thread_time() - before < 0.1  # It slept.


def test_a_star_weight_takes_only_what_is_ready(engine, tmp_path):
    never = str(tmp_path / "never")
    stuck = engine.from_iterators([lambda: (until_exists(never) for _ in "x")]).gather_async()
    ready = LocalIterator(lambda _: "ab")
    union = LocalIterator(lambda _: range(3)).union(stuck, ready, round_robin_weights=[1, "*", "*"])
    assert union.take(5) == [0, "a", "b", 1, 2]


def test_exactly_max_concurrency_calls_run_and_finish_in_any_order(engine, tmp_path):
    folder = str(tmp_path)

    def call(number):
        open(f"{folder}/started{number}", "w").close()
        until_exists(f"{folder}/go{number}")
        return number

    def started():
        return len(list(tmp_path.glob("started*")))

    it = engine.from_range(3, 1).for_each(call, max_concurrency=2, resources={"num_cpus": 0.25})
    items, order = it.gather_async(), []
    reader = threading.Thread(target=lambda: order.extend(items), daemon=True)
    reader.start()
    eventually(lambda: started() >= 2, LONG)
    time.sleep(0.2)
    assert started() == 2
    for count, number in enumerate((1, 2, 0), 1):
        (tmp_path / f"go{number}").touch()
        eventually(lambda count=count: len(order) == count, LONG)
    reader.join()
    assert order == [1, 2, 0]


def test_no_limit_on_concurrency(local):
    def meet(number, barriers={}):  # noqa: B006
        barriers.setdefault("all", threading.Barrier(40)).wait(30)
        return number

    assert sorted(local.from_range(40, 1).for_each(meet, 0).gather_async()) == list(range(40))


def test_each_shard_has_its_own_state_and_shuffle(engine):
    it = engine.from_iterators([range(30)] * 2).local_shuffle(10, seed=1)
    first, second = (list(shard) for shard in it.shards())
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert list(it.get_shard(1)) == second
    counted = engine.from_range(4).for_each(lambda _, seen=[]: seen.append(1) or len(seen))
    assert counted.take(4) == [1, 1, 2, 2]


def resident(pid):
    return int(pathlib.Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


def test_one_partition_alone_spills_the_other(engine):
    def blocks():
        return ((number, bytes([number % 256]) * 100_000) for number in range(1500))

    it = engine.from_iterators([blocks]).repartition(2)
    even, odd = it.for_each(lambda pair: (pair[0], pair[1][-1])).shards()
    assert next(even) == (0, 0)
    (pid,) = even.for_shards(lambda _: os.getpid())
    before = resident(pid)
    assert list(even) == [(n, n % 256) for n in range(2, 1500, 2)]
    if engine.name == "local":  # An actor's count has the object store's pages in it.
        assert resident(pid) - before < 30 << 20  # The other partition has 75 MB.
    files = [os.path.realpath(fd) for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir()]
    assert sum(file.endswith("(deleted)") and "memfd" not in file for file in files) >= 2
    assert list(odd) == [(n, n % 256) for n in range(1, 1500, 2)]


def test_repartition_deals_each_shard_in_turn(local):
    it = local.from_range(10).repartition(3)
    assert [sorted(shard) for shard in it.shards()] == [[0, 3, 5, 8], [1, 4, 6, 9], [2, 7]]
    twice = it.select_shards([2]).union(it.select_shards([2]).repartition(1))
    assert sorted(twice.gather_async()) == [2, 2, 7, 7]


def test_copies_interleave_however_late_their_items_come(engine):
    it = engine.from_range(5, 1).for_each(lambda x: time.sleep(0.02) or x)
    pauses = LocalIterator(lambda _: (time.sleep(0.03) for _ in range(8)))
    for others in ([], [pauses]):  # With these, items arrive between the turns of the two.
        a, b = it.gather_sync().duplicate(2)
        union = a.batch(2).union(*others, b).filter(lambda item: item is not None)
        assert list(union) == [0, [0, 1], 1, 2, [2, 3], 3, 4, [4]]


def test_a_copy_behind_concurrent_calls_gives_up_its_turn():
    a, b = LocalIterator(lambda _: range(1, 6)).duplicate(2)
    negated = a.for_each(lambda x: -x, 2, {"num_cpus": 0})
    assert sorted(negated.union(b, round_robin_weights=[2, 1])) == [*range(-5, 0), *range(1, 6)]


def test_one_copy_alone_spills():
    lock = threading.Lock()  # It can't be pickled, so it stays in memory.
    items = LocalIterator(lambda _: (lock if n == 500 else np.full(12_500, n) for n in range(800)))
    a, b = items.duplicate(2)
    before = resident(os.getpid())
    assert sum(1 for _ in a) == 800
    assert resident(os.getpid()) - before < 30 << 20  # The other copy has 80 MB.
    assert [500 if item is lock else item[-1] for item in b] == list(range(800))


def test_metrics_belong_to_a_gather_or_to_a_union(engine):
    def count(_):
        metrics = LocalIterator.get_metrics()
        with metrics.timers["count"]:
            metrics.counters["items"] += 1
        return metrics.counters["items"]

    it = engine.from_range(2, 1)
    a, b, c = (it.gather_sync().for_each(count) for _ in range(3))
    assert [list(a), list(b)] == [[1, 2], [1, 2]]
    union = a.union(b, deterministic=True).union(c, deterministic=True)
    assert list(union) == [1, 2, 3, 4, 5, 6]
    assert a.shared_metrics.get().timers["count"].count == 6
    assert it.for_each(count).take(2) == [1, 2]


def test_the_fetch_hook_runs_before_each_item():
    calls = collections.Counter()

    def fn(item):
        return item, calls["hook"]

    fn._on_fetch_start = lambda: calls.update(["hook"])
    assert list(LocalIterator(lambda _: "ab").for_each(fn)) == [("a", 1), ("b", 2)]


def test_both_kinds_pickle_until_first_use(local):
    it = local.from_range(4).for_each(lambda x: x + 1)
    items = it.gather_sync().for_each(lambda x: -x)
    code = "import pickle, sys; a, b = pickle.load(sys.stdin.buffer); a.show(); print(list(b))"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps((it, items)))
    assert output == b"1\n3\n2\n4\n[-1, -3, -2, -4]\n"
    assert next(items) == -1
    with pytest.raises(TypeError, match="until first use"):
        pickle.dumps(items)
