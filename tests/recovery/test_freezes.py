"""Ranks and replacements that freeze while a launcher's job recovers."""

import time

import pytest

import coterie
from coterie._launch import restarts

# Rank 2 is killed. Then `victim` freezes, once, as it calls the function that `place` names.
ELASTIC = """
from coterie._recovery import runner, join_listener

runner.SILENCE = join_listener.RENDEZVOUS_TIME = 1.0
who = "newcomer" if os.environ["_COTERIE_NEWCOMER"] else os.environ["RANK"]
owner, name = {place}
original = getattr(owner, name)

def freeze_first(*args, **options):
    if who == {victim!r} and not os.path.getsize(f"{{__file__}}.said"):
        say([])
        os.kill(os.getpid(), signal.SIGSTOP)
    return original(*args, **options)

def step(group, state):
    if group.generation == 0 and group.agree(True) and group.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return group.all_reduce(1) == 4

setattr(owner, name, freeze_first)
world = coterie.init()
world._timeout = {timeout}
say(sorted(coterie.elastic(world, None, step, {{}}).ranks))
"""


@pytest.mark.parametrize(
    ("victim", "place", "least", "timeout"),
    [
        ("newcomer", "coterie, 'init'", 4, 60),
        pytest.param(
            "newcomer", "join_listener.Ticket, 'rank_info'", 2, 60, marks=pytest.mark.slow
        ),
        pytest.param(
            "0", "join_listener.JoinListener, 'requested_numbers'", 2, 1, marks=pytest.mark.slow
        ),
    ],
)
def test_the_job_becomes_whole_again(run, victim, place, least, timeout):
    source = ELASTIC.format(victim=victim, place=place, timeout=timeout)
    status, said, _, log = run(source, 4, "--max-restarts", 2, "--min-ranks", least)
    assert (status, said) == (0, [[[]], *[[[0, 1, 2, 3]]] * 4]), log


def test_a_replacement_that_never_comes_is_named(run):
    source = """
        time.sleep(60 * bool(os.environ["_COTERIE_NEWCOMER"]))
        world = coterie.init()
        if world.agree(True) and world.rank == 1:
            os._exit(1)
        world.shrink().grow(timeout=0.1)
        """
    status, _, lines, log = run(source, 2, "--max-restarts", 1)
    assert status == 1 and "No replacement for rank 1 got in" in lines, log


def test_a_replacement_that_hangs_on_its_way_in_does_not_keep_the_job_from_ending(run):
    source = """
        from coterie._recovery import join_listener, growth
        join_listener.RENDEZVOUS_TIME = 0.5
        if os.environ["_COTERIE_NEWCOMER"]:
            growth.start_world = lambda *_: (say("hangs"), time.sleep(600))
        world = coterie.init()
        if world.agree(True) and world.rank == 1:
            os._exit(1)
        group = world.shrink()
        while not os.path.getsize(f"{__file__}.said"):
            assert group.grow() is group
        """
    assert run(source, 2, "--max-restarts", 1, "--min-ranks", 1)[:2] == (0, [["hangs"]])


def test_nor_does_one_that_freezes_in_a_grow_that_loses_a_member(run):
    source = """
        from coterie._recovery import growth, notify
        set_in_world, start = notify.set_in_world, growth.start_world
        if os.environ["_COTERIE_NEWCOMER"]:
            def freeze(in_world):
                set_in_world(in_world)
                if in_world:
                    pathlib.Path("in_world").touch()
                    os.kill(os.getpid(), signal.SIGSTOP)
            notify.set_in_world = freeze
        elif os.environ["RANK"] == "1":
            growth.start_world = lambda *args: (start(*args), await_file("in_world"), os._exit(1))
        os.chdir(os.path.dirname(__file__))
        world = coterie.init()
        if world.agree(True) and world.rank == 2:
            os._exit(1)
        try:
            world.shrink().grow(min_size=3)
        except coterie.PeerLostError as error:
            say(error.ranks)
        """
    status, said, _, log = run(source, 3, "--max-restarts", 1, "--min-ranks", 1)
    assert (status, said) == (0, [[[1]]]), log


def test_a_frozen_rank_that_nobody_can_leave_out_is_woken(run):
    source = """
        group = coterie.init()
        if not group.joined:
            if group.agree(True) and group.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            group = group.shrink(timeout=None if group.rank else 0.1).grow()
        say(group.ranks)
        """
    status, said, lines, log = run(source, 2, "--max-restarts", 1)
    assert (status, said) == (0, [[[1, 0]]] * 2), log
    assert "DeadlineError: shrink" in lines


def hang_rank_1(world):
    if world.agree(True) and world.rank == 1:
        time.sleep(600)
    world.barrier(timeout=0.1)


@pytest.mark.parametrize("allowance", [{"max_restarts": 1}, {"min_ranks": 1}])
def test_a_hung_rank_that_nobody_can_leave_out_fails_the_job(monkeypatch, allowance):
    monkeypatch.setattr(restarts, "LAST_CHANCE_SECONDS", 0.1)
    with pytest.raises(coterie.RankError, match=r"rank 0 .*timed out after 0.1 s: rank 1"):
        coterie.spawn(hang_rank_1, 2, **allowance)
