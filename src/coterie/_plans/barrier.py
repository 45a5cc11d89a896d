"""The barrier, which other collectives also use to have every rank's signature checked."""

from __future__ import annotations

from collections.abc import Callable

from coterie._plans.steps import Plan

# Up to here a message to every rank takes less time than rounds across the network.
_MOST_FLAT = 8


def barrier(plan: Plan, sends: Callable[[int, int], bool] = lambda source, target: False) -> None:
    """Let no rank go on until it has heard, at first or second hand, from all the others.

    `sends(source, target)` says that the steps that follow have such a message in their first
    stage, which can stand in for a signal.
    """
    if len(plan.topology.hosts) > 1 and plan.size > _MOST_FLAT:
        _disseminate(plan)
        return
    plan.signal([peer for peer in plan.peers if not sends(plan.rank, peer)])
    plan.stage += 1
    plan.wait([peer for peer in plan.peers if not sends(peer, plan.rank)])
    plan.stage -= 1  # The first data need not wait.


def _disseminate(plan: Plan) -> None:
    """Each host's first rank collects its host. In round k it signals the host 2^k further on."""
    leaders = [host[0] for host in plan.topology.hosts]
    here = plan.topology.host_number(plan.rank)
    rounds = (len(leaders) - 1).bit_length()
    if plan.rank != plan.host[0]:
        plan.signal(plan.host[:1])
        plan.stage += rounds + 2
        plan.wait(plan.host[:1])
        return
    plan.stage += 1
    plan.wait(plan.neighbours)
    for level in range(rounds):
        plan.signal([leaders[(here + 2**level) % len(leaders)]])
        plan.stage += 1
        plan.wait([leaders[here - 2**level]])
    plan.signal(plan.neighbours)
    plan.stage += 1
