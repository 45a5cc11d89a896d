"""Random calls, cut short at a random moment: each is right, or raises the error that fits."""

import random
import time

import numpy as np
import pytest
from faulting import die, later, twin

from coterie import ClosedError, PeerLostError


def call_until_it_fails(group, seed, shared):
    """All ranks draw the same calls. Every result is checked."""
    draw, size, rank, works = random.Random(seed), group.size, group.rank, []
    for turn in range(10**9):
        length = draw.choice([1, 100, 3000, 40_000])
        x = np.full(length, float(turn + rank))
        total = turn * size + size * (size - 1) / 2
        kind, root = draw.randrange(6), draw.randrange(size)
        if kind == 0:
            assert (group.all_reduce(x) == total).all()
        elif kind == 1:
            works.append((group.all_reduce(x, async_op=True), total))
        elif kind == 2:
            assert (group.broadcast(x, root=root) == turn + root).all()
        elif kind == 3:
            view = shared[:length]
            view[:] = x
            assert (group.all_reduce(view, out=view) == total).all()
        elif kind == 4:
            sent = group.send(x, (rank + root) % size, async_op=True)
            assert (group.recv((rank - root) % size) == turn + (rank - root) % size).all()
            sent.wait()
        while works and (kind == 5 or works[0][0].done()):
            work, expected = works.pop(0)
            assert (work.wait() == expected).all()


def test_closed_or_aborted_from_another_thread(layout):
    def ranks(world):
        for seed in range(12):
            draw, group = random.Random(seed), twin(world)
            culprit, end = draw.randrange(world.size), draw.choice([group.abort, group.close])
            timer = later(draw.random() * 0.03, end if world.rank == culprit else time.time)
            with pytest.raises((ClosedError, PeerLostError)):
                call_until_it_fails(group, seed, world.zeros(40_000))
            group.close()  # A rank may be waiting for this one's message.
            timer.join()
            assert world.all_reduce(seed) == seed * world.size

    layout.run(ranks, 4)


@pytest.mark.parametrize("seed", range(2))
def test_killed(layout, seed):
    draw = random.Random(seed)
    victim, delay = draw.randrange(5), draw.random() * 0.1

    def ranks(world):
        if world.rank == victim:
            later(delay, die)
        call_until_it_fails(world, seed, world.zeros(40_000))

    for rank, outcome in enumerate(layout.outcomes(ranks, 5)):
        if rank != victim:
            assert type(outcome.error) is PeerLostError, outcome.trace
            # A message can fail for a rank that the death brought down, whose error then says so.
            assert victim in outcome.error.ranks or f"rank {victim} " in str(outcome.error)
