"""Reduce-scatter: each rank ends up with the reduction of one block."""

from __future__ import annotations

from coterie._plans.steps import IN, OUT, Plan, Source, own


def direct(plan: Plan) -> None:
    plan.reduce(bring_to_owners(plan), OUT.block())


def bring_to_owners(plan: Plan) -> list[Source]:
    """Bring block r of all inputs to rank r, and return what it has left to reduce.

    On one host every rank sends each block straight to its owner. With several, a block is first
    reduced inside each host, by its carrier there, so it crosses the network once for each host.
    """
    topology, rank = plan.topology, plan.rank
    owners = topology.seen_from(plan.host)
    for owner in owners:
        if (carrier := topology.carrier(plan.host, owner)) != rank:
            plan.send(IN.block(owner), [carrier])
    plan.stage += 1
    if len(topology.hosts) == 1:
        return plan.contributions(plan.host, IN.block(rank))

    for owner in owners:
        block = IN.block(owner)
        if plan.neighbours and topology.carrier(plan.host, owner) == rank:
            plan.reduce_away(plan.contributions(plan.host, block), block, [owner])
        elif not plan.neighbours and owner != rank:
            plan.send(block, [owner])
    plan.stage += 1
    return [
        own(IN.block(rank))
        if host == (rank,)
        else Source(topology.carrier(host, rank), partial=len(host) > 1)
        for host in topology.hosts
    ]
