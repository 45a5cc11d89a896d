"""abort and close, from any rank, thread or signal handler."""

import contextlib
import math
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulting import others, stop, twin
from polling import eventually

from coterie import ClosedError, CoterieError, PeerLostError


def waits(group):
    """Calls that never finish, if no other rank takes part."""
    ahead = (group.rank + 1) % group.size
    yield lambda: group.barrier(timeout=math.inf)
    yield lambda: group.all_reduce(np.ones(50_000), async_op=True).wait()
    yield lambda: group.recv(timeout=math.inf)
    yield lambda: group.probe(ahead, tag=9)
    yield lambda: group.send(np.ones(50_000), ahead, tag=1)


def error_of(call):
    with pytest.raises(CoterieError) as caught:
        call()
    return caught.value


def test_abort_ends_every_call_on_every_rank_and_no_other_group(layout, board):
    def ranks(world):
        group = twin(world)
        child = twin(group)
        if world.rank == 2:
            board.last("waiting", others(world, 2))
            time.sleep(0.05)
            board.post("abort")
            group.abort("the loss is NaN \udc80")
            errors = []
        else:
            with ThreadPoolExecutor(5) as pool:
                outcomes = pool.map(error_of, waits(group))
                board.post(f"waiting.{world.rank}")
                errors = list(outcomes)
            assert board.since("abort") < 1
        group.abort("a second reason")
        for error in [*errors, *map(error_of, waits(group)), error_of(lambda: group.send(1, 0))]:
            assert type(error) is ClosedError and error.reason == r"the loss is NaN \udc80"
            assert str(error).startswith("rank 2 (pid")
        assert child.all_reduce(1) == world.all_reduce(1) == 4

    layout.run(ranks, 4)


def test_close_is_local_and_repeatable_and_leaves_other_groups_open(layout):
    def ranks(world):
        child, shared = twin(world), world.zeros(3)
        work = world.all_reduce(1, async_op=True)
        if world.rank == 0:
            world.close()
            world.close()
            world.abort("too late")
            for call in (*waits(world), lambda: twin(world)):
                assert type(error_of(call)) is ClosedError
            assert "closed" in repr(world) and (world.size, world.lost) == (2, [])
        else:
            error = error_of(world.barrier)
            assert (type(error), error.ranks) == (PeerLostError, [0])
        assert work.wait() == 2
        assert (child.all_reduce(shared + 1) == 2).all()

    layout.run(ranks, 2)


def test_close_from_another_thread_ends_the_calls_that_wait(layout, board):
    def ranks(world):
        if world.rank == 1:
            return board.when("over")
        with ThreadPoolExecutor(5) as pool:
            outcomes = pool.map(error_of, waits(world))
            eventually(lambda: len(world.stats()["calls"]) == 5)
            began = time.monotonic()
            world.close()
            assert {type(error) for error in outcomes} == {ClosedError}
        assert time.monotonic() - began < 2
        board.post("over")

    layout.run(ranks, 2)


def test_close_and_abort_from_a_signal_handler(layout):
    def ranks(world):
        for end, which in (("close", 0), ("abort", 0), ("close", 2), ("abort", 1)):
            group = twin(world)
            action = getattr(group, end)
            if world.rank == 0:
                signal.signal(signal.SIGALRM, lambda *_, action=action: action())
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                assert type(error_of(list(waits(group))[which])) is ClosedError
            world.barrier()

    layout.run(ranks, 2)


def test_closing_while_other_threads_are_busy_in_the_group(layout):
    def ranks(world):
        def churn(group, call):
            with pytest.raises((ClosedError, PeerLostError)):
                while True:
                    call(group)

        def talk(group):
            group.send(np.ones(500), 1 - group.rank)
            assert group.recv(1 - group.rank).all()

        def reduce(group):
            assert (group.all_reduce(np.ones(20_000)) == 2).all()

        calls = talk, reduce, lambda group: group.subgroup([group.rank]).barrier()
        with ThreadPoolExecutor(3) as pool:
            for turn, group in enumerate([*(twin(world) for _ in range(10)), world]):
                busy = [pool.submit(churn, group, call) for call in calls]
                time.sleep(0.002 * (turn + world.rank))
                group.close()
                for future in busy:
                    future.result()

    layout.run(ranks, 2)


def test_close_is_bounded_when_a_peer_is_frozen(layout, board):
    def ranks(world):
        pid = world.broadcast(os.getpid(), root=1)
        if world.rank == 1:
            board.post("idle")
            return board.when("over")
        board.when("idle")
        stop(pid)
        works = [world.barrier(async_op=True), world.send(np.ones(50_000), 1, async_op=True)]
        began = time.monotonic()
        world.close()
        assert time.monotonic() - began < 4
        os.kill(pid, signal.SIGCONT)
        board.post("over")
        assert {type(error_of(work.wait)) for work in works} == {ClosedError}

    layout.run(ranks, 2)


def test_errors_pickle_whole(layout):
    def ranks(world):
        groups = [twin(world) for _ in range(4)]
        errors = [error_of(lambda: groups[0].all_reduce(np.ones(1 + world.rank)))]
        if world.rank == 1:
            groups[1].abort("enough")
            with contextlib.suppress(KeyError), groups[2]:
                raise KeyError("k")
        else:
            errors += [error_of(group.barrier) for group in groups[1:3]]
            errors.append(error_of(lambda: groups[3].barrier(timeout=0)))
        world.barrier()
        for error in errors:
            copy = pickle.loads(pickle.dumps(error))
            assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
        return errors

    mismatch, closed, lost, late = layout.run(ranks, 2)[0]
    assert (mismatch.ranks, closed.reason) == ([0, 1], "enough")
    assert (lost.ranks, lost.last_error) == ([1], "KeyError: 'k'")
    assert late.ranks == [1] and isinstance(late, TimeoutError)
