"""Errors, and the end of workers."""

import itertools
import os
import pathlib
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time

import cloudpickle
import pytest
from faulting import is_alive
from polling import LONG, eventually

import coterie
from coterie.iter import LocalIterator, ShardError, from_actors


def pids():
    return itertools.repeat(os.getpid())


def test_items_arrive_and_then_the_error(engine):
    class RottenError(ValueError):
        def __init__(self, what, number):
            super().__init__(f"{what} {number}")
            self.number = number

    def check(number):
        if number == 1500:
            raise RottenError("apple", number)
        return number

    items, seen = engine.from_range(2000).for_each(check).get_shard(1), []
    with pytest.raises(RottenError, match=r"shard 1 raised .*RottenError: apple 1500") as caught:
        seen.extend(items)
    assert seen == list(range(1000, 1500))
    for error in (caught.value, pickle.loads(cloudpickle.dumps(caught.value))):
        assert isinstance(error, ShardError)
        assert (error.shard, error.number, type(error.__cause__)) == (1, 1500, RottenError)
        assert 'raise RottenError("apple", number)' in error.traceback
    with pytest.raises(ShardError):
        next(items)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda: sys.exit(3), "raised SystemExit: 3"),
        (lambda: os._exit(3), r"lost its worker \(pid \d+\), which exited with status 3"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: threading.Lock(), "can't pickle an item, a lock"),
    ],
)
def test_odd_failures_do_not_look_like_the_end(local, fn, words):
    items = local.from_range(4).for_each(lambda x: fn() if x == 3 else x).gather_sync()
    assert items.take(2) == [0, 2]
    with pytest.raises(ShardError, match=f"shard 1 .*{words}"):
        list(items)


def test_failures_in_sources_concurrent_calls_and_before_a_repartition(local):
    with pytest.raises(FileNotFoundError, match="shard 0 raised") as caught:
        local.from_iterators([lambda: open("/no/such/file")]).take(1)  # noqa: SIM115
    assert caught.value.filename == "/no/such/file"
    with pytest.raises(ZeroDivisionError, match="shard 0 raised"):
        local.from_range(3, 1).for_each(lambda x: 1 / x, max_concurrency=2).take(3)
    it = local.from_range(4).for_each(lambda x: 1 / (x - 3)).repartition(1)
    with pytest.raises(ZeroDivisionError, match="shard 1, before repartition, raised"):
        it.take(4)
    it = local.from_iterators([pids]).repartition(1).gather_async()
    os.kill(next(it), signal.SIGKILL)
    with pytest.raises(ShardError, match="shard 0, before repartition, lost its worker"):
        list(it)


def test_an_error_that_was_read_ahead_reaches_the_next_reading(engine):
    def items():
        yield 0
        raise KeyError("late")

    it = engine.from_iterators([items])
    first = it.gather_async()
    assert next(first) == 0
    first.for_shards(id)  # Its reply follows the error's.
    del first
    with pytest.raises(KeyError, match="shard 0 raised"):
        it.take(1)


