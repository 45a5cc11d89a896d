"""A frozen worker is an error, and a busy one a warning."""

import ctypes
import itertools
import os

import pytest
from faulting import is_alive, stop
from harness import SHM
from polling import LONG, eventually

import coterie
from coterie.iter import ParallelIteratorWorker, ShardError, _watchdog, from_actors, from_iterators


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("COTERIE_TIMEOUT", "0.2")


def pids():
    return itertools.repeat(os.getpid())


def test_a_frozen_worker_is_named_while_another_goes_on(engine, impatient):
    it = engine.from_iterators([pids, pids])
    _, pid = it.take(2)
    items = it.gather_async()
    next(items)
    stop(pid)
    with pytest.raises(coterie.DeadlineError, match=f"shard 1 is frozen: .*pid {pid}") as caught:
        for _ in items:
            pass
    assert caught.value.shard == 1 and is_alive(pid)
    items.close()
    eventually(lambda: not is_alive(pid), LONG)


def test_a_frozen_worker_is_named_by_for_shards_and_behind_a_repartition(engine, impatient):
    items = engine.from_iterators([pids]).repartition(1).gather_async()
    stop(pid := next(items))
    with pytest.raises(ShardError, match=f"shard 0 is frozen: .*pid {pid}"):
        items.for_shards(id)
    with pytest.raises(ShardError, match=f"shard 0, before repartition, is frozen: .*pid {pid}"):
        for _ in items:
            pass


def test_a_frozen_custom_actor_is_named(ray, impatient):
    actor = ray.remote(num_cpus=0)(type("Own", (ParallelIteratorWorker,), {})).remote(pids, False)
    items = from_actors([actor]).gather_sync()
    stop(next(items))
    with pytest.raises(ShardError, match="shard 0 is frozen"):
        next(items)
    ray.kill(actor)


def test_a_busy_worker_gets_one_warning_even_if_it_holds_the_gil(
    engine, impatient, monkeypatch, caplog
):
    it = engine.from_range(2, 1).for_each(lambda n: ctypes.PyDLL(None).usleep(700_000 * n) or n)
    items = it.gather_sync()
    assert next(items) == 0
    monkeypatch.setattr(_watchdog, "WARN_AFTER", 0.1)
    assert next(items) == 1
    (warning,) = (record.message for record in caplog.records if record.name == "coterie")
    assert "for shard 0, whose worker (" in warning


def test_for_rank_has_the_timeout_of_its_group():
    def read(world):
        items = from_iterators([pids]).for_rank(world)
        stop(next(items))
        with pytest.raises(ShardError, match=r"shard 0 is frozen: .* for 0\.5 s"):
            for _ in items:
                pass

    SHM.run(read, 1, timeout=0.5)
