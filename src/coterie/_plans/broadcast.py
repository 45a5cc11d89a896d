"""Broadcast: every rank gets the root's array, and needs to know nothing about it."""

from __future__ import annotations

from coterie._plans.barrier import barrier
from coterie._plans.steps import DESCRIPTORS_IN, DESCRIPTORS_OUT, IN, OUT, Plan, Source, own


def tree(plan: Plan, root: int) -> None:
    """The descriptor and the chunks run down a binary tree of hosts, and fan out in each."""
    hosts, first = plan.topology.hosts, plan.topology.host_number(root)
    heads = [root, *(host[0] for host in hosts[first + 1 :] + hosts[:first])]
    near_root = {*hosts[first], *heads[1:3]}
    barrier(plan, lambda source, target: source == root and target in near_root)

    here = (plan.topology.host_number(plan.rank) - first) % len(hosts)
    plan.stage += (here + 1).bit_length() - 1
    children = []
    if plan.rank == heads[here]:
        parent = heads[(here - 1) // 2]
        children = heads[2 * here + 1 : 2 * here + 3] + plan.neighbours
    else:
        parent = heads[here]
        plan.stage += 1

    if plan.rank == root:
        plan.send(DESCRIPTORS_IN.block(), children)
        plan.send(IN.block(), children)
        plan.receive(own(IN.block()), OUT.block())
        return
    for buffer in (DESCRIPTORS_OUT, OUT):
        plan.learn(buffer.block(), Source(parent))
        plan.place(buffer)
        plan.receive(Source(parent), buffer.block(), forward=children)