def test_concurrent_calls_finish_before_an_error_from_upstream(local):
    it = local.from_range(4, 1).for_each(lambda x: 1 // (3 - x)).repartition(1)
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(it.for_each(lambda x: time.sleep(0.1) or x, 8).gather_async())
    assert sorted(seen) == [0, 0, 1]


def test_a_worker_that_is_interrupted_ends_despite_its_threads(local):
    def items():
        threading.Thread(target=time.sleep, args=(1000,)).start()
        return pids()

    items = local.from_iterators([items]).gather_sync()
    pid = next(items)
    os.kill(pid, signal.SIGINT)
    eventually(lambda: not is_alive(pid), LONG)
    with pytest.raises(ShardError, match="shard 0 lost its worker"):
        next(items)


def test_a_shortage_of_shared_memory_is_an_error(local):
    def items():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        return [b"x" * 100_000, b"y" * (2 << 20)]

    items = local.from_iterators([items]).gather_sync()
    assert next(items) == b"x" * 100_000
    with pytest.raises(ShardError, match="shard 0 can't reserve shared memory"):
        next(items)


def test_an_error_in_the_consumer_does_not_look_like_the_end():
    items = LocalIterator(lambda _: range(3)).for_each(lambda x: 1 / x)
    with pytest.raises(ZeroDivisionError):
        next(items)
    with pytest.raises(coterie.ClosedError, match="ZeroDivisionError"):
        next(items)


def test_a_killed_worker_is_an_error_even_behind_a_stuck_one(engine):
    def stuck():
        yield os.getpid()
        time.sleep(1000)

    items = engine.from_iterators([stuck, stuck]).gather_sync()
    first, second = items.take(2)
    os.kill(second, signal.SIGKILL)
    with pytest.raises(ShardError, match="shard 1 lost its worker") as caught:
        next(items)
    assert caught.value.shard == 1
    eventually(lambda: not is_alive(first), LONG)


def test_breaking_out_and_closing_stop_the_workers(engine):
    for pid in engine.from_iterators([pids]).gather_async():
        assert is_alive(pid)
        break
    eventually(lambda: not is_alive(pid), LONG)

    it = engine.from_iterators([pids])
    with it.gather_sync() as items:
        pid = next(items)
        it.gather_async().close()  # The worker has another reader.
        assert next(items) == pid
    eventually(lambda: not is_alive(pid), LONG)
    with pytest.raises(coterie.ClosedError):
        next(items)


def test_closing_one_shard_a_partition_or_the_pipeline(local):
    with local.from_iterators([pids, pids]) as it:
        first, second = it.take(2)
        a, b = it.shards()
        assert (next(a), next(b)) == (first, second)
        a.close()
        assert (is_alive(first), is_alive(second)) == (False, True)
    assert not is_alive(second)
    with pytest.raises(ShardError, match="stopped by close"):
        list(b)

    it = local.from_iterators([pids]).repartition(1).for_each(lambda pid: (pid, os.getpid()))
    with it.gather_sync() as items:
        both = next(items)
    assert not any(map(is_alive, both))


def test_nothing_leaks_from_repeated_pipelines(local):
    def once():
        return len(local.from_items([b"x" * 100_000] * 3, 1).gather_async().take(2))

    def held():
        files = [os.path.realpath(fd) for fd in pathlib.Path("/proc/self/fd").iterdir()]
        threads = [thread.name for thread in threading.enumerate()]
        return sum("coterie" in name for name in files + threads)

    before = held()
    assert [once(), once()] == [2, 2]
    assert held() <= before


CONSUMER = """
import os, sys, time
from coterie.iter import from_iterators

def stuck():
    yield os.getpid()
    time.sleep(1000)

if address := sys.argv[1]:
    import ray
    ray.init(address=address, include_dashboard=False)
items = from_iterators([stuck]).gather_async()
try:
    print(next(items), flush=True)
    next(items)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_no_worker_outlasts_the_consumer(engine, request, number):
    address = ""
    if engine.name == "ray":
        address = request.getfixturevalue("ray").get_runtime_context().gcs_address
    command = [sys.executable, "-c", CONSUMER, address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as consumer:
        try:
            pid = int(consumer.stdout.readline())
            time.sleep(0.2)  # For it to be waiting on the next item.
            consumer.send_signal(number)
            eventually(lambda: not is_alive(pid), LONG)
        finally:
            consumer.kill()


class Endless:
    made = 0

    def __iter__(self):
        while True:
            self.made += 1
            yield bytes(100_000)


def test_a_paused_consumer_pauses_an_endless_source(engine):
    it = engine.from_iterators([Endless()])
    for items, most in ((it.gather_async(), 130), (it.repartition(1).gather_async(), 260)):
        next(items)
        time.sleep(0.2)
        made = items.for_shards(lambda source: source.made)
        assert made[0] <= most
        time.sleep(0.2)
        assert items.for_shards(lambda source: source.made)[0] <= most


FORKING = """
import os
from coterie.iter import ShardError, from_range

items = from_range(3, 1).gather_sync()
print(next(items), flush=True)
if not os.fork():
    try:
        next(items)
    except ShardError as error:
        print(error)
else:
    os.wait()
    print(list(items))
"""


def test_a_forked_child_leaves_its_parents_workers_alone():
    first, child, rest = subprocess.check_output([sys.executable, "-c", FORKING]).splitlines()
    assert (first, rest) == (b"0", b"[1, 2]")
    assert b"belongs to the process that forked us" in child


def test_a_module_that_reads_on_import_is_stopped(tmp_path):
    (tmp_path / "eager.py").write_text(
        "from coterie.iter import from_range\n"
        "def double(x): return 2 * x\n"
        "from_range(1, 1).for_each(double).take(1)\n"
    )
    command = [sys.executable, "-c", "import eager"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "start workers without end" in done.stderr


def test_bad_arguments_raise_at_their_call(local):
    it, lock = local.from_range(4), threading.Lock()
    items = it.gather_sync()

    def guarded(item):
        return lock

    calls = [
        (TypeError, "function .*guarded given to for_each", lambda: it.for_each(guarded)),
        (TypeError, "guarded given to for_shards", lambda: items.for_shards(guarded)),
        (TypeError, "source of shard 1", lambda: local.from_iterators([[], (x for x in "a")])),
        (TypeError, r"generators\[0\]", lambda: local.from_iterators([3])),
        (ValueError, "twice", lambda: local.from_iterators([iter([])], repeat=True)),
        (TypeError, "from_iterators", lambda: local.from_items(iter([]))),
        (ValueError, "num_shards", lambda: local.from_items([1], 0)),
        (TypeError, "must be an integer", lambda: local.from_range(2.5)),
        (ValueError, "engine", lambda: local.from_range(2, engine="mpi")),
        (TypeError, r"actors\[0\]", lambda: from_actors([object()])),
        (TypeError, "gather_sync", lambda: iter(it)),
        (TypeError, "needs a function", lambda: it.filter(None)),
        (TypeError, "needs a function", lambda: items.transform(3)),
        (ValueError, "max_concurrency", lambda: it.for_each(abs, -1)),
        (TypeError, "resources", lambda: it.for_each(abs, 2, 0.5)),
        (ValueError, "num_cpus", lambda: it.for_each(abs, 2, {"num_cpus": -1})),
        (ValueError, "at least 1", lambda: it.batch(0)),
        (ValueError, "shuffle_buffer_size", lambda: it.local_shuffle(0)),
        (TypeError, "seed", lambda: items.shuffle(2, [])),
        (ValueError, "num_partitions", lambda: it.repartition(0)),
        (TypeError, "ParallelIterator", lambda: it.union(items)),
        (ValueError, "engines", lambda: it.union(local.from_range(1, engine="ray"))),
        (ValueError, "no shard 2", lambda: it.select_shards([2])),
        (ValueError, "only once", lambda: it.select_shards([1, 1])),
        (ValueError, "no shard 2", lambda: it.get_shard(2)),
        (ValueError, "num_async", lambda: it.gather_async(num_async=0)),
        (ValueError, "batch_ms", lambda: it.get_shard(0, batch_ms=-1)),
        (ValueError, "prefetch", lambda: it.gather_sync(prefetch=-1)),
        (ValueError, "at least 0", lambda: items.take(-1)),
        (ValueError, "copies", lambda: items.duplicate(1)),
        (ValueError, "LocalIterators", lambda: items.union(it)),
        (ValueError, "1 weights for 2", lambda: items.union(items, round_robin_weights=[1])),
        (TypeError, "weight", lambda: items.union(items, round_robin_weights=[1, "x"])),
        (TypeError, "Group", lambda: it.for_rank(0)),
    ]
    for kind, words, call in calls:
        with pytest.raises(kind, match=words):
            call()
