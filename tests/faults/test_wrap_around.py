"""Counts of 32 bits start 256 short of their end (kFirstCount). Each is taken across it here."""

import time

import numpy as np

import coterie
from coterie import _native

TURNS = 300


def collectives(world):
    """Calls' numbers, and the stamps and receipts of shared memory, with many calls queued."""
    for length in 1, 2000:
        group = world.subgroup([0, 1])
        works = [group.all_reduce(np.full(length, turn), async_op=True) for turn in range(TURNS)]
        assert all((work.wait() == 2 * turn).all() for turn, work in enumerate(works))


def fetches(world):
    """Tickets. One from before the end waits until after it."""
    other = 1 - world.rank
    early = world.fetch([(other, "last")], async_op=True)
    for turn in range(TURNS):
        world.publish(str(turn), turn + world.rank)
        assert world.fetch([(other, str(turn))]) == [turn + other]
    world.publish("last", -1)
    assert early.wait() == [-1]


def window_requests(world):
    """Their numbers have 64 bits, and travel as 32."""
    with world.window(np.arange(TURNS) + world.rank) as window:
        other = 1 - world.rank
        works = [window.get(np.empty(1, int), other, at, async_op=True) for at in range(TURNS)]
        assert [work.wait()[0] for work in works] == [at + other for at in range(TURNS)]
        world.barrier()


def doorbell(world):
    """Rank 1 is asleep when most of these come."""
    for turn in range(TURNS):
        if world.rank == 0:
            time.sleep(0.003)
        assert world.broadcast(turn) == turn


def test_counts_on_the_wire(layout):
    def ranks(world):
        for part in collectives, fetches, window_requests, doorbell:
            part(world)

    layout.run(ranks, 2)


def test_the_count_of_completions(layout):
    def ranks(world):
        counts = [_native.completions()]
        for turn in range(TURNS):
            never, soon = world.recv(tag=1, async_op=True), world.all_reduce(turn, async_op=True)
            assert coterie.wait_any([never, soon]) is soon and soon.wait() == 2 * turn
            assert never.cancel()
            counts.append(_native.completions())
        assert counts[-1] < counts[0]
        world.barrier()  # A rank that left would end the other's last receive.

    layout.run(ranks, 2)
