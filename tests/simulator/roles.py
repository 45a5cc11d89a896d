"""What each collective gives every rank and owes it, written without a look at any algorithm.

A value is a formula over ranks: "3" is rank 3's data as it was given, "(0+1)" is a partial result,
and "final((0+1)+2)" has been divided and rounded.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coterie._plans import cost
from coterie._plans.slicing import slice_owners
from coterie._plans.steps import DESCRIPTORS_IN, IN, Block
from coterie._plans.topology import Topology

Content = tuple[str, Block]
"""A formula, and which block of the ranks in it that it is made of."""

_LONGEST_DESCRIPTOR = 32 * cost.KiB
_SHORTEST_DESCRIPTOR = 16


class Role(NamedTuple):
    """A rank's part in a call. It is not told its outputs' lengths if it `learns` them."""

    inputs: Sequence[int] = ()  # The bytes in each block.
    outputs: Sequence[int] = ()
    expected: Sequence[Content] = ()  # In each block of the output.
    descriptors: Sequence[int] = ()
    arriving_descriptors: Sequence[int] = ()
    expected_descriptors: Sequence[Content] = ()
    learns: bool = False
    in_place: bool = False  # The output may be the input, and no copy is made first.


@dataclass(frozen=True)
class Lengths:
    """A call's blocks have lengths drawn from `choices`.

    Their descriptors are as long, within limits.
    """

    choices: tuple[int, ...]
    longest_descriptor: int = _SHORTEST_DESCRIPTOR
    seed: int = 0

    @classmethod
    def full(cls, topology: Topology, chunks: int) -> Lengths:
        """As long as `chunks` of the largest chunks, with the longest descriptors."""
        most = cost.capacity(topology).chunking.most
        return cls((chunks * most,), min(most, _LONGEST_DESCRIPTOR))

    @classmethod
    def uneven(cls, topology: Topology, seed: int = 0) -> Lengths:
        """Empty blocks, tiny ones, and ones of one, two and three chunks."""
        least, most, _ = cost.capacity(topology).chunking
        choices = (0, 0, 8, 200, least, least + 64, 2 * most + 8)
        return cls(choices, min(most, _LONGEST_DESCRIPTOR), seed)

    def draw(self, count: int, rank: int = 0) -> list[int]:
        if len(self.choices) == 1:
            return [*self.choices] * count
        return random.Random(self.seed << 16 | rank).choices(self.choices, k=count)

    def descriptors(self, blocks: Sequence[int]) -> list[int]:
        return [
            min(max(length, _SHORTEST_DESCRIPTOR), self.longest_descriptor) for length in blocks
        ]

    def __str__(self) -> str:
        if len(self.choices) == 1:
            return f"blocks of {self.choices[0]} bytes"
        return f"blocks of {sorted(set(self.choices))} bytes by seed {self.seed}"


def promised_order(topology: Topology) -> str:
    """Pairwise over each host's ranks in group order, then over the hosts by their lowest rank."""
    hosts = sorted(sorted(host) for host in topology.hosts)
    return _final(_pairwise([_pairwise([str(rank) for rank in host]) for host in hosts]))


def _pairwise(terms: Sequence[str]) -> str:
    # Pairing level by level fills the left operand up to a power of two.
    if len(terms) == 1:
        return terms[0]
    left = 1 << (len(terms) - 1).bit_length() - 1
    return f"({_pairwise(terms[:left])}+{_pairwise(terms[left:])})"


def _final(formula: str) -> str:
    return f"final{formula}" if formula.startswith("(") else f"final({formula})"


def barrier(topology: Topology, lengths: Lengths) -> list[Role]:
    return [Role()] * topology.size


def all_reduce(topology: Topology, lengths: Lengths) -> list[Role]:
    return [_reduced(topology, lengths.draw(1))] * topology.size


def sliced_all_reduce(topology: Topology, lengths: Lengths) -> list[Role]:
    return [_reduced(topology, lengths.draw(len(slice_owners(topology))))] * topology.size


def sliced_anew(topology: Topology, role: Role) -> Role:
    """The same all-reduce, with a block for each rank."""
    if len(role.inputs) == topology.size:
        return role
    each, rest = divmod(sum(role.inputs), topology.size)
    return _reduced(topology, [each + (rank < rest) for rank in range(topology.size)])


def reduce(topology: Topology, lengths: Lengths, root: int) -> list[Role]:
    return _only(root, all_reduce(topology, lengths))


def sliced_reduce(topology: Topology, lengths: Lengths, root: int) -> list[Role]:
    return _only(root, sliced_all_reduce(topology, lengths))


