"""Reduce: the root gets the reduction, with the same bits as an all-reduce."""

from __future__ import annotations

from coterie._plans import slicing, trees, walks
from coterie._plans.barrier import barrier
from coterie._plans.steps import IN, OUT, Plan, Source
from coterie._plans.topology import MOST_DIRECT


def funnel(plan: Plan, root: int) -> None:
    """Whole inputs are reduced up the narrow tree."""
    tree = trees.narrow(plan.topology, ordered=True)
    place = tree.place(plan.rank, root)
    if plan.size <= MOST_DIRECT:
        barrier(plan, lambda source, target: target == root)
    if sources := walks.reduce_up(plan, place, tree.height, IN.block()):
        plan.reduce(sources, OUT.block())
    if plan.size > MOST_DIRECT:
        walks.signal_down(plan, place, tree.height)


def slices(plan: Plan, root: int) -> None:
    """Each slice is reduced up a tree of its own, and goes to the root along its owner's lane."""
    topology, rank = plan.topology, plan.rank
    tree, owners = trees.wide(topology, ordered=True), slicing.slice_owners(topology)
    if len(owners) < plan.size:  # Only an owner hears from all.
        barrier(plan)
        plan.next_phase()
    for i, owner in enumerate(owners):
        plan.stage, block = 0, IN.block(i)
        sources = walks.reduce_up(
            plan, slicing.place(topology, tree, rank, owner), tree.height, block
        )
        route = list(dict.fromkeys([owner, topology.carrier(topology.host_of(root), owner), root]))
        if rank not in route:
            continue
        hops = route.index(rank)
        plan.stage += hops
        if rank == owner == root:
            plan.reduce(sources, OUT.block(i))
        elif rank == owner:
            plan.reduce_away(sources, block, [route[1]], partial=False)
        elif rank == root:
            plan.receive(Source(route[hops - 1]), OUT.block(i))
        else:
            plan.forward(Source(owner), block, [root])
