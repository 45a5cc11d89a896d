"""`coterie run` and `spawn`, when they may replace ranks or go on without them."""

import os
import signal

import pytest
from ray_cluster import ray  # noqa: F401

import coterie


def test_a_killed_and_a_frozen_rank_are_replaced_and_the_others_are_not(run):
    status, said, lines, log = run(
        """
        from coterie._recovery import runner
        runner.SILENCE = 1.0
        group = coterie.init()
        for generation, rank, number in [(0, 0, signal.SIGKILL), (2, 1, signal.SIGSTOP)]:
            if group.generation == generation:
                if group.agree(True) and group.rank == rank:
                    os.kill(os.getpid(), number)
                group = group.shrink().grow()
        say(group.rank, int(os.environ["RANK"]), group.ranks, coterie.world().generation)
        """,
        *(3, "--max-restarts", 2),
    )
    assert status == 0, log
    assert said == [[0, 1, [1, 0, 2], 0], [1, 0, [1, 0, 2], 2], [2, 2, [1, 0, 2], 4]]
    assert "was killed by SIGKILL. Replacing it; restarts left: 1" in lines


FAIL_IN_TURN = """
group = coterie.init()
for _ in range(2):
    if group.agree(True) and group.rank == 0:
        raise KeyError(group.generation)
    group = group.shrink()
say(group.ranks)
"""


@pytest.mark.slow
def test_the_job_goes_on_with_min_ranks_and_no_fewer(run):
    status, said, lines, log = run(FAIL_IN_TURN, 3, "--min-ranks", 1)
    assert (status, said) == (0, [[[2]]]), log
    assert "KeyError: 0. Going on with" in lines  # Under load, both may have exited by then.

    status, _, lines, log = run(FAIL_IN_TURN + "time.sleep(60)", 3, "--min-ranks", 2)
    assert status == 1, log
    assert ": KeyError: 1\ncoterie: stopped rank" in lines


@pytest.mark.slow
def test_a_replacement_may_take_longer_to_start_than_a_call_may(run):
    source = """
        time.sleep(7 * bool(os.environ["_COTERIE_NEWCOMER"]))
        group = coterie.init(timeout=5)
        if not group.joined:
            if group.agree(True) and group.rank == 0:
                os._exit(1)
            group = group.shrink().grow()
        say(group.ranks)
        """
    assert run(source, 2, "--max-restarts", 1)[:2] == (0, [[[1, 0]]] * 2)


def test_a_job_that_ends_dismisses_those_who_wait(run):
    status, said, _, log = run(FAIL_IN_TURN, 3, "--max-restarts", 2)
    assert (status, said) == (0, [[[2]]]), log


def test_a_program_that_does_not_recover_fails_for_its_first_cause(run):
    source = """
        world = coterie.init()
        if world.rank == 1:
            os._exit(7)
        world.barrier()
        """
    status, _, lines, log = run(source, 2, "--max-restarts", 5)
    assert status == 7, log
    assert lines.splitlines()[-2].endswith("exited with status 7")


def test_a_failure_that_the_others_never_noticed_fails_the_job(run):
    source = "sys.exit(3 * coterie.init().rank)"
    assert run(source, 2, "--max-restarts", 1)[0] == 3


def test_a_rank_that_fails_before_init_is_simply_started_again(run):
    source = """
        if os.environ["RANK"] == "0" and not os.path.exists(f"{__file__}.tried"):
            pathlib.Path(f"{__file__}.tried").touch()
            sys.exit(1)
        world = coterie.init()
        say(world.generation, world.joined, world.all_reduce(1))
        """
    assert run(source, 2, "--max-restarts", 1)[:2] == (0, [[0, False, 2]] * 2)


def test_bad_numbers_are_refused(run):
    assert run("", 2, "--min-ranks", 3)[0] == 2
    for options in ({"min_ranks": 3}, {"min_ranks": 0}, {"max_restarts": -1}):
        with pytest.raises(ValueError, match="must be"):
            coterie.spawn(print, 2, **options)
    with pytest.raises(TypeError, match="max_restarts must be an integer"):
        coterie.spawn(print, 2, max_restarts=1.5)


def spawn_with_failures(**options):
    """Rank 0 is killed and replaced. Then the next rank 0 raises, with no restart left."""

    def work(group):
        if group.generation == 0:
            if group.agree(True) and group.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            group = group.shrink().grow(min_size=3)
        if group.agree(True) and group.rank == 0:
            raise KeyError("second")
        group = group.shrink()
        return group.rank, group.ranks, group.all_reduce(1)

    results = coterie.spawn(work, 3, max_restarts=1, min_ranks=2, timeout=60, **options)
    assert results == [(1, [2, 0], 2), (0, [2, 0], 2)]
    with pytest.raises(coterie.RankError, match=r"rank 1 .*KeyError: 'second'"):
        coterie.spawn(work, 3, max_restarts=1, timeout=60, **options)


def test_spawn_outlasts_failures():
    spawn_with_failures()


@pytest.mark.slow
def test_spawn_outlasts_failures_on_ray(ray):  # noqa: F811
    spawn_with_failures(engine="ray", resources={"CPU": 4})  # They take both nodes.
    spawn_with_failures(engine="ray", resources={"first": 1})
