"""Thousands of groups can be open at once, and each still fails and closes on its own."""

import gc
import os
import resource
import sys
import weakref

import numpy as np
import pytest
from faulting import twin
from harness import SHM, TCP

from coterie import ClosedError, MismatchError, PeerLostError

MANY = 10_000
on_each_transport = pytest.mark.parametrize("layout", [SHM, TCP], ids=["shm", "tcp"])


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def used_twin(world, x):
    group = twin(world)
    assert group.all_reduce(x)[-1] == 2
    return group


@on_each_transport
@pytest.mark.parametrize(("count", "length"), [(MANY, 1), (500, 1 << 15)])
def test_an_idle_group_costs_little_memory_and_no_descriptor(layout, count, length):
    def ranks(world):
        x = np.ones(length)
        # The world's pool of large buffers has a bound, and these fill it.
        groups = [used_twin(world, x) for _ in range(100)]
        memory, files = resident_bytes(), descriptors()
        groups += [used_twin(world, x) for _ in range(count)]
        cost = (resident_bytes() - memory) / count, descriptors() - files
        assert [group.all_reduce(i) for i, group in enumerate(groups)] == [
            2 * i for i in range(len(groups))
        ]
        world.barrier()
        return cost

    for memory, files in layout.run(ranks, 2):
        assert memory <= 64 * 1024
        assert files == 0


@on_each_transport
def test_many_groups_fail_and_close_independently(layout):
    def ranks(world):
        groups = [used_twin(world, np.ones(1)) for _ in range(MANY)]
        world.barrier()
        aborted, mismatched, left = (groups.pop(at) for at in (MANY - 1, MANY // 2, 0))
        if world.rank == 0:
            aborted.abort("only this one")
            left.close()
        with pytest.raises(ClosedError, match="only this one"):
            aborted.barrier()
        with pytest.raises(PeerLostError if world.rank else ClosedError):
            left.barrier()
        with pytest.raises(MismatchError):
            mismatched.all_reduce(np.ones(1 + world.rank))
        for group in groups[::2]:
            group.close()
        return {group.all_reduce(1) for group in [*groups[1::2], world]}

    assert layout.run(ranks, 2) == [{2}, {2}]


@on_each_transport
def test_groups_that_are_closed_leave_nothing_behind(layout):
    def ranks(world):
        def churn(steps):
            for step in range(steps):
                with world.split(step, (world.rank + step) % 2) as group:
                    group.barrier()
            gc.collect()
            return sys.getallocatedblocks(), resident_bytes()

        before, after = churn(MANY // 2), churn(MANY)
        return after[0] - before[0], (after[1] - before[1]) / MANY

    for objects, memory in layout.run(ranks, 2):
        assert objects < 100
        assert memory < 100


def test_a_groups_parts_do_not_keep_it_open():
    def ranks(world):
        gc.disable()
        group = twin(world)
        child = group.split(0)
        group.window(np.zeros(1)).close()
        group.publish("x", np.ones(1), readers="any")
        assert group.agree(True)
        world.barrier()
        dropped = weakref.ref(group)
        del group
        return dropped() is None, child.all_reduce(1)

    assert SHM.run(ranks, 2) == [(True, 2)] * 2


@pytest.mark.parametrize("count", [1, 500])
def test_a_rank_that_closes_groups_and_ends_at_once_has_left_and_not_died(layout, count):
    def job(world):
        kept.append(world.subgroup([0, 1]))  # So that closing the world is not its last close.
        groups = [world.subgroup([0, 1]) for _ in range(count)]
        world.barrier()
        if world.rank == 0:
            return [group.close() for group in groups] and None
        for group in groups[-1], world:
            with pytest.raises(PeerLostError, match="closed the group"):
                group.recv(0)

    kept = []
    layout.run(job, 2)
