"""Random calls, cut short at a random moment: each is right, or raises the error that fits."""

import itertools
import random
import time

import pytest
from faulting import die, later, twin
from soak import calls

from coterie import ClosedError, PeerLostError


def call_until_it_fails(group, seed):
    # With no shrink to fetch them, ranks in a subgroup would wait for one that has stopped.
    kinds = [kind for kind in calls.KINDS if kind not in calls.IN_SUBGROUPS]
    for turn in itertools.count():
        calls.Caller(group, f"{seed}/{turn}", None, []).run(4, kinds)


def test_closed_or_aborted_from_another_thread(layout):
    def ranks(world):
        for seed in range(12):
            draw, group = random.Random(seed), twin(world)
            culprit, end = draw.randrange(world.size), draw.choice([group.abort, group.close])
            timer = later(draw.random() * 0.03, end if world.rank == culprit else time.time)
            with pytest.raises((ClosedError, PeerLostError)):
                call_until_it_fails(group, seed)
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
        call_until_it_fails(world, seed)

    for rank, outcome in enumerate(layout.outcomes(ranks, 5)):
        if rank != victim:
            assert type(outcome.error) is PeerLostError, outcome.trace
            # A message can fail for a rank that the death brought down, whose error then says so.
            assert victim in outcome.error.ranks or f"rank {victim} " in str(outcome.error)
