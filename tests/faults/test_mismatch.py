"""Ranks that make different calls all get a MismatchError, and soon."""

import time

import numpy as np
import pytest
from faulting import COLLECTIVES, others, twin

from coterie import MismatchError


def reducing(x, op="sum"):
    return lambda group, **options: group.all_reduce(x, op, **options)


def calling(name, x, **arguments):
    return lambda group, **options: getattr(group, name)(x, **arguments, **options)


def differences():
    """What most ranks call, what the odd one calls, and the words that tell the two apart."""
    four, six = np.ones(4, np.float32), np.ones(6, np.float32)
    yield reducing(four), reducing(six), "float32[4]", "float32[6]"
    yield reducing(four), reducing(np.ones(0, np.float32)), "float32[4]", "float32[0]"
    yield reducing(six.reshape(2, 3)), reducing(six.reshape(3, 2)), "[2, 3]", "[3, 2]"
    yield reducing(four), reducing(four.astype(np.int32)), "float32", "int32"
    yield reducing(four), reducing(four, "max"), "op=sum", "op=max"
    yield reducing(four), reducing(np.ones(150_000, np.float32)), "[4]", "[150000]"
    yield reducing(np.ones(150_000, np.float32)), reducing(four), "[150000]", "[4]"
    for name in ("reduce", "gather", "scatter", "broadcast"):
        yield calling(name, six, root=0), calling(name, six, root=1), "root=0", "root=1"
    for name in ("reduce", "scan", "reduce_scatter", "all_gather", "gather", "all_to_all"):
        yield calling(name, six), calling(name, six.astype(np.int32)), "float32", "int32"
    yield calling("broadcast", four), calling("broadcast", six), "[4]", "[6]"
    yield calling("all_gather", np.ones((1, 2))), calling("all_gather", np.ones((1, 3))), "2", "3"
    yield calling("shift", four, by=1), calling("shift", four, by=2), "by=1", "by=2"
    yield calling("scan", four), calling("scan", four, exclusive=True), "scan", "exclusive"
    many = [calling("all_reduce_many", xs) for xs in ([four, six], [six, four])]
    yield *many, "all_reduce_many", "all_reduce_many"


def mismatch(world, call):
    """Every rank's error from a new group, which it got within a second of the last one's call."""
    with twin(world) as group:
        began = time.monotonic()
        with pytest.raises(MismatchError) as caught:
            call(group)
        ended = time.monotonic()
        assert ended - world.all_reduce(began, "max") < 1
    assert len(caught.value.calls) >= 2
    return caught.value


def test_arguments_that_differ(layout):
    def ranks(world):
        for case, (usual, odd, usual_words, odd_words) in enumerate(differences()):
            culprit = 1 + case % (world.size - 1)
            error = mismatch(world, odd if world.rank == culprit else usual)
            assert odd_words in error.calls[culprit], str(error)
            for rank in set(error.ranks) - {culprit}:
                assert usual_words in error.calls[rank], str(error)
            assert usual_words in str(error) and odd_words in str(error)

    layout.run(ranks, 6)


def test_collectives_that_differ(layout):
    def ranks(world):
        names = [name for name in COLLECTIVES if " " not in name]
        for case, usual in enumerate(names):
            odd, culprit = names[case - 5], case % world.size
            error = mismatch(world, COLLECTIVES[odd if world.rank == culprit else usual])
            assert error.calls[culprit].startswith(f"{odd}("), str(error)
            assert f"{usual}(" in str(error)

    layout.run(ranks, 4)


def test_each_rank_takes_itself_or_its_neighbour_for_the_root(layout):
    def ranks(world):
        for root in (world.rank, (world.rank + 1) % world.size):
            for name in ("broadcast", "scatter", "gather", "reduce"):
                error = mismatch(world, calling(name, np.ones(3), root=root))
                assert str(error).count("root=") >= 2
            mismatch(world, calling("broadcast_object", "a", root=root))

    layout.run(ranks, 3)


