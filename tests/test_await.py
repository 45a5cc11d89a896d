"""An await that is cancelled consumes nothing."""

import asyncio
import contextlib
import random
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from faulting import die, twin
from harness import SHM
from polling import eventually

from coterie import ClosedError, DeadlineError, PeerLostError, SparseRows


async def by_wait_for(work, limit):
    return await asyncio.wait_for(work, limit)


async def by_timeout(work, limit):
    async with asyncio.timeout(limit):
        return await work


async def by_task(work, limit):
    task = asyncio.ensure_future(work)
    if limit:
        await asyncio.sleep(limit)
    task.cancel()
    try:
        return await task
    except asyncio.CancelledError:
        raise TimeoutError from None


WAYS = [by_wait_for, by_timeout, by_task]


async def cancel_once_finished(work, finish):
    """The call finishes while the loop is held up, and its task is cancelled before it runs."""

    async def wait():
        return await work

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    finish()
    eventually(lambda: "done" in repr(work))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("way", WAYS)
def test_messages_under_timeouts_at_both_ends_arrive_once_and_in_order(layout, way):
    def ranks(world):
        limits = random.Random(world.rank)

        async def until_done(start):
            while True:
                with contextlib.suppress(TimeoutError):
                    return await way(start(), limits.choice([0, 1e-4, 1e-3, 4e-3, 0.02]))

        async def main():
            for i in range(40):
                x = np.full([1, 9000, 200_000][i % 3], i)
                out = np.empty_like(x) if i % 2 else None
                if world.rank == 0:
                    await until_done(lambda x=x: world.send(x, 1, async_op=True))
                else:
                    got = await until_done(lambda out=out: world.recv(0, out=out, async_op=True))
                    assert np.array_equal(got, x)

        asyncio.run(main())
        world.barrier()
        with pytest.raises(DeadlineError):
            world.probe(timeout=0.01)
        world.barrier()

    layout.run(ranks, 2)


def test_messages_that_had_arrived_go_back_in_their_order():
    def ranks(world):
        async def main():
            works = [world.recv_object(async_op=True) for _ in range(3)]
            both = asyncio.gather(*works)
            await asyncio.sleep(0)
            for i in range(4):
                world.send_object({"i": i}, 0)
            time.sleep(0.15)  # They are unpickled in the background.
            both.cancel()
            with pytest.raises(asyncio.CancelledError):
                await both
            for work in works:
                assert work.cancel()
                with pytest.raises(CancelledError):
                    work.wait()
            return [world.recv_object()["i"] for _ in range(4)]

        return asyncio.run(main())

    assert SHM.run(ranks, 1) == [[0, 1, 2, 3]]


def test_the_news_of_a_death_is_not_consumed():
    def ranks(world):
        if world.rank != 0:
            world.recv(0)
            return die() if world.rank == 1 else None
        asyncio.run(cancel_once_finished(world.recv(async_op=True), lambda: world.send(0, 1)))
        with pytest.raises(PeerLostError) as caught:
            world.recv(timeout=5)
        world.send(0, 2)
        return caught.value.ranks

    assert SHM.outcomes(ranks, 3)[0].value == [1]


def test_a_send_that_had_left_returns_and_the_task_is_cancelled_at_its_next_await():
    def ranks(world):
        if world.rank == 1:
            return [(world.recv(0, tag=1), world.recv(0).sum())[1] for _ in range(2)]
        steps = []

        def let_it_finish(work):
            world.send(0, 1, tag=1)
            eventually(lambda: "done" in repr(work))

        async def send(work):
            await work
            steps.append("sent")
            await asyncio.sleep(10)

        async def main():
            work = world.send(np.ones(50_000), 1, async_op=True)
            task = asyncio.create_task(send(work))
            await asyncio.sleep(0)
            let_it_finish(work)
            task.cancel("why")
            with pytest.raises(asyncio.CancelledError, match="why"):
                await task

            work = world.send(np.ones(50_000), 1, async_op=True)
            asyncio.get_running_loop().call_soon(let_it_finish, work)
            async with asyncio.timeout(0):
                await work
            await asyncio.sleep(0.01)
            steps.append("in time")

        asyncio.run(main())
        return steps

    assert SHM.run(ranks, 2) == [["sent", "in time"], [50_000, 50_000]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_collective_can_be_awaited_again_but_not_made_again(way, sparse):
    def ranks(world):
        def start(group):
            x = SparseRows(np.arange(2), np.ones((2, 1)), 2) if sparse else np.ones((2, 1))
            return group.all_reduce(x, async_op=True)

        async def main():
            for awaits_again in (True, False):
                group = twin(world)
                if world.rank == 0:
                    work = start(group)
                    with pytest.raises(TimeoutError):
                        await way(work, 0.01)
                world.barrier()
                if world.rank == 1 or awaits_again:
                    total = await (start(group) if world.rank else work)
                    assert ((total.values if sparse else total) == 2).all()
                if awaits_again:
                    await start(group)
                    continue
                with pytest.raises(PeerLostError if world.rank else ClosedError, match="cancelled"):
                    await start(group)
                world.barrier()

        asyncio.run(main())

    SHM.run(ranks, 2)


def test_a_call_that_was_seen_to_be_done_gives_its_result_whatever_the_limit():
    def ranks(world):
        async def main():
            works = [world.send(7, 0, async_op=True), world.recv(0, async_op=True)]
            assert all(work.done() for work in works)
            return [await asyncio.wait_for(work, 0) for work in works]

        return asyncio.run(main())

    assert SHM.run(ranks, 1) == [[None, 7]]


def test_a_shielded_send_goes_on():
    def ranks(world):
        async def main():
            work = world.send(np.ones(50_000), 1, async_op=True)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(work), 0.01)
            world.barrier()
            await work

        return (world.barrier(), world.recv(0).sum())[1] if world.rank else asyncio.run(main())

    assert SHM.run(ranks, 2)[1] == 50_000


def test_a_callback_that_blocks_holds_up_no_await():
    def ranks(world):
        began, released = threading.Event(), threading.Event()
        world.barrier(async_op=True).add_done_callback(lambda _: (began.set(), released.wait()))
        began.wait()

        async def main():
            with pytest.raises(DeadlineError):
                await world.recv(timeout=0.01, async_op=True)

        asyncio.run(main())
        released.set()

    SHM.run(ranks, 1)
