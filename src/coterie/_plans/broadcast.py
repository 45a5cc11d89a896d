"""Broadcast: every rank gets the root's array, and needs to know nothing about it."""

from __future__ import annotations

from coterie._plans import trees
from coterie._plans.barrier import barrier
from coterie._plans.steps import DESCRIPTORS_IN, DESCRIPTORS_OUT, IN, OUT, Plan, Source, own
from coterie._plans.topology import MOST_DIRECT


def tree(plan: Plan, root: int) -> None:
    """The descriptor and the chunks run down a binary tree of hosts, and the narrow trees."""
    topology = plan.topology
    hosts, first = topology.hosts, topology.host_number(root)
    heads = [root, *(host[0] for host in hosts[first + 1 :] + hosts[:first])]
    number = topology.host_number(plan.rank)
    here, inside = (number - first) % len(hosts), trees.narrow_hosts(topology, ordered=False)
    place = inside[number].place(plan.rank, heads[here])
    parent, children = place.parent, place.children
    if parent is None:
        parent, children = heads[(here - 1) // 2], heads[2 * here + 1 : 2 * here + 3] + children
    depth = (here + 1).bit_length() - 1 + place.hops

    if plan.size <= MOST_DIRECT:
        near_root = {*hosts[first], *heads[1:3]}
        barrier(plan, lambda source, target: source == root and target in near_root)
    else:  # The root hears from all, and its data tells them.
        height = len(hosts).bit_length() - 1 + max(each.height for each in inside)
        plan.stage = height - depth
        plan.wait(children)
        plan.signal([] if plan.rank == root else [parent])
        plan.stage = height
    plan.stage += depth

    if plan.rank == root:
        plan.send(DESCRIPTORS_IN.block(), children)
        plan.send(IN.block(), children)
        plan.receive(own(IN.block()), OUT.block())
        return
    for buffer in (DESCRIPTORS_OUT, OUT):
        plan.learn(buffer.block(), Source(parent))
        plan.place(buffer.block())
        plan.receive(Source(parent), buffer.block(), forward=children)
