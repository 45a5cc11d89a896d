"""However many rounds a sparse call takes, it is one collective in its group's order."""

import asyncio
import functools
import os
import signal
import threading
import time

import numpy as np
import oracle
import pytest
import tables
from faulting import die, later, twin
from harness import SHM
from polling import eventually
from tables import check, sample

import coterie
from coterie import SparseRows
from coterie._calls import prepared
from coterie._sparse import reducing, transfers


def ones(height=9, width=2, dtype="float32"):
    return SparseRows([1, 4, 1], np.ones((3, width), dtype), height)


def between_rounds(action):
    """Has this rank do something in the middle of each reduction from now on."""
    swap = transfers.swap_rows
    transfers.swap_rows = lambda *arguments: (action(), swap(*arguments))[1]


def test_sparse_and_dense_calls_mix_and_are_waited_for_in_any_order(layout):
    def rank(world):
        tables.take_route("partitioned")
        shared, own = np.random.default_rng(0), np.random.default_rng(world.rank + 1)
        groups, pending = [world, twin(world)], []
        for step in range(60):
            xs = [sample(20, 30, "int32", (2,), step, r) for r in range(world.size)]
            group, x = groups[shared.integers(2)], xs[world.rank]
            if shared.random() < 0.6:
                verify = functools.partial(check, expected=tables.reduced(xs), height=30)
            else:
                x, expected = x.values, oracle.reduced([x.values for x in xs], "sum")
                verify = functools.partial(oracle.same, expected=expected)
            if own.random() < 0.25:
                verify(group.all_reduce(x))
            else:
                pending.append((group.all_reduce(x, async_op=True), verify))
        for i in own.permutation(len(pending)):
            work, verify = pending[i]
            verify(work.wait())

    layout.run(rank, 4)


def test_it_goes_on_without_a_wait_and_is_a_work_like_any(board):
    def rank(world):
        tables.take_route("dense")
        expected = tables.reduced([ones()] * 3)
        first = world.all_reduce(ones(), async_op=True)
        if world.rank:
            first.wait()
        board.meet("done", world.rank, range(3))  # Rank 0 has not looked at its call.
        check(coterie.wait_any([first]).wait(), expected, 9)
        assert not first.cancel()

        if world.rank:
            board.when("tried")
        work, seen = world.all_reduce(ones(), async_op=True), []
        if world.rank == 0:
            with pytest.raises(coterie.DeadlineError, match="still under way"):
                work.wait(0.15)
            board.post("tried")
        work.add_done_callback(
            lambda _: seen.append(world.all_reduce(ones(), async_op=True).wait())
        )
        eventually(lambda: seen)
        check(seen[0], expected, 9)

        async def main():
            return await world.all_reduce(ones(), async_op=True)

        check(asyncio.run(main()), expected, 9)
        calls = world.stats()["calls"]
        assert {name: (c["calls"], c["bytes"]) for name, c in calls.items()} == {
            "all_reduce": (4, 4 * 48)
        }
        last = world.all_reduce(ones(), async_op=True)
        board.meet("made", world.rank, range(3))
        world.close()  # It lets the call finish.
        check(last.wait(), expected, 9)

    SHM.run(rank, 3)


def test_ranks_that_differ_get_both_calls_in_words(layout):
    usual = "all_reduce(SparseRows of float32[9, 2], op=sum)"
    cases = [
        ("all_reduce", ones().to_dense(), "all_reduce(float32[9, 2], op=sum)"),
        ("all_reduce", ones(height=8), "float32[8, 2]"),
        ("all_reduce", ones(width=3), "float32[9, 3]"),
        ("all_reduce", ones(dtype="int32"), "int32[9, 2]"),
        ("all_reduce", "text", "refused with TypeError"),
        ("reduce_scatter", ones(height=8), "float32[8, 2]"),
        ("all_gather", ones(width=3), "float32[9, 3]"),
        ("gather", ones().to_dense(), "gather(float32[9, 2]"),
        ("broadcast", ones().to_dense(), "broadcast(float32[9, 2]"),
        ("broadcast", ones(height=8), "float32[8, 2]"),
    ]

    def rank(world):
        tables.take_route("partitioned")
        for i, (name, odd, words) in enumerate(cases):
            with twin(world) as group:
                group.all_reduce(ones())
                with pytest.raises((coterie.MismatchError, TypeError)) as caught:
                    result = getattr(group, name)(odd if world.rank else ones(), async_op=i % 2)
                    result.wait()
                if not (isinstance(odd, str) and world.rank):
                    assert "call 2 of group 'world[0, 1]'" in str(caught.value)
                    assert caught.value.calls[0].startswith(name + usual[10:38])
                    assert words in caught.value.calls[1]
                world.barrier()

    layout.run(rank, 2)


