import contextlib
import os
import pathlib
import signal
import threading
import time

import numpy as np
import pytest
from polling import LONG, eventually

import coterie


def placement_states(ray):
    return {group["state"] for group in ray.util.placement_group_table().values()}


def start_actors(ray, *nodes):
    @ray.remote(num_cpus=0)
    class Worker:
        def gather(self):
            world = coterie.world()
            return world.rank, world.all_gather(os.getpid()).tolist()

        def call(self, fn):
            return fn()

    return [Worker.options(resources={node: 0.1}).remote() for node in nodes]


def gathered(ray, actors):
    ranks, pids = zip(*ray.get([actor.gather.remote() for actor in actors]), strict=True)
    assert ranks == tuple(range(len(actors)))
    assert all(each == pids[0] for each in pids)
    return pids[0]


def test_spawn_across_nodes_with_a_token_that_shows_nowhere(ray):
    class Point:
        pass

    def work(world, x):
        assert coterie.world() is coterie.init() is world
        total = world.all_reduce(x)
        world.close()
        assert coterie.init().all_reduce(1) == 2
        token = coterie._world._assigned[1]
        logs = list(pathlib.Path.home().rglob("logs/*"))
        assert logs
        for file in [*pathlib.Path("/proc").glob("*/cmdline"), *logs]:
            with contextlib.suppress(OSError):
                assert token.encode() not in file.read_bytes()
        context = ray.get_runtime_context()
        return world.rank, total, context.get_node_id(), context.get_assigned_resources(), Point()

    results = coterie.spawn(work, 2, (np.arange(3),), engine="ray", resources={"CPU": 5})
    ranks, totals, nodes, assigned, points = zip(*results, strict=True)
    assert ranks == (0, 1)
    np.testing.assert_array_equal(totals, [[0, 2, 4]] * 2)
    assert len(set(nodes)) == 2
    assert assigned == ({"CPU": 5}, {"CPU": 5})
    assert type(points[0]) is Point
    assert placement_states(ray) == {"REMOVED"}
    assert not (pathlib.Path.home() / ".coterie").exists()


@pytest.mark.parametrize(
    ("fail", "cause", "words"),
    [
        (lambda: {}["label"], KeyError, "rank 1 raised KeyError: 'label'"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), Exception, "rank 1 died"),
    ],
    ids=["raises", "is killed"],
)
def test_spawn_names_the_cause_and_leaves_nothing(ray, tmp_path, fail, cause, words):
    def work(world):
        (tmp_path / str(os.getpid())).touch()
        world.barrier()
        return fail() if world.rank == 1 else world.barrier()

    with pytest.raises(coterie.RankError, match=words) as caught:
        coterie.spawn(work, 2, engine="ray", resources={"first": 1})
    assert caught.value.rank == 1
    assert isinstance(caught.value.__cause__, cause)
    assert placement_states(ray) == {"REMOVED"}
    eventually(
        lambda: not any(os.path.exists(f"/proc/{pid}") for pid in os.listdir(tmp_path)), LONG
    )


def test_ctrl_c_stops_spawn(ray, tmp_path):
    sent = []

    def interrupt():
        eventually((tmp_path / "running").exists, LONG)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    def work(world):
        (tmp_path / "running").touch()
        time.sleep(60)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        coterie.spawn(work, 1, engine="ray")
    assert time.monotonic() - sent[0] < 1
    assert placement_states(ray) == {"REMOVED"}


@pytest.mark.parametrize(
    ("size", "resources", "words"),
    [
        (2, {"TPU": 1}, "room for 0 of 2 ranks with 1 CPU and 1 TPU each"),
        (17, None, "room for 16 of 17 ranks"),
        (3, {"CPU": 5}, "room for 2 of 3 ranks"),
        (1, {"first": 1, "second": 1}, "room for 0 of 1 ranks"),
    ],
)
def test_resources_that_the_cluster_lacks(ray, size, resources, words):
    with pytest.raises(coterie.CoterieError, match=words):
        coterie.spawn(print, size, engine="ray", resources=resources)