def reduce_scatter(topology: Topology, lengths: Lengths) -> list[Role]:
    whole = _reduced(topology, lengths.draw(topology.size))
    blocks = zip(whole.outputs, whole.expected, strict=True)
    return [Role(whole.inputs, [length], [content]) for length, content in blocks]


def scan(topology: Topology, lengths: Lengths, exclusive: bool) -> list[Role]:
    block, running = lengths.draw(1), ["0"]
    for rank in range(1, topology.size):
        running.append(f"({running[-1]}+{rank})")
    roles = [Role(block, block, [(_final(each), IN.block())], in_place=True) for each in running]
    return [Role(block), *roles[:-1]] if exclusive else roles


def _reduced(topology: Topology, blocks: list[int]) -> Role:
    formula = promised_order(topology)
    return Role(blocks, blocks, [(formula, IN.block(i)) for i in range(len(blocks))], in_place=True)


def _only(root: int, roles: list[Role]) -> list[Role]:
    return [role if rank == root else Role(role.inputs) for rank, role in enumerate(roles)]


def all_gather(topology: Topology, lengths: Lengths) -> list[Role]:
    blocks = lengths.draw(topology.size)
    expected = [(str(rank), IN.block()) for rank in range(topology.size)]
    return [Role([length], blocks, expected, learns=True) for length in blocks]


def gather(topology: Topology, lengths: Lengths, root: int) -> list[Role]:
    return _only(root, all_gather(topology, lengths))


def broadcast(topology: Topology, lengths: Lengths, root: int) -> list[Role]:
    roles = _moved(topology, lengths, lambda rank: rank == root, lambda rank: [(root, 0)])
    roles[root] = roles[root]._replace(
        arriving_descriptors=(), expected_descriptors=(), learns=False, in_place=True
    )
    return roles


def scatter(topology: Topology, lengths: Lengths, root: int) -> list[Role]:
    size = topology.size
    return _moved(topology, lengths, lambda rank: size * (rank == root), lambda r: [(root, r)])


def all_to_all(topology: Topology, lengths: Lengths, described: bool) -> list[Role]:
    ranks = range(topology.size)
    return _moved(
        topology, lengths, lambda _: len(ranks), lambda to: [(by, to) for by in ranks], described
    )


def shift(topology: Topology, lengths: Lengths, by: int, periodic: bool) -> list[Role]:
    def origins(rank: int) -> list[tuple[int, int]]:
        source = (rank - by) % topology.size
        return [(source, 0)] if periodic or source == rank - by else []

    return _moved(topology, lengths, lambda _: 1, origins)


@dataclass(frozen=True)
class Graph:
    """Each rank's neighbours in an exchange, in the order in which it lists them."""

    name: str
    targets: Sequence[Sequence[int]]
    sources: Sequence[Sequence[int]]

    @classmethod
    def random(cls, size: int, degree: int) -> Graph:
        draw = random.Random(size)
        most = min(degree, size)
        targets = [draw.sample(range(size), draw.randint(0, most)) for _ in range(size)]
        sources: list[list[int]] = [[] for _ in targets]
        for rank in draw.sample(range(size), size):
            for target in targets[rank]:
                sources[target].append(rank)
        return cls(f"a random graph of degree up to {most}", targets, sources)

    def __repr__(self) -> str:
        return self.name


def exchange(topology: Topology, lengths: Lengths, graph: Graph) -> list[Role]:
    def origins(rank: int) -> list[tuple[int, int]]:
        return [(source, graph.targets[source].index(rank)) for source in graph.sources[rank]]

    return _moved(topology, lengths, lambda rank: len(graph.targets[rank]), origins)


def _moved(
    topology: Topology,
    lengths: Lengths,
    given: Callable[[int], int],
    origins: Callable[[int], list[tuple[int, int]]],
    described: bool = True,
) -> list[Role]:
    """A rank has `given(rank)` blocks, and gets the (rank, block number)s in `origins(rank)`."""
    names = [str(rank) for rank in range(topology.size)]
    inputs = [lengths.draw(given(rank), rank) for rank in range(topology.size)]
    roles = []
    for rank, blocks in enumerate(inputs):
        wanted = origins(rank)
        outputs = [inputs[source][i] for source, i in wanted]
        expected = [(names[source], IN.block(i)) for source, i in wanted]
        role = Role(blocks, outputs, expected, learns=bool(wanted))
        if described:
            role = role._replace(
                descriptors=lengths.descriptors(blocks),
                arriving_descriptors=lengths.descriptors(outputs),
                expected_descriptors=[
                    (names[source], DESCRIPTORS_IN.block(i)) for source, i in wanted
                ],
            )
        roles.append(role)
    return roles
