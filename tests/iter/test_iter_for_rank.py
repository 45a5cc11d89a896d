import itertools
import os
import random

import numpy as np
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
            items, before = it.for_rank(world), spill_files(None)
            assert items.take(300) == list(range(world.rank, 600, 2))
            assert not any(items.for_shards(spill_files))
            assert spill_files(None) == before
            pids = items.for_shards(lambda _: os.getpid())
        return [os.path.exists(f"/proc/{pid}") for pid in pids]

    assert SHM.run(read, 2, timeout=60) == [[False], []]


def test_random_stages_before_a_repartition_give_each_item_to_one_rank():
    def shuffled(items):
        return sorted(items, key=lambda _: random.random())

    def read(world):
        dealt = from_range(300, 3).transform(shuffled).repartition(2)
        again = dealt.local_shuffle(20).repartition(2).batch(5).union(from_range(0))
        return [list(it.for_rank(world)) for it in (dealt, dealt, again, again)]

    first, second, *batched = ([*a, *b] for a, b in zip(*SHM.run(read, 2, timeout=60), strict=True))
    assert sorted(first) == sorted(second) == list(range(300))
    assert first != second
    for epoch in batched:
        assert sorted(itertools.chain(*epoch)) == list(range(300))


def test_ranks_continue_a_repartitioned_generator_and_share_its_error():
    def numbers():
        yield from range(200)
        raise KeyError("late")

    def read(world):
        it = from_iterators([numbers]).repartition(2).transform(lambda items: items)
        seen = [x for _ in range(3) for x in it.for_rank(world).take(7)]
        with pytest.raises(ShardError, match="shard 0, before repartition, raised KeyError"):
            seen.extend(it.for_rank(world))
        return seen

    assert SHM.run(read, 2, timeout=60) == [list(range(rank, 200, 2)) for rank in range(2)]


def test_padding_is_untouched_by_what_the_reader_does_to_its_items():
    def read(world):
        seen = []
        for item in from_iterators([np.ones((4, 2)), np.ones((1, 2)), []]).for_rank(world, "pad"):
            item += 1
            seen.append(item)
        return np.array(seen).tolist()

    assert SHM.run(read, 3, timeout=60) == [[[2, 2]] * 4] * 3


def test_stopping_at_the_shortest_generator_loses_nothing_of_the_others():
    def read(world):
        it = from_iterators([iter(range(4)), iter(range(2))])
        return list(it.for_rank(world)), list(it.get_shard(world.rank))

    assert SHM.run(read, 2, timeout=60) == [([0, 1], [2, 3]), ([0, 1], [])]


@pytest.mark.slow
def test_ranks_read_actors(ray):
    address = ray.get_runtime_context().gcs_address

    def read(world):
        import ray

        ray.init(address=address, include_dashboard=False)
        pairs = from_iterators([range(2), []]).for_rank(world, "pad")
        dealt = list(from_range(8, 1).local_shuffle(8).repartition(2).for_rank(world))
        assert sorted(itertools.chain(*world.all_gather_object(dealt))) == list(range(8))
        return list(pairs), pairs.for_shards(lambda _: ray.is_initialized())

    assert coterie.spawn(read, 2) == [([0, 1], [True]), ([0, 0], [True])]
