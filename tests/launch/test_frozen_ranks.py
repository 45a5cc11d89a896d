"""A launcher names the frozen rank that only it waits for, and is patient with a busy one."""

import atexit
import os
import re
import signal
import threading
import time

import pytest

import coterie
from coterie._launch import local, watchdog


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


class FreezesRank1:
    def __reduce__(self):
        return exec, ("import os; os.environ['RANK'] == '1' and os.kill(os.getpid(), 19)",)


@pytest.mark.parametrize(
    ("fn", "argument", "when"),
    [
        (lambda world, _: None, FreezesRank1(), "while starting"),
        (lambda world, _: world.rank and freeze(), None, "before its function returned"),
        (lambda world, _: world.rank and atexit.register(freeze) and 0, None, "after its function"),
    ],
    ids=["loading", "working", "exiting"],
)
def test_spawn_names_a_frozen_rank(fn, argument, when):
    with pytest.raises(coterie.RankError, match=f"rank 1 .* frozen for 1 s .* {when}") as caught:
        coterie.spawn(fn, 2, (argument,), timeout=1)
    assert caught.value.rank == 1


def test_spawn_goes_on_without_it_if_it_may():
    assert coterie.spawn(lambda w: w.rank and freeze(), 2, timeout=1, min_ranks=1) == [0]


def test_a_busy_rank_gets_one_warning_and_may_finish_its_threads(monkeypatch, caplog, tmp_path):
    def work(world):
        if world.rank == 1:
            os.kill(os.getppid(), signal.SIGSTOP)  # The reaper.
            time.sleep(1.5)
            threading.Timer(0.3, (tmp_path / "saved").touch).start()
        return world.rank

    monkeypatch.setattr(watchdog, "WARN_AFTER", 0.2)
    assert coterie.spawn(work, 2, timeout=1) == [0, 1]
    assert (tmp_path / "saved").exists()
    assert caplog.text.count("for rank 1: still running") == 1


def test_a_thread_that_never_ends_is_not_killed_in_silence(monkeypatch):
    monkeypatch.setattr(local, "_EXIT_SECONDS", 0)
    with pytest.raises(coterie.DeadlineError, match=r"rank 0 returned .* did not exit"):
        coterie.spawn(lambda world: threading.Timer(600, int).start(), 1, timeout=0.2)


@pytest.mark.parametrize(
    ("start", "setting"), [("import coterie; coterie.init(timeout=2)", "600"), ("", "2")]
)
def test_run_names_a_frozen_rank(run, start, setting):
    source = f"""
        {start}
        if os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    job = run(source, 1, env=os.environ | {"COTERIE_TIMEOUT": setting})
    assert job.returncode == 137
    assert re.fullmatch(r"coterie: rank 0 \(pid \d+\) was frozen for 2 s .*\n", job.stderr)


COORDINATOR = """
    import coterie

    world = coterie.init()
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    elif world.rank > 0:
        time.sleep({work})
        world.send_object(world.rank**2, 0)
    else:
        results, pending = {{}}, set(range(1, world.size))
        while pending:
            try:
                result, worker = world.recv_object(return_source=True)
                results[worker] = result
                pending.discard(worker)
            except coterie.PeerLostError as error:
                pending.difference_update(error.ranks)
        print(sorted(results.items()))
"""


def test_a_coordinator_outlives_a_worker_with_the_option_that_the_launcher_mentions(run):
    job = run(COORDINATOR.format(work=60), 4)
    assert job.returncode == 137 and "--min-ranks" in job.stderr
    job = run(COORDINATOR.format(work=0), 4, ["--min-ranks", "1"])
    assert (job.returncode, job.stdout) == (0, "[0] [(1, 1), (3, 9)]\n")
