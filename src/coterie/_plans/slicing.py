"""How the blocks of a large call are dealt out, so that all ranks carry about as many.

Each block has an owner, and the carrier of the owner's lane on its host is the top of its tree.
"""

from __future__ import annotations

from collections.abc import Iterator

from coterie._plans.topology import WIDEST, Topology
from coterie._plans.trees import Place, Tree, hosts_at_once, wide


def width(topology: Topology) -> int:
    """Blocks are dealt by their tops' places among all carriers, modulo this."""
    return WIDEST if len(topology.hosts) == 1 else topology.lanes * hosts_at_once(topology)


def is_flat(topology: Topology) -> bool:
    """Whether each owner reads all ranks' memory itself. Only then can shared arrays meet."""
    heights = (wide(topology, ordered).height for ordered in (True, False))
    return topology.is_shared_memory and max(heights) == 1


def top(topology: Topology, owner: int) -> int:
    return topology.carrier(topology.host_of(owner), owner)


def place(topology: Topology, tree: Tree, rank: int, owner: int) -> Place:
    """`rank`'s part in `tree` for the block of `owner`."""
    number = topology.host_number(owner) * topology.lanes + topology.index(owner) % topology.lanes
    modulus = width(topology)

    def pick(subtree: Tree, above: int) -> int:
        carriers = subtree.carriers_on.get(topology.node(above), subtree.carriers)
        return carriers[number % max(len(carriers) // modulus * modulus, modulus) % len(carriers)]

    return tree.place(rank, top(topology, owner), pick)


def slice_owners(topology: Topology) -> list[int]:
    """For a call that is free to cut its array: an owner for each slice, spread over all hosts."""
    carriers = [rank for host in topology.hosts for rank in host[: topology.lanes]]
    count = min(width(topology), len(carriers))
    if topology.crowded and is_flat(topology):
        # One for each core keeps all busy, and few chunks under way stay in the cache.
        count = min(max(-(-count // topology.ranks_per_core), 2), count)
    columns = [carriers[i::count] for i in range(count)]
    return [column[i % len(column)] for i, column in enumerate(columns)]


def batches(topology: Topology) -> Iterator[list[int]]:
    """For a call with a block for each rank: all ranks, in batches that are dealt as evenly."""
    if topology.size <= WIDEST:
        yield [rank for host in topology.hosts for rank in host]
        return
    lanes, modulus = topology.lanes, width(topology)
    rows = -(-len(topology.hosts) * lanes // modulus)
    step = lanes * overlap(topology)
    for start in range(0, max(map(len, topology.hosts)), step):
        by_row: list[list[int]] = [[] for _ in range(rows)]
        for number, host in enumerate(topology.hosts):
            for index, rank in enumerate(host[start : start + step]):
                row, column = divmod(number * lanes + index % lanes, modulus)
                by_row[(row - column) % rows].append(rank)
        yield from filter(None, by_row)


def overlap(topology: Topology) -> int:
    """The most blocks of a batch that are dealt alike."""
    carriers = len(topology.hosts) * topology.lanes
    if topology.size > WIDEST:
        return max(width(topology) // carriers, 1)
    return -(-max(map(len, topology.hosts)) // topology.lanes) * -(-carriers // width(topology))


def loads(topology: Topology, tree: Tree) -> Iterator[list[tuple[Tree, int]]]:
    """For each way down `tree`: its subtrees, with the most of a batch that one rank carries."""
    dealt = min(width(topology), len(topology.hosts) * topology.lanes)
    most, alike = min(topology.size, WIDEST), overlap(topology)

    def descend(path: list[tuple[Tree, int]]) -> Iterator[list[tuple[Tree, int]]]:
        parent, load = path[-1]
        if parent.height <= 1:
            yield path
        for child in parent.children:
            if child.children:
                fewest = min(map(len, child.carriers_on.values()), default=len(child.carriers))
                yield from descend([*path, (child, min(load + alike * -(-dealt // fewest), most))])

    return descend([(tree, alike)])
