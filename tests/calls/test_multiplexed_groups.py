"""A new group shares its world's channels, and gets its own once it is busy. Neither may show."""

import numpy as np
import oracle
from harness import SHM
from oracle import same, samples

POOL = 16


def mapped_segments():
    with open("/proc/self/maps") as maps:
        return sum("memfd:coterie" in line for line in maps)


def check_every_call(group, shape, seed=0):
    xs = samples(group, "float32", shape, seed)
    for name, call, expected in oracle.array_calls(group, xs, oracle.hosts(group)):
        same(call(xs[group.rank]), expected, name)


def test_the_first_call_of_a_group_may_be_large(layout):
    def job(world):
        xs = samples(world, "float32", (3 * 70_000, 2))
        hosts = oracle.hosts(world)
        for number in range(len(list(oracle.array_calls(world, xs, hosts)))):
            with world.subgroup(range(3)) as group:
                name, call, expected = list(oracle.array_calls(group, xs, hosts))[number]
                same(call(xs[group.rank]), expected, name)

    layout.run(job, 3)


def test_calls_in_the_background_cross_the_change_of_channel(layout):
    def job(world):
        group = world.subgroup(range(3))
        xs = [np.full(30_000 if i % 7 == 0 else 3, i + world.rank) for i in range(300)]
        works = [group.all_reduce(x, async_op=True) for x in xs]
        assert [set(work.wait()) for work in works] == [{3 * i + 3} for i in range(300)]

    layout.run(job, 3)


def test_only_so_many_busy_groups_hold_buffers_and_closing_frees_them():
    def job(world):
        def keep_busy():
            group = world.subgroup([0, 1])
            for _ in range(3):
                assert group.all_reduce(np.ones(1 << 20))[-1] == 2
            return group

        counts, groups = [], []
        for _ in range(POOL + 4):
            groups.append(keep_busy())
            counts.append(mapped_segments())
        check_every_call(groups[-1], (40_000, 2))
        groups[0].close()
        keep_busy().close()
        return counts, mapped_segments()

    for counts, at_last in SHM.run(job, 2):
        assert counts[0] < counts[1] < counts[POOL - 1] == counts[-1]
        assert at_last < counts[-1]
