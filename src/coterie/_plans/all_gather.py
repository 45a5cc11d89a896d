"""All-gather: every rank gets every rank's block. Their lengths may differ."""

from __future__ import annotations

from coterie._plans.steps import IN, OUT, Plan, Source, own


def direct(plan: Plan) -> None:
    """Every rank sends its block to all. Its first chunk tells them how long it is."""
    plan.send(IN.block(), plan.peers)
    plan.stage += 1
    sources = plan.contributions(range(plan.size), IN.block())
    for rank, source in enumerate(sources):
        plan.learn(OUT.block(rank), source)
    plan.place(OUT)
    for rank in [plan.rank, *plan.peers]:
        plan.receive(sources[rank], OUT.block(rank))


def relayed(plan: Plan) -> None:
    """A block crosses the network once for each host. The lengths go ahead by the same route."""
    plan.signal(audience(plan), length_of=IN.block())
    plan.learn(OUT.block(plan.rank), own(IN.block()))
    for hops in _routes(plan):
        plan.stage += 1
        for owner, source, forward in hops:
            plan.learn(OUT.block(owner), Source(source))
            plan.wait([source])
            plan.signal(forward, length_of=OUT.block(owner))
    plan.place(OUT)
    plan.receive(own(IN.block()), OUT.block(plan.rank), forward=audience(plan))
    collect(plan)


def audience(plan: Plan) -> list[int]:
    """Whom a rank sends its own block to: its carriers on other hosts, and its neighbours."""
    hosts, here = plan.topology.hosts, plan.topology.host_number(plan.rank)
    others = hosts[here + 1 :] + hosts[:here]
    return [plan.topology.carrier(host, plan.rank) for host in others] + plan.neighbours


def collect(plan: Plan) -> None:
    """Receive all other blocks, which their owners have just sent to their `audience`."""
    for hops in _routes(plan):
        plan.stage += 1
        for owner, source, forward in hops:
            plan.receive(Source(source), OUT.block(owner), forward)


def _routes(plan: Plan) -> list[list[tuple[int, int, list[int]]]]:
    """(owner, sender, whom to pass it on to) for the blocks that take one hop, and two."""
    first: list[tuple[int, int, list[int]]] = []
    second: list[tuple[int, int, list[int]]] = []
    for owner in plan.topology.seen_from(plan.host):
        carrier = plan.topology.carrier(plan.host, owner)
        if owner == plan.rank:
            continue
        if carrier == owner:
            first.append((owner, owner, []))
        elif carrier == plan.rank:
            first.append((owner, owner, plan.neighbours))
        else:
            second.append((owner, carrier, []))
    return [first, second]
