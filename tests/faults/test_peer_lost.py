"""Every rank that needs a lost one hears of it within a second, and no other rank does."""

import math
import os
import time

import numpy as np
import pytest
from faulting import COLLECTIVES, die, later, others, twin
from polling import eventually

from coterie import PeerLostError


def fail():
    raise RuntimeError("the disk is full")


ENDINGS = {"killed": die, "raises": fail, "returns": lambda: None, "exits": lambda: os._exit(0)}


def survivors_of(layout, ranks, size, *victims):
    outcomes = layout.outcomes(ranks, size)
    for rank, outcome in enumerate(outcomes):
        assert rank in victims or (outcome.error, outcome.exitcode) == (None, None), outcome.trace
    return [outcome.value for rank, outcome in enumerate(outcomes) if rank not in victims]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_that_ended_is_named_with_its_last_words(layout, board, ending):
    victim = {"killed": 0, "raises": 1, "returns": 2, "exits": 3}[ending]

    def ranks(world):
        pids = world.all_gather(os.getpid())
        if world.rank == victim:
            board.last("waiting", others(world, victim))
            board.post("end")
            return ENDINGS[ending]()
        board.post(f"waiting.{world.rank}")
        with pytest.raises(PeerLostError) as caught:
            world.barrier(timeout=math.inf)
        error = caught.value
        assert (error.ranks, error.pid) == ([victim], pids[victim]) and error.host
        assert f"rank {victim} (pid {pids[victim]}" in str(error)
        assert error.last_error == (
            "RuntimeError: the disk is full" if ending == "raises" else None
        )
        assert world.lost == [victim]
        assert board.since("end") < 1
        board.meet("done", world.rank, others(world, victim))

    survivors_of(layout, ranks, 4, victim)


def test_every_collective_names_a_killed_rank(layout, board):
    def ranks(world):
        calls = [(call, twin(world)) for call in COLLECTIVES.values()]
        if world.rank == 1:
            board.last("waiting", [0, 2])
            board.post("end")
            die()
        works = [call(group, async_op=True) for call, group in calls]
        board.post(f"waiting.{world.rank}")
        for work in works:
            with pytest.raises(PeerLostError) as caught:
                work.wait()
            assert caught.value.ranks == [1]
        assert board.since("end") < 1
        board.meet("done", world.rank, [0, 2])

    survivors_of(layout, ranks, 3, 1)


def test_survivors_that_leave_at_once_are_not_blamed(layout, board):
    def ranks(world):
        for turn in range(10**9):
            if turn == 20 and world.rank == 3:
                board.post("end")
                die()
            world.all_reduce(np.ones(4))

    outcomes = layout.outcomes(ranks, 6)
    errors = [outcome.error for rank, outcome in enumerate(outcomes) if rank != 3]
    assert [(type(error), error.ranks) for error in errors] == [(PeerLostError, [3])] * 5


@pytest.mark.parametrize("name", ["all_reduce", "shared", "broadcast", "all_to_all"])
def test_a_rank_killed_in_the_middle_of_a_transfer(layout, board, name):
    def ranks(world):
        x = world.zeros(600_000) if name == "shared" else np.zeros(600_000)
        call = getattr(world, name, world.all_reduce)
        call(x, out=x)
        if world.rank == 1:
            later(0.05, lambda: (board.post("end"), die()))
        with pytest.raises(PeerLostError) as caught:
            while True:
                call(x, out=x)
        assert board.since("end") < 1
        return caught.value.ranks

    assert survivors_of(layout, ranks, 3, 1) == [[1], [1]]


@pytest.mark.parametrize("ending", ["killed", "raises", "closes"])
def test_a_slow_rank_neither_delays_the_news_nor_gets_the_blame(layout, board, ending):
    slow, victim = 1, 4

    def ranks(world):
        group = twin(world)
        if world.rank == victim:
            board.last("waiting", others(world, slow, victim))
            time.sleep(0.05)
            board.post("end")
            if ending != "closes":
                with group:
                    ENDINGS[ending]()
            group.close()
            return board.last("failed", others(world, victim))
        if world.rank == slow:
            board.last("failed", others(world, slow, victim))
        board.post(f"waiting.{world.rank}")
        with pytest.raises(PeerLostError) as caught:
            group.all_reduce(np.ones(4))
        assert world.rank == slow or board.since("end") < 1
        board.post(f"failed.{world.rank}")
        return caught.value.ranks

    assert survivors_of(layout, ranks, 6, victim) == [[victim]] * 5


@pytest.mark.parametrize("ending", ["killed", "returns"])
def test_a_call_that_the_lost_rank_had_completed_still_succeeds(layout, board, ending):
    def ranks(world):
        # Rank 2's part is small. The others have most of theirs left when it has gone.
        x = np.full(1 if world.rank == 2 else 1_000_000, world.rank)
        result = world.gather(x)
        if world.rank == 2:
            return ENDINGS[ending]()
        if world.rank == 0:
            assert (len(result), result.sum()) == (3_000_001, 4_000_002)
        with pytest.raises(PeerLostError, match="call 2 ") as caught:
            world.barrier()
        return caught.value.ranks

    assert survivors_of(layout, ranks, 4, 2) == [[2]] * 3


def test_the_living_go_on_without_the_dead(layout, board):
    def ranks(world):
        early = world.subgroup([1, 2]) if world.rank in (1, 2) else None
        world.barrier()
        if world.rank in (0, 3):
            die()
        eventually(lambda: world.lost == [0, 3])
        with pytest.raises(PeerLostError) as caught:
            world.barrier()
        assert caught.value.ranks == [0, 3]
        living = others(world, *world.lost)
        survivors = world.subgroup(living)
        assert survivors.all_gather(world.rank).tolist() == living
        assert early is None or (early.all_reduce(1), early.lost) == (2, [])
        world.send(np.full(20_000, world.rank), living[survivors.rank - 1], async_op=True)
        assert world.recv(src := living[(survivors.rank + 1) % 3])[-1] == src
        survivors.barrier()

    survivors_of(layout, ranks, 5, 0, 3)


def test_ranks_are_numbered_as_in_the_group_that_raises(layout):
    def ranks(world):
        # Left open, it would end with the process, and the other survivor would count a death.
        with world.subgroup([2, 0, 1]) as group:
            if world.rank == 2:
                die()
            with pytest.raises(PeerLostError) as caught:
                group.barrier()
            return caught.value.ranks, group.lost

    assert survivors_of(layout, ranks, 3, 2) == [([0], [0])] * 2


def test_a_rank_that_raises_with_calls_pending_does_not_keep_the_others_waiting(layout, board):
    def ranks(world):
        if world.rank == 1:
            world.send(np.ones(100_000), 0, async_op=True)
            board.post("end")
            fail()
        with pytest.raises(PeerLostError, match="the disk is full"):
            world.barrier()
        assert board.since("end") < 1

    survivors_of(layout, ranks, 2, 1)


def test_the_first_cause_is_described_before_those_that_it_brought_down(layout, board):
    def ranks(world):
        pids = world.all_gather(os.getpid())
        if world.rank == 2:
            die()
        if world.rank == 1:
            world.recv(2)
        eventually(lambda: world.lost == [1, 2])
        with pytest.raises(PeerLostError) as caught:
            world.barrier()
        assert (caught.value.ranks, caught.value.pid) == ([1, 2], pids[2])

    survivors_of(layout, ranks, 3, 1, 2)
