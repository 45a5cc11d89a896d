"""The barrier, which other collectives also use to have every rank's signature checked."""

from __future__ import annotations

from collections.abc import Callable

from coterie._plans import trees, walks
from coterie._plans.steps import Plan
from coterie._plans.topology import MOST_DIRECT


def barrier(plan: Plan, sends: Callable[[int, int], bool] = lambda source, target: False) -> None:
    """Let no rank go on until it has heard, at first or second hand, from all the others.

    `sends(source, target)` says that the steps that follow let the target hear from the source,
    which in a small group stands in for a signal.
    """
    if plan.size > MOST_DIRECT:
        _through_trees(plan)
        return
    plan.signal([peer for peer in plan.peers if not sends(plan.rank, peer)])
    plan.stage += 1
    plan.wait([peer for peer in plan.peers if not sends(peer, plan.rank)])
    plan.stage -= 1  # The first data need not wait.


def _through_trees(plan: Plan) -> None:
    """Up to each tree's first rank and down. In between, host h signals h + 2^k in round k."""
    tops = trees.tops(plan.topology, ordered=False)
    leaders, height = [top.carriers[0] for top in tops], max(top.height for top in tops)
    here = next(i for i, top in enumerate(tops) if plan.rank in top.ranks)
    place = tops[here].place(plan.rank)
    rounds = [[2**k] for k in range((len(tops) - 1).bit_length())]
    if len(plan.topology.hosts) == 1:
        rounds = [list(range(1, len(tops)))]
    walks.signal_up(plan, place, height)
    for distances in rounds:
        if place.parent is not None:
            distances = []
        plan.signal([leaders[(here + distance) % len(tops)] for distance in distances])
        plan.stage += 1
        plan.wait([leaders[here - distance] for distance in distances])
    walks.signal_down(plan, place, height)