def test_resources_that_others_hold(ray):
    held = ray.util.placement_group([{"second": 8}])
    try:
        assert held.wait(30)
        with pytest.raises(coterie.DeadlineError, match="did not place 1 ranks with 1 CPU and 1 s"):
            coterie.spawn(print, 1, engine="ray", resources={"second": 1}, timeout=1)
    finally:
        ray.util.remove_placement_group(held)
    assert placement_states(ray) == {"REMOVED"}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"engine": "ray", "resources": ["GPU"]}, TypeError),
        ({"engine": "ray", "resources": {"GPU": "1"}}, TypeError),
        ({"engine": "ray", "resources": {"GPU": -1}}, ValueError),
        ({"engine": "ray", "resources": {"CPU": 0}}, ValueError),
        ({"resources": {"CPU": 1}}, ValueError),
    ],
)
def test_bad_resources(ray, options, error):
    with pytest.raises(error, match="resources"):
        coterie.spawn(print, 1, **options)


def test_join_actors_then_the_survivors(ray):
    a, b, c = actors = start_actors(ray, "first", "first", "second")
    pids = ray.get([actor.call.remote(os.getpid) for actor in actors])
    coterie.join_actors(actors)
    assert gathered(ray, actors) == pids

    ray.kill(c)
    with pytest.raises(coterie.PeerLostError) as caught:
        ray.get([a.gather.remote(), b.gather.remote()])
    assert caught.value.cause.ranks == [2]
    with pytest.raises(coterie.PeerLostError, match="actor for rank 2 died"):
        coterie.join_actors(actors)

    coterie.join_actors([b, a], transport="tcp")
    assert gathered(ray, [b, a]) == [pids[1], pids[0]]
    way = a.call.remote(lambda: coterie.world()._directory.transport_to(0))
    assert ray.get(way) == "tcp"

    with pytest.raises(ValueError, match=r"actors\[0\] and actors\[2\] are the same"):
        coterie.join_actors([a, b, a])
    with pytest.raises(TypeError, match=r"actors\[1\] is a str"):
        coterie.join_actors([a, "b"])

    b.call.remote(lambda: time.sleep(60))
    with pytest.raises(coterie.DeadlineError, match="busy") as caught:
        coterie.join_actors([a, b], timeout=1)
    assert caught.value.ranks == [1]
    for actor in actors:
        ray.kill(actor)


def test_spawn_names_a_frozen_rank_and_waits_for_a_busy_one(ray, tmp_path):
    def work(world):
        if world.rank == 0:
            time.sleep(4)
            (tmp_path / "finished").touch()
        else:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)

    with pytest.raises(coterie.RankError, match="rank 1 was frozen for 2 s") as caught:
        coterie.spawn(work, 2, engine="ray", timeout=2, resources={"CPU": 5})
    assert caught.value.rank == 1 and (tmp_path / "finished").exists()
    eventually(lambda: not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}"), LONG)


@pytest.mark.slow
def test_a_frozen_rank_is_replaced(ray):
    def work(group):
        if not group.joined:
            if group.agree(True) and group.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            group = group.shrink(timeout=60).grow()
        return group.rank, group.joined

    results = coterie.spawn(work, 2, engine="ray", timeout=3, max_restarts=1)
    assert results == [(0, False), (1, True)]


def test_join_actors_names_a_frozen_actor(ray, monkeypatch, caplog):
    actors = start_actors(ray, "first", "first")
    coterie.join_actors(actors)
    _, pid = gathered(ray, actors)
    monkeypatch.setattr("coterie._launch.actors.WARN_AFTER", 0.5)
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(coterie.DeadlineError, match="frozen") as caught:
            coterie.join_actors(actors, timeout=1)
    finally:
        os.kill(pid, signal.SIGKILL)
        ray.kill(actors[0])
    assert caught.value.ranks == [1] and "for the Ray actor for rank 1" in caplog.text
