"""What programs written for ray.util.iter do with Ray itself. The cluster has one CPU."""

import itertools
import os

import pytest

from coterie.iter import ParallelIteratorWorker, ShardError, from_actors, from_iterators, from_range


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
