"""What programs written for ray.util.iter do with Ray itself. The cluster has one CPU."""

import itertools
import os
import signal
import subprocess
import sys

import pytest
from polling import LONG, eventually

from coterie.iter import ParallelIteratorWorker, ShardError, from_actors, from_iterators, from_range


@pytest.mark.slow
def test_twenty_shards_on_one_cpu(ray):
    assert ray.cluster_resources()["CPU"] == 1
    pairs = list(from_range(40, 20).gather_async().zip_with_source_actor())
    assert sorted(item for _, item in pairs) == list(range(40))
    assert len({actor for actor, _ in pairs}) == 20
    assert all(isinstance(actor, ray.actor.ActorHandle) for actor, _ in pairs)


def test_functions_call_ray_and_tasks_read_iterators(ray):
    offset = ray.put(100)
    add = ray.remote(num_cpus=0)(lambda x, y: x + y)
    it = from_iterators([lambda: itertools.count()])
    it = it.for_each(lambda x: ray.put(ray.get(add.remote(x, offset))))

    @ray.remote
    def read(items, count):
        return ray.get(items.take(count))

    # As with Ray's own, the copies share their actors, so each continues from the last.
    assert ray.get(read.remote(it.gather_sync(), 2)) == [100, 101]
    assert ray.get(it.take(1)) == [102]
    assert ray.get(read.remote(it, 1)) == [103]
    last = read.remote(it.get_shard(0), 2)
    del it
    assert ray.get(last) == [104, 105]


@pytest.mark.slow
def test_tasks_read_the_partitions_of_one_pipeline(ray):
    to_set = ray.remote(lambda items: set(items))
    it = from_iterators([[0, 1, 2], [3, 4]]).repartition(2)
    assert ray.get([to_set.remote(shard) for shard in it.shards()]) == [{0, 2, 3}, {1, 4}]


def test_a_custom_actor_with_threads_that_is_used_twice_and_restarts(ray):
    @ray.remote(num_cpus=0, max_concurrency=8, max_restarts=1, max_task_retries=-1)
    class Counter(ParallelIteratorWorker):
        def __init__(self):
            super().__init__(range(100), False)

        def pid(self):
            return os.getpid()

    actor = Counter.remote()
    it = from_actors([actor])
    assert list(it.gather_async(num_async=8)) == list(range(100))
    twice = it.union(it.for_each(lambda x: x + 100)).repartition(1, batch_ms=5)
    assert sorted(twice.gather_async()) == list(range(200))

    items = it.gather_sync()
    assert next(items) == 0
    pid = ray.get(actor.pid.remote())
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: ray.get(actor.pid.remote()) != pid, LONG)
    with pytest.raises(ShardError, match="shard 0 lost its place"):
        next(items)


LEAVING = """
import ray, sys
from coterie.iter import ShardError, from_range

ray.init(address=sys.argv[1], include_dashboard=False)
items = from_range(9, 1).gather_sync()
next(items)
ray.shutdown()
try:
    next(items)
except ShardError as error:
    print(ray.is_initialized(), error)
"""


@pytest.mark.slow
def test_reading_after_shutdown_starts_no_cluster(ray):
    command = [sys.executable, "-c", LEAVING, ray.get_runtime_context().gcs_address]
    assert b"False shard 0 lost its worker" in subprocess.check_output(command)


def test_custom_actors(ray):
    @ray.remote
    class Learner(ParallelIteratorWorker):
        def __init__(self):
            self.weight = 0
            super().__init__(lambda: ((n, self.weight) for n in itertools.count()), False)

        def set(self, weight):
            self.weight = weight

    actor = Learner.remote()
    it = from_actors([actor])
    assert repr(it) == "ParallelIterator[from_actors[shards=1]]"
    with it.gather_sync().zip_with_source_actor() as items:
        source, item = next(items)
        assert (source, item) == (actor, (0, 0))
        source.set.remote(5)
        assert it.for_each(lambda pair: pair[0]).take(3) == [0, 1, 2]  # A relative.
        assert next(items)[1] == (1, 5)
        items.for_shards(lambda learner: learner.set(6))
        assert next(items)[1] == (2, 6)

    # Closing left the caller's actor alone. A union may span engines.
    mixed = it.gather_async(batch_ms=1).union(
        from_range(2, 1, engine="local").for_each(lambda _: os.getpid()).gather_async(),
        deterministic=True,
    )
    first, pid, second, _ = mixed.take(4)
    assert (first, second) == ((0, 6), (1, 6))
    assert pid != os.getpid()
    ray.kill(actor)
    with pytest.raises(ShardError, match="shard 0 lost its worker"):
        list(mixed)


def test_what_a_task_fetched_ahead_goes_to_the_next_reader(ray):
    @ray.remote
    def read(items, count, fail=False):
        taken = items.take(count)
        if fail:
            raise KeyError(taken)
        return taken

    it = from_iterators([iter(range(500)), iter(range(500, 1000))])
    seen = it.gather_async().take(30)
    for gather in (it.gather_async, it.gather_sync, lambda: it.get_shard(1)):
        seen += ray.get(read.remote(gather(), 31))
    with pytest.raises(KeyError) as caught:
        ray.get(read.remote(it.gather_async(), 30, fail=True))
    seen += caught.value.cause.args[0]
    assert sorted(seen + list(it.gather_async())) == list(range(1000))


def test_a_task_that_dies_with_items_is_an_error(ray):
    @ray.remote(max_retries=0)
    def die(items):
        next(items)
        os._exit(1)

    it = from_iterators([iter(range(100))])
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(die.remote(it.gather_async()))
    with pytest.raises(ShardError, match="shard 0 may have lost items"):
        list(it.gather_async())