def test_a_call_that_all_refuse_leaves_the_group_usable():
    def rank(world):
        x, array = ones(), np.ones(4)
        refused = [
            ("use 'sum' or 'avg'", lambda: world.all_reduce(x, "max")),
            ("not defined for int32", lambda: world.reduce(ones(dtype="int32"), "avg")),
            ("no out=", lambda: world.all_reduce(x, out=x)),
            ("no out=", lambda: world.broadcast(x, out=array)),
            ("root is 2", lambda: world.reduce(x, root=2)),
            ("no counts", lambda: world.reduce_scatter(x, counts=[4, 5])),
            ("not 'round'", lambda: world.reduce_scatter(x, layout="round")),
            ("cut into blocks", lambda: world.reduce_scatter(array, layout="cyclic")),
            ("no axis", lambda: world.all_gather(x, axis=1)),
            ("SparseRows", lambda: world.scan(x)),
            ("ids must be integers", lambda: world.gather_rows(array, [0.5])),
            ("a scalar has none", lambda: world.gather_rows(1.0, [0])),
            ("timeout must be", lambda: world.all_reduce(x, timeout=-1)),
        ]
        for words, call in refused:
            with pytest.raises((TypeError, ValueError), match=words):
                call()
        check(world.all_reduce(x), tables.reduced([x, x]), 9)
        with pytest.raises(coterie.MismatchError, match=f"call {len(refused) + 2} of"):
            world.all_reduce(ones(height=9 + world.rank))

    SHM.run(rank, 2)


@pytest.mark.parametrize("async_op", [False, True])
def test_one_deadline_covers_all_rounds(board, async_op):
    def rank(world):
        tables.take_route("partitioned")
        group = world.subgroup([2, 1, 0])
        world.barrier()
        reducing.STRETCH = 1  # So that there are many rounds, none of which takes too long.
        if world.rank == 0:  # The deadline falls in the middle of a sleep, when only this is late.
            to_each = prepared.to_each
            prepared.to_each = lambda *arguments: (time.sleep(0.4), to_each(*arguments))[1]
        with pytest.raises(coterie.DeadlineError, match=r"call 1 of .*SparseRows.* 1 s") as caught:
            group.all_reduce(ones(), timeout=1 if world.rank else 30, async_op=async_op).wait()
        assert caught.value.ranks == [2]
        with pytest.raises(coterie.DeadlineError):
            group.barrier()
        board.meet("over", world.rank, range(3))

    SHM.run(rank, 3)


def test_a_call_further_back_keeps_its_own_deadline(board):
    def rank(world):
        if world.rank:
            board.when("late")
        first = world.all_reduce(ones(), async_op=True)
        if world.rank == 0:
            with pytest.raises(coterie.DeadlineError, match=r"call 2 .* had not made the call"):
                world.all_reduce(ones(), timeout=0.1, async_op=True).wait()
            board.post("late")
        check(first.wait(), tables.reduced([ones()] * 2), 9)

    SHM.run(rank, 2)


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (lambda world: die(), coterie.PeerLostError, "was killed"),
        (lambda world: world.close(), coterie.PeerLostError, "closed the group"),
        (lambda world: world.abort("enough"), coterie.ClosedError, "enough"),
        (lambda world: run_out_of_memory(), coterie.PeerLostError, "broke off the call: Memory"),
    ],
    ids=["death", "close", "abort", "exception"],
)
def test_a_fault_between_rounds_reaches_all_ranks_and_later_calls(fault, error, words, async_op):
    def rank(world):
        tables.take_route("partitioned")
        if world.rank == 1:
            between_rounds(lambda: fault(world))
            return world.all_reduce(ones(), async_op=async_op).wait()
        with pytest.raises(error, match=f"rank 1 .*{words}"):
            world.all_reduce(ones(), async_op=async_op).wait()
        with pytest.raises(error):
            world.barrier()

    outcomes = SHM.outcomes(rank, 3)
    assert [outcomes[0].trace, outcomes[2].trace] == ["", ""]
    assert outcomes[1].exitcode or isinstance(outcomes[1].error, coterie.ClosedError | MemoryError)


def test_ctrl_c_breaks_off_a_blocking_call_but_only_the_wait_for_another(board):
    def rank(world):
        if world.rank:
            board.when("wait")
            world.all_reduce(ones())
            board.when("call")
            with pytest.raises(coterie.PeerLostError, match="it was interrupted"):
                world.all_reduce(ones())
            return board.post("over")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        work = world.all_reduce(ones(), async_op=True)
        for name, wait in [("wait", work.wait), ("call", lambda: world.all_reduce(ones()))]:
            with pytest.raises(KeyboardInterrupt):
                later(0.3, os.kill, os.getpid(), signal.SIGINT)
                wait()
            board.post(name)
            check(work.wait(), tables.reduced([ones()] * 2), 9)
        board.when("over")

    SHM.run(rank, 2)


def test_a_second_thread_is_refused_and_a_forked_child_does_not_hang(board):
    def rank(world):
        group = twin(world)
        if world.rank:
            board.when("over")
            return [each.all_reduce(ones()) for each in (group, world)]
        work = group.all_reduce(ones(), async_op=True)
        if (child := os.fork()) == 0:
            try:
                work.wait()
            except coterie.ClosedError as error:
                os._exit("forked child" in str(error) and 7)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        thread = threading.Thread(target=world.all_reduce, args=[ones()])
        thread.start()
        eventually(lambda: world.stats()["calls"])
        for x in (ones(), np.ones(2)):
            with pytest.raises(coterie.CoterieError, match="another thread"):
                world.all_reduce(x)
        board.post("over")
        thread.join()
        work.wait()

    SHM.run(rank, 2)
