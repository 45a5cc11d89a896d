"""Gather, scatter and all-to-all between many hosts, with few connections.

Small blocks travel in bundles, over a number of connections that grows with the logarithm of the
hosts. Large ones cross the network once, between two ranks that have the same place on their hosts.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from coterie._plans import trees, walks
from coterie._plans.bundles import Bundles
from coterie._plans.steps import IN, OUT, Block, Plan, Source, own
from coterie._plans.topology import WIDEST, Topology


def gather(plan: Plan, root: int) -> None:
    tree = trees.narrow(plan.topology, ordered=False)
    place, bundles = tree.place(plan.rank, root), Bundles(plan, {plan.rank: 0})
    bundles.gather(place, tree.height)
    walks.signal_down(plan, place, tree.height)
    bundles.deliver(range(plan.size) if plan.rank == root else [])
    sources = range(plan.size) if root in plan.host else plan.host
    _route(plan, ((source, root, source, IN.block(), OUT.block(source)) for source in sources))


def scatter(plan: Plan, root: int) -> None:
    tree = trees.narrow(plan.topology, ordered=False)
    given: dict[Hashable, int] = {rank: rank for rank in range(plan.size) if plan.rank == root}
    place, bundles = tree.place(plan.rank, root), Bundles(plan, given, described=True)
    walks.signal_up(plan, place, tree.height)
    bundles.scatter(place, tree.height)
    bundles.deliver([plan.rank])
    targets = range(plan.size) if root in plan.host else plan.host
    _route(plan, ((root, target, target, IN.block(target), OUT.block()) for target in targets))


def all_to_all(plan: Plan, described: bool) -> None:
    """Bundles go to the carriers of their targets' lanes, along those, and to their targets."""
    topology, rank, host, ranks = plan.topology, plan.rank, plan.host, range(plan.size)
    hosts, lanes, index = topology.hosts, topology.lanes, topology.index(rank)
    here, carrier = topology.host_number(rank), topology.carrier(host, rank)
    bundles = Bundles(plan, {(rank, target): target for target in ranks}, described)

    def pairs(sources: Iterable[int], targets: Iterable[int]) -> list[Hashable]:
        return list(itertools.product(sources, targets))

    def lane(number: int) -> list[int]:
        return [target for each in hosts for target in each[number::lanes]]

    def passing(at: int, span: int) -> list[Hashable]:
        """Bruck's algorithm: a block moves by each bit of its distance in turn."""
        distances = (distance for distance in range(len(hosts)) if distance & span)
        origins = ((at - distance % span, distance) for distance in distances)
        return [
            pair
            for origin, distance in origins
            for pair in pairs(hosts[origin], hosts[(origin + distance) % len(hosts)][index::lanes])
        ]

    bundles.swap(
        [([host[i]], pairs([rank], lane(i))) for i in range(lanes) if i != index],
        [(each, pairs([each], lane(index))) for each in plan.neighbours if rank == carrier],
    )
    for span in (2**k for k in range((len(hosts) - 1).bit_length())):
        if rank == carrier:
            sends = [([hosts[(here + span) % len(hosts)][index]], passing(here, span))]
            behind = (here - span) % len(hosts)
            bundles.swap(sends, [(hosts[behind][index], passing(behind, span))])
        else:
            bundles.swap([], [])
    served = host[index + lanes :: lanes] if rank == carrier else ()
    for start in range(0, max(map(len, hosts)), WIDEST * lanes):
        now = range(start, start + WIDEST * lanes)
        bundles.swap(
            [([each], pairs(ranks, [each])) for each in served if topology.index(each) in now],
            [(carrier, pairs(ranks, [rank]))] if rank != carrier and index in now else [],
        )
    bundles.deliver(pairs(ranks, [rank]))

    nearby = {*itertools.product(host, ranks), *itertools.product(ranks, host)}
    _route(plan, ((by, to, by, IN.block(to), OUT.block(by)) for by, to in nearby))


def relay_load(topology: Topology) -> int:
    """The most blocks that a rank relays each way, of those whose ends lie equally far apart."""
    fewest, most = min(map(len, topology.hosts)), max(map(len, topology.hosts))
    return 1 if fewest == most else 2 * -(-most // fewest) + 1


def distances_at_once(topology: Topology) -> int:
    return max(WIDEST // 4 // relay_load(topology), 1)


def _route(plan: Plan, blocks: Iterable[tuple[int, int, int, Block, Block]]) -> None:
    """If the call is large, move all `blocks` that leave or enter this rank's host.

    Each has its source, its target, the one of them whose lane it takes, and its place on both.
    """
    topology, rank, at_once = plan.topology, plan.rank, distances_at_once(plan.topology)
    batches: list[list[tuple[int, list[int], Block, Block]]] = [
        [] for _ in range(0, plan.size, at_once)
    ]
    for source, target, guide, given, taken in blocks:
        near, far = topology.host_of(source), topology.host_of(target)
        lane = topology.index(guide) % min(len(near), len(far))
        route = [source, near[lane], far[lane], target] if near is not far else [source, target]
        if rank in route:
            distance = (topology.position(target) - topology.position(source)) % plan.size
            batches[distance // at_once].append((distance, route, given, taken))

    for batch in batches:
        plan.next_phase(if_large=True)
        for _, route, given, taken in sorted(batch):
            hops = list(dict.fromkeys(route))
            plan.stage = hop = hops.index(rank)
            origin, onward = Source(hops[hop - 1]) if hop else own(given), hops[hop + 1 : hop + 2]
            if not onward:
                plan.receive(origin, taken)
            elif not hop:
                plan.send(given, onward)
            else:
                plan.learn(passing := plan.hold(), origin)
                plan.forward(origin, passing, onward)
