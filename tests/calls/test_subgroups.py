"""subgroup, split and mesh, and what a group says about itself."""

import time

import numpy as np
import oracle
import pytest
from harness import SHM, TCP
from oracle import same, samples

import coterie


def check(group, members, world_rank):
    assert (group.ranks, group.size) == (members, len(members))
    assert group.rank == members.index(world_rank)
    hosts = oracle.hosts(group)
    host = next(host for host in hosts if group.rank in host)
    assert (group.local_rank, group.local_size) == (host.index(group.rank), len(host))
    same(group.all_gather(world_rank), np.array(members))
    xs = samples(group, "float32", (7, 2))
    for name, call, expected in oracle.array_calls(group, xs, hosts):
        same(call(xs[group.rank]), expected, name)


def test_a_subgroup_keeps_its_order_and_involves_only_members(layout):
    def job(world):
        check(world, list(range(6)), world.rank)
        for members in ([4, 0, 3], [3, 5], [2], [5, 4, 3, 2, 1, 0], [3, 5]):
            if world.rank in members:
                check(world.subgroup(members), members, world.rank)
        outer = world.subgroup(range(5, -1, -1))
        if outer.rank in (0, 3, 4):
            check(outer.subgroup(np.array([3, 0, 4])), [2, 5, 1], world.rank)

    layout.run(job, 6)


def test_groups_of_the_same_ranks_keep_their_calls_apart(layout):
    def job(world):
        groups = [world, world.subgroup([0, 1]), world.subgroup([0, 1]), world.split(0)]
        groups += [world.split(0), *world.mesh(a=2).values(), *world.mesh(a=2).values()]
        order = list(enumerate(groups))[:: 1 if world.rank else -1]
        works = {i: group.all_reduce(i, async_op=True) for i, group in order}
        return [works[i].wait() for i in range(len(groups))]

    assert layout.run(job, 2) == [[0, 2, 4, 6, 8, 10, 12]] * 2


def test_split_by_color_and_key(layout):
    def job(world):
        rank = world.rank
        check(world.split(rank % 2), list(range(rank % 2, 6, 2)), rank)
        check(world.split(("any", "value"), -(rank // 2)), [4, 5, 2, 3, 0, 1], rank)
        check(world.split(rank, async_op=True).wait(), [rank], rank)
        group = world.split([None, "x", 0, "x", None, np.int8(0)][rank], key=-rank)
        if rank in (0, 4):
            assert group is None
        else:
            check(group, [3, 1] if rank in (1, 3) else [5, 2], rank)

    layout.run(job, 6)


def test_a_split_that_all_refuse_for_different_reasons_spoils_no_later_one():
    def job(world):
        with pytest.raises((TypeError, ValueError)):
            world.split([]) if world.rank else world.split(0, timeout=-1)
        return world.split(0).all_reduce(1, timeout=5)

    assert SHM.run(job, 2) == [2, 2]


def test_in_a_mesh_the_last_axis_varies_fastest(layout):
    def job(world):
        for axes, shape in [({"dp": 2, "tp": 3}, (2, 3)), ({"a": -1, "b": 1, "c": 2}, (3, 1, 2))]:
            mesh, grid = world.mesh(**axes), np.arange(6).reshape(shape)
            assert list(mesh) == list(axes)
            for axis, name in enumerate(axes):
                line = list(np.unravel_index(world.rank, shape))
                line[axis] = slice(None)
                check(mesh[name], grid[tuple(line)].tolist(), world.rank)

    layout.run(job, 6)


def test_bad_members_and_meshes_are_refused():
    def job(world):
        rank = world.rank
        for members in ([], [1 - rank], [rank, rank], [rank, 2], [rank, -1]):
            with pytest.raises(ValueError):
                world.subgroup(members)
        for members in (rank, None, [float(rank)], "01", [False, True]):
            with pytest.raises(TypeError):
                world.subgroup(members)
        for axes in ({}, {"a": 3}, {"a": -1, "b": -1}, {"a": -2, "b": -1}, {"a": 0, "b": -1}):
            with pytest.raises(ValueError, match="mesh"):
                world.mesh(**axes)
        with pytest.raises(TypeError):
            world.mesh(a=2.0)
        return world.mesh(a=2)["a"].all_reduce(1)

    assert SHM.run(job, 2) == [2, 2]


def test_stats_count_calls_and_bytes(layout):
    def job(world):
        assert world.stats()["calls"] == {}
        group = world.subgroup([1, 0])
        for _ in range(3):
            group.all_reduce(np.ones(100))
        group.all_reduce(np.ones(1), async_op=True).wait()
        group.all_reduce_many([np.ones(2), np.ones(3, "i1")])
        group.barrier()
        with pytest.raises(TypeError):
            group.scan("refused")
        calls = {name: (s["calls"], s["bytes"]) for name, s in group.stats()["calls"].items()}
        assert calls == {"all_reduce": (4, 2408), "all_reduce_many": (1, 19), "barrier": (1, 0)}
        assert world.stats()["calls"] == {}

        traffic = []
        for make in (np.zeros, world.zeros):
            before = world.stats()["peers"][1 - world.rank]
            world.gather(make(100_000))
            after = world.stats()["peers"][1 - world.rank]
            traffic.append([after[key] - before[key] for key in ("bytes_sent", "bytes_received")])
        return traffic

    assert layout.run(job, 2) == [[[0, 800_000]] * 2, [[800_000, 0]] * 2]


def test_stats_name_every_call_and_charge_waiting_to_the_late_rank(layout):
    def job(world):
        for _, call, _ in oracle.array_calls(world, [np.ones(3)] * 3, None):
            call(np.ones(3))
        world.broadcast_object(), world.gather_object(0), world.all_gather_object(0)
        world.scatter_object("abc"), world.split(None)
        names = set(world.stats()["calls"])
        group = world.subgroup([0, 2]) if world.rank != 1 else world.subgroup([1])
        group.all_reduce(1)
        # Rank 2 starts to dawdle only once rank 0 is about to wait.
        if world.rank == 0:
            group.send(0, 1)
        elif world.rank == 2:
            group.recv()
            time.sleep(0.3)
        group.barrier()
        return names, group.stats()

    names, stats = layout.run(job, 3)[0]
    assert len(names) == 17 and all(hasattr(coterie.Group, name) for name in names)
    assert 0.1 < stats["calls"]["barrier"]["wait_time"] < 20
    assert 0.1 < stats["peers"][1]["wait_time"] < 20


def test_stats_give_the_transport_to_each_peer(layout):
    def job(world):
        peers = world.subgroup([3, 2, 1, 0]).stats()["peers"]
        return {peer: each["transport"] for peer, each in peers.items()}

    far, near = "shm" if layout == SHM else "tcp", "tcp" if layout == TCP else "shm"
    assert layout.run(job, 4)[0] == {0: far, 1: near, 2: far}
