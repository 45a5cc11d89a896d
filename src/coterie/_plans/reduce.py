"""Reduce: the root gets the reduction, with the same bits as an all-reduce."""

from __future__ import annotations

from coterie._plans.barrier import barrier
from coterie._plans.reduce_scatter import bring_to_owners
from coterie._plans.steps import IN, OUT, Plan, Source


def funnel(plan: Plan, root: int) -> None:
    """One rank on each host reduces that host's inputs, and the root reduces the hosts."""
    topology, block = plan.topology, IN.block()
    collector = root if root in plan.host else plan.host[0]
    barrier(plan, lambda source, target: target == root and source in topology.host_of(root))
    if plan.rank != collector:
        plan.send(block, [collector])
        return
    plan.stage += 1
    sources = plan.contributions(plan.host, block)
    if len(topology.hosts) > 1:
        plan.reduce_away(sources, block, [root])
        plan.stage += 1
        sources = [
            Source(root if root in host else host[0], partial=True) for host in topology.hosts
        ]
    if plan.rank == root:
        plan.reduce(sources, OUT.block())


def slices(plan: Plan, root: int) -> None:
    """Each rank reduces one slice, and sends it to the root."""
    sources = bring_to_owners(plan)
    if plan.rank != root:
        plan.reduce_away(sources, IN.block(plan.rank), [root], partial=False)
        return
    plan.reduce(sources, OUT.block(root))
    plan.stage += 1
    for peer in plan.peers:
        plan.receive(Source(peer), OUT.block(peer))
