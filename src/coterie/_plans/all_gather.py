"""All-gather: every rank gets every rank's block. Their lengths may differ."""

from __future__ import annotations

from coterie._plans import slicing, trees, walks
from coterie._plans.bundles import Bundles
from coterie._plans.steps import IN, OUT, Plan, Source, own


def direct(plan: Plan) -> None:
    """Every rank sends its block to all. Its first chunk tells them how long it is."""
    plan.send(IN.block(), plan.peers)
    plan.stage += 1
    sources = plan.contributions(range(plan.size), IN.block())
    for rank, source in enumerate(sources):
        plan.learn(OUT.block(rank), source)
    plan.place(OUT.block())
    for rank in [plan.rank, *plan.peers]:
        plan.receive(sources[rank], OUT.block(rank))


def relayed(plan: Plan) -> None:
    """A block enters each host and each NUMA node once: in a bundle, or down a tree of its own."""
    _in_bundles(plan)
    topology, rank = plan.topology, plan.rank
    tree = trees.wide(topology, ordered=False)
    for batch in slicing.batches(topology):
        plan.next_phase(if_large=True)
        for owner in batch:
            plan.stage, top = 0, slicing.top(topology, owner)
            if rank == owner != top:
                plan.send(IN.block(), [top])
            plan.stage += 1
            place = slicing.place(topology, tree, rank, owner)
            if rank == top:
                source = own(IN.block()) if rank == owner else Source(owner)
                plan.receive(source, OUT.block(owner), forward=place.children)
            walks.copy_down(plan, place, OUT.block(owner))


def _in_bundles(plan: Plan) -> None:
    """Between hosts this is Bruck's algorithm: each round doubles what their first ranks have."""
    topology = plan.topology
    hosts, here = topology.hosts, topology.host_number(plan.rank)
    inside = trees.narrow_hosts(topology, ordered=False)
    place, height = inside[here].place(plan.rank), max(each.height for each in inside)

    def owners(first: int, count: int) -> list[int]:
        return [rank for i in range(count) for rank in hosts[(first + i) % len(hosts)]]

    bundles = Bundles(plan, {plan.rank: 0})
    bundles.gather(place, height)
    for span in (2**k for k in range((len(hosts) - 1).bit_length())):
        count, ahead = min(span, len(hosts) - span), (here + span) % len(hosts)
        if place.parent is None:
            sends = [([hosts[here - span][0]], owners(here, count))]
            bundles.swap(sends, [(hosts[ahead][0], owners(ahead, count))])
        else:
            bundles.swap([], [])
    bundles.broadcast(place, height, range(plan.size))
    bundles.deliver(range(plan.size))
