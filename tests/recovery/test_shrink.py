"""shrink and agree, among ranks that die, freeze, hang and leave."""

import functools
import os
import random
import signal
import time

import numpy as np
import pytest
from faulting import die, later, stop
from harness import SHM, TCP
from polling import eventually

import coterie
from coterie._recovery import runner


def survivors(outcomes):
    assert not [each.trace for each in outcomes if each.error]
    return [each.value for each in outcomes if each.exitcode is None]


def census(group):
    assert group.all_gather(group.ranks[group.rank]).tolist() == group.ranks
    return group.ranks, group.generation


def part(world, board, doomed):
    """The doomed die once nobody needs them for an earlier call."""
    board.meet("start", world.rank, range(world.size))
    if world.rank in doomed:
        die()


@pytest.mark.parametrize("doomed", [{0}, {1, 3}, {0, 1, 2, 4}])
def test_the_survivors_go_on_in_their_old_order(layout, board, doomed):
    def work(world):
        part(world, board, doomed)
        with pytest.raises(coterie.PeerLostError):
            world.all_reduce(np.ones(3))
        group = world.shrink()
        assert not group.joined and world.generation == 0 and set(world.lost) == doomed
        return census(group)

    left = sorted(set(range(5)) - doomed)
    assert survivors(layout.outcomes(work, 5)) == [(left, 1)] * len(left)


def test_a_group_shrinks_rank_by_rank(layout):
    def work(group):
        while group.size > 1:
            if group.agree(True) and group.rank == 0:
                die()
            group = group.shrink()
        return census(group), repr(group)

    assert survivors(layout.outcomes(work, 4)) == [
        (([3], 3), "<coterie.Group 'world#3': rank 0 of 1>")
    ]


def test_a_sound_group_agrees_and_shrinks_and_stays_sound(layout):
    def work(world):
        world.send(world.rank, (world.rank + 1) % 4, tag=7)
        waiting = world.recv(tag=0, async_op=True)
        verdicts = [world.agree(world.rank != no) for no in range(5)]
        assert census(world.shrink()) == ([0, 1, 2, 3], 1)
        assert world.probe() == ((world.rank - 1) % 4, 7) and waiting.cancel()
        assert world.subgroup([world.rank]).shrink().agree(np.True_)
        return verdicts, world.all_reduce(1), world.lost

    assert layout.run(work, 4) == [([False] * 4 + [True], 4, [])] * 4


def die_at(message, recipients):
    """Die after sending that message of this process to so many ranks."""
    count = iter(range(100))

    def cut_short(send, group, ranks, *rest):
        fatal = next(count) == message
        send(group, ranks[:recipients] if fatal else ranks, *rest)
        if fatal:
            die()

    for name in "post", "conclude":
        setattr(runner.native, name, functools.partial(cut_short, getattr(runner.native, name)))


@pytest.mark.parametrize("seed", range(6))
def test_deaths_at_any_point_of_an_agreement_split_nobody(layout, seed):
    rng = random.Random(seed)
    deaths = {rank: (rng.randrange(7), rng.randrange(5)) for rank in (0, rng.randrange(1, 5))}

    def work(world):
        if world.rank in deaths:
            die_at(*deaths[world.rank])
        return world.agree(world.rank != 0), world.shrink().ranks, world.shrink().ranks

    first, *rest = survivors(layout.outcomes(work, 5))
    assert rest == [first] * len(rest)
    assert set(first[1]) >= set(first[2]) >= set(range(5)) - set(deaths)


def test_a_rank_that_has_decided_may_exit_at_once(layout):
    def work(world):
        verdict = world.agree(True)
        if world.rank < 3:
            os._exit(0)
        return verdict

    assert survivors(layout.outcomes(work, 4)) == [True]


def test_ranks_that_wait_elsewhere_are_fetched(layout, board):
    def work(world):
        pair, trio = world.mesh(a=3, b=2)["b"], world.mesh(a=2, b=3)["b"]
        inner = trio.subgroup([0, 1]) if world.rank in (3, 4) else None
        part(world, board, {5})
        waits = [world.barrier, pair.barrier, lambda: world.recv(1), lambda: trio.agree(True)]
        with pytest.raises(coterie.PeerLostError, match=r"rank (5|2) "):
            [*waits, lambda: inner.barrier()][world.rank]()
        group = world.shrink()
        # Now that all have come, messages wait as before.
        if world.rank == 1:
            time.sleep(0.1)
            world.send(7, 2)
        assert world.rank != 2 or world.recv(1) == 7
        return census(group)

    assert survivors(layout.outcomes(work, 6, timeout=60, limit=30)) == [([0, 1, 2, 3, 4], 1)] * 5


def test_a_rank_that_skips_a_collective_fetches_the_others():
    def work(world):
        if world.rank:
            with pytest.raises(coterie.PeerLostError, match=r"rank 0 .* has gone on to agree"):
                world.all_reduce(1)
        return world.agree(world.rank > 0), census(world.shrink())

    assert SHM.run(work, 3, timeout=60, limit=30) == [(False, ([0, 1, 2], 1))] * 3