def test_shared_and_non_blocking_calls_are_checked_too(layout):
    def ranks(world):
        shared = world.zeros(40_000 + (world.rank == 1))
        mismatch(world, lambda group: group.all_reduce(shared, out=shared))
        x = np.ones(4 + world.rank)
        mismatch(world, lambda group: group.all_reduce(x, async_op=True).wait())

    layout.run(ranks, 3)


def test_exchange_lists_that_disagree(layout):
    def ranks(world):
        x = np.ones(2)
        unexpected = ({1: x}, []) if world.rank == 0 else ({}, [])
        unsent = ({}, [0]) if world.rank == 1 else ({}, [])
        misdirected = [({1: x}, []), ({}, []), ({}, [0])][world.rank]
        for xs, sources in (unexpected, unsent, misdirected):
            error = mismatch(world, calling("exchange", xs, sources=sources))
            assert "sources must be exactly" in str(error)

    layout.run(ranks, 3)


def test_a_skipped_call_never_takes_the_next_calls_data(layout):
    def ranks(world):
        def skip_on(culprit, call):
            def run(group):
                if group.rank == culprit:
                    with pytest.raises(ValueError):
                        group.all_reduce(np.ones(4), out=np.ones(5))
                call(group)

            return run

        for culprit, name in enumerate(("all_reduce", "broadcast", "gather", "barrier")):
            error = mismatch(world, skip_on(culprit, COLLECTIVES[name]))
            assert "refused with ValueError" in error.calls[culprit]

    layout.run(ranks, 4)


def test_a_refusal_is_noticed_though_that_rank_makes_no_further_call(layout, board):
    def ranks(world):
        if world.rank == 2:
            with pytest.raises(TypeError):
                world.all_reduce(np.ones(4), "band")
            board.meet("called", world.rank, others(world))
            return board.last("failed", [0, 1])
        called = board.meet("called", world.rank, others(world))
        with pytest.raises(MismatchError, match="refused with TypeError"):
            world.all_reduce(np.ones(4))
        assert time.monotonic() - called < 1
        board.post(f"failed.{world.rank}")

    layout.run(ranks, 3)


def test_a_refusal_by_all_leaves_the_group_usable(layout):
    def ranks(world):
        for _ in range(3):
            with pytest.raises(ValueError):
                world.broadcast(np.ones(1), root=9)
            with pytest.raises(TypeError):
                world.all_reduce(np.arange(2), "avg", async_op=True)
            with pytest.raises(ValueError):
                world.barrier(timeout=-1)
            time.sleep(0.04 * world.rank)  # The others get stuck, and look at the refusals.
            assert world.all_reduce(1) == world.size

    layout.run(ranks, 3)


def test_an_out_that_proves_too_small_fails_on_that_rank_alone(layout):
    def ranks(world):
        mine = np.ones(world.rank + 1)
        if world.rank == 1:
            with pytest.raises(ValueError):
                world.all_gather(mine, out=np.empty(4))
        else:
            assert len(world.all_gather(mine)) == 6
        assert world.all_reduce(1) == 3

    layout.run(ranks, 3)


def test_a_failure_reaches_pending_and_later_collectives_and_nothing_else(layout):
    def ranks(world):
        group, sibling = twin(world), twin(world)
        before = group.all_reduce(1, async_op=True)
        works = [group.all_reduce(np.ones(n), async_op=True) for n in (1 + world.rank, 1, 1)]
        assert before.wait() == 3
        for call in (*(work.wait for work in works), group.barrier):
            with pytest.raises(MismatchError, match="call 2 of group"):
                call()
        group.send(world.rank, (world.rank + 1) % 3)
        assert group.recv() == (world.rank - 1) % 3
        assert group.lost == []
        assert sibling.all_reduce(1) == twin(group).all_reduce(1) == world.all_reduce(1) == 3

    layout.run(ranks, 3)
