"""Moves many small blocks in few messages, from rank to rank.

A *bundle* has the lengths of some blocks, their descriptors, and those of them that are small. No
rank knows beforehand how long the others' blocks are. So a call sends bundles first, and if any
block was too large for them, all ranks learn that, and go on to move the blocks one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from coterie._plans.steps import DESCRIPTORS_IN, DESCRIPTORS_OUT, IN, OUT, Block, Plan, Source, own
from coterie._plans.trees import Place, Tree

Keys = Sequence[Hashable]


class Bundles:
    """The blocks that a rank holds so far, by key. `given` has the numbers of its own inputs."""

    def __init__(self, plan: Plan, given: Mapping[Hashable, int], described: bool = False) -> None:
        self._plan = plan
        self._taken = [DESCRIPTORS_OUT, OUT] if described else [OUT]
        buffers = [DESCRIPTORS_IN, IN] if described else [IN]
        self._held = {key: [each.block(i) for each in buffers] for key, i in given.items()}

    def swap(
        self, sends: Iterable[tuple[Sequence[int], Keys]], receives: Iterable[tuple[int, Keys]]
    ) -> None:
        """One phase: a bundle to each list of ranks in `sends`, and one from each in `receives`."""
        plan = self._plan
        for to, keys in sends:
            plan.pack(bundle := plan.hold(), [block for key in keys for block in self._held[key]])
            plan.send(bundle, to)
        plan.stage += 1
        arrived = [(plan.hold(), source, keys) for source, keys in receives]
        for bundle, source, _ in arrived:
            plan.learn(bundle, Source(source))
            plan.place(bundle)
            plan.receive(Source(source), bundle)
        plan.next_phase()
        for bundle, _, keys in arrived:
            self._held |= {key: [plan.hold() for _ in self._taken] for key in keys}
            plan.unpack(bundle, [block for key in keys for block in self._held[key]])

    def gather(self, place: Place, height: int) -> None:
        """The top of a tree gets what each of its ranks holds under its own number."""
        for depth in reversed(range(height)):
            sends = [([place.parent], _keys(place.tree))] if place.parent is not None else []
            self.swap(sends if place.depth == depth + 1 else [], self._children(place, depth))

    def scatter(self, place: Place, height: int) -> None:
        """Each rank of a tree gets what the top holds under that rank's number."""
        for depth in range(height):
            receives = [(place.parent, _keys(place.tree))] if place.parent is not None else []
            sends = [([child], keys) for child, keys in self._children(place, depth)]
            self.swap(sends, receives if place.depth == depth + 1 else [])

    def broadcast(self, place: Place, height: int, keys: Keys) -> None:
        for hops in range(height):
            sends = [(place.children, keys)] if place.children and place.hops == hops else []
            receives = [(place.parent, keys)] if place.parent is not None else []
            self.swap(sends, receives if place.hops == hops + 1 else [])

    def deliver(self, keys: Keys) -> None:
        """Make these the output. All ranks must have heard from all, so that they agree on sizes.

        If the call turns out large, the lengths and descriptors are all that this delivers.
        """
        plan = self._plan

        def for_each(column: int, step: Callable[[Block, Source], None]) -> None:
            for i, key in enumerate(keys):
                step(self._taken[column].block(i), own(self._held[key][column]))

        for column, buffer in enumerate(self._taken if keys else []):
            for_each(column, plan.learn)
            plan.place(buffer.block())
        for column, buffer in enumerate(self._taken):
            if buffer is OUT:
                plan.next_phase(if_large=False)
            for_each(column, lambda into, source: plan.receive(source, into))

    def _children(self, place: Place, depth: int) -> list[tuple[int, Keys]]:
        level = dict(enumerate(place.levels, place.depth)).get(depth, [])
        return [(carrier, _keys(tree)) for tree, carrier in level if carrier != self._plan.rank]


def _keys(tree: Tree) -> Keys:
    return sorted(tree.ranks)