def test_shrink_is_a_no_to_ranks_that_are_in_agree(board):
    def work(world):
        part(world, board, {3})
        assert world.rank == 1 or world.agree(True) is False
        return census(world.shrink())

    assert survivors(SHM.outcomes(work, 4)) == [([0, 1, 2], 1)] * 3


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_rank_is_left_out_and_harms_nobody(layout, board, frozen):
    def work(world):
        runner.SILENCE = 1.0
        pids, data = world.all_gather(os.getpid()), world.zeros(1 << 16)
        twin = world.subgroup(range(4))
        board.meet("start", world.rank, range(4))
        if world.rank == frozen:
            data += 1
            call = world.all_reduce(data, out=data, async_op=True)
            board.post("called")
            board.when("woken")
            eventually(lambda: runner.native.is_evicted(world))
            for attempt in (world.barrier, twin.barrier, world.shrink, twin.shrink, world.recv):
                with pytest.raises(coterie.ClosedError, match="have gone on without rank"):
                    attempt()
            eventually(call.done)
            return board.post("done")
        board.when("called")
        stop(pids[frozen])
        group = world.shrink()
        data[:] = 7
        group.barrier()
        if group.rank == 0:
            os.kill(pids[frozen], signal.SIGCONT)
            board.post("woken")
        board.when("done")
        assert (data == 7).all() and world.lost == [frozen]
        return census(group)

    results = layout.run(work, 4, timeout=60)
    assert results.pop(frozen) is None
    assert results == [([rank for rank in range(4) if rank != frozen], 1)] * 3


def test_a_rank_that_wakes_after_all_have_exited_forms_no_group(layout, board):
    def work(world):
        runner.SILENCE = 0.5
        pids = world.all_gather(os.getpid())
        board.meet("start", world.rank, range(4))
        if world.rank == 2:
            board.when("woken")
            eventually(lambda: runner.native.is_evicted(world))
            with pytest.raises(coterie.ClosedError):
                world.shrink(min_size=1)
            return "out"
        stop(pids[2])
        group = world.shrink()
        board.meet("shrunk", world.rank, group.ranks)
        if world.rank == 0 and os.fork() == 0:
            time.sleep(0.2)
            os.kill(pids[2], signal.SIGCONT)
            board.post("woken")
            os._exit(0)
        die()

    assert survivors(layout.outcomes(work, 4)) == ["out"]


def test_a_rank_that_hangs_is_left_out_at_the_timeout(board):
    def work(world):
        if world.rank == 1:
            board.when("agreed")
            with pytest.raises(coterie.ClosedError):
                world.agree(False)
            return None
        board.meet("start", world.rank, [0, 2, 3])
        # The shortest timeout counts, even if it is not the leader's.
        verdict = world.agree(True, timeout=1 if world.rank == 3 else 60)
        with pytest.raises(coterie.PeerLostError, match=r"rank 1 .* was left out"):
            world.barrier()
        group = world.shrink()
        if world.rank == 0:
            board.post("agreed")
        return verdict, census(group)

    together = (True, ([0, 2, 3], 1))
    assert TCP.run(work, 4, timeout=60, limit=30) == [together, None, together, together]


def test_half_is_not_enough_and_a_second_call_takes_up_the_wait(board):
    def work(world):
        if world.rank < 2:
            with pytest.raises(coterie.DeadlineError, match="more than half") as caught:
                world.shrink(timeout=0.1)
            assert caught.value.ranks == [2, 3]
            with pytest.raises(coterie.CoterieError, match="Call shrink again"):
                world.agree(True)
        board.meet("again", world.rank, range(4))
        time.sleep(0.3 * (world.rank == 3))  # The timeout that has passed is not held against it.
        return census(world.shrink())

    assert SHM.run(work, 4) == [([0, 1, 2, 3], 1)] * 4


def test_a_shrink_first_completes_an_agree_that_gave_up(board):
    def work(world):
        if world.rank == 0:
            with pytest.raises(coterie.DeadlineError):
                world.agree(True, timeout=0)
        board.meet("again", world.rank, range(2))
        assert world.rank == 0 or world.agree(True)
        return census(world.shrink())

    assert SHM.run(work, 2) == [([0, 1], 1)] * 2


def test_min_size_replaces_the_majority(board):
    def work(world):
        part(world, board, {4})
        if world.rank >= 2:
            board.when("shrunk")
            with pytest.raises(coterie.ClosedError):
                world.shrink()
            return None
        with pytest.raises(coterie.PeerLostError, match="min_size is 5") as caught:
            world.shrink(min_size=5)
        assert caught.value.ranks == [4]
        board.meet("again", world.rank, range(2))
        result = census(world.shrink(min_size=2, timeout=1))
        if world.rank == 0:
            board.post("shrunk")
        return result

    assert survivors(SHM.outcomes(work, 5)) == [([0, 1], 1)] * 2 + [None] * 2


def test_ctrl_c_an_abort_and_bad_arguments(board):
    def work(world):
        for call, error in [
            (lambda: world.shrink(min_size=0), ValueError),
            (lambda: world.shrink(min_size=3), ValueError),
            (lambda: world.shrink(min_size=1.5), TypeError),
            (lambda: world.shrink(timeout=-1), ValueError),
            (lambda: world.agree("yes"), TypeError),
        ]:
            with pytest.raises(error):
                call()
        if world.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            later(0.1, os.kill, os.getpid(), signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                world.agree(True)
        board.meet("interrupted", world.rank, range(2))
        assert world.agree(True)
        board.meet("agreed", world.rank, range(2))
        if world.rank == 1:
            world.abort("enough")
        with pytest.raises(coterie.ClosedError, match="enough"):
            world.shrink()
        world.close()
        with pytest.raises(coterie.ClosedError):
            world.agree(True)

    SHM.run(work, 2)
