import itertools
import os

import pytest
from harness import SHM

import coterie
from coterie.iter import ShardError, from_iterators, from_range


def test_shards_of_5_3_and_0_end_together():
    def read(world):
        it = from_iterators([range(5), range(10, 13), []])
        seen = [list(it.for_rank(world)), list(it.for_rank(world, "pad"))]
        pair = world.split(world.rank // 2)  # Ranks 0 and 1 take shards 0, 2 and 1.
        seen.append(list(it.for_rank(pair)))
        with pytest.raises(ValueError, match="uneven"):
            it.for_rank(world, "drop")
        with pytest.raises(ValueError, match="3 ranks need a shard each"):
            from_range(9, 2).for_rank(world)
        return seen

    assert SHM.run(read, 3, timeout=60) == [
        [[], [0, 1, 2, 3, 4], [0, 1, 2]],
        [[], [10, 11, 12, 10, 11], [10, 11, 12]],
        [[], [0, 0, 0, 0, 0], [0, 10, 1, 11, 2, 12, 3, 4]],
    ]


def test_one_ranks_failure_reaches_all():
    def read(world):
        seen = []
        with pytest.raises(ShardError, match="shard 1 raised ZeroDivisionError") as caught:
            seen.extend(from_range(6).for_each(lambda x: x + 0 // (x - 4)).for_rank(world))
        return seen, caught.value.shard, world.all_reduce(1)

    assert SHM.run(read, 2, timeout=60) == [([0], 1, 2), ([3], 1, 2)]


def test_a_rank_keeps_nothing_for_the_partitions_of_others():
    def read(world):
        def spill_files(_):
            names = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            return sum(name.endswith("(deleted)") and "memfd" not in name for name in names)

        source = from_iterators([lambda: ((n, bytes(100_000)) for n in itertools.count())])
        with source.repartition(2).for_each(lambda pair: pair[0]) as it:
            items = it.for_rank(world)
            assert items.take(300) == list(range(world.rank, 600, 2))
            assert items.for_shards(spill_files) == [0]
            (pid,) = items.for_shards(lambda _: os.getpid())
        return os.path.exists(f"/proc/{pid}")

    assert SHM.run(read, 2, timeout=60) == [False, False]


@pytest.mark.slow
def test_ranks_read_actors(ray):
    address = ray.get_runtime_context().gcs_address

    def read(world):
        import ray

        ray.init(address=address, include_dashboard=False)
        pairs = from_iterators([range(2), []]).for_rank(world, "pad")
        return list(pairs), pairs.for_shards(lambda _: ray.is_initialized())

    assert coterie.spawn(read, 2) == [([0, 1], [True]), ([0, 0], [True])]
