"""Reduce-scatter: each rank ends up with the reduction of one block."""

from __future__ import annotations

from coterie._plans import slicing, trees, walks
from coterie._plans.steps import IN, OUT, Plan, Source


def slices(plan: Plan) -> None:
    """Block r is reduced up a tree to rank r, so it leaves each NUMA node and each host once."""
    topology, rank = plan.topology, plan.rank
    tree = trees.wide(topology, ordered=True)
    for batch in slicing.batches(topology):
        plan.next_phase()
        for owner in batch:
            plan.stage, block, top = 0, IN.block(owner), slicing.top(topology, owner)
            place = slicing.place(topology, tree, rank, owner)
            sources = walks.reduce_up(plan, place, tree.height, block)
            if rank == top == owner:
                plan.reduce(sources, OUT.block())
            elif rank == top:
                plan.reduce_away(sources, block, [owner], partial=False)
            elif rank == owner:
                plan.stage += 1
                plan.receive(Source(top), OUT.block())
