"""The steps that plans are written in.

A call has up to five buffers, each cut into numbered blocks. Steps name blocks, and the call says
how long they are, so one plan serves every shape and dtype.

A long block travels in chunks, and the whole plan runs once for each: a step in stage s works on
its chunk c in round c + s. So the stages form a pipeline, and a big message needs no long plan.
Steps that move no data run once, and a block always has at least one chunk, even if it is empty.

A plan may have several *phases*. Each is such a pipeline, and a rank begins it when it has ended
the last. That bounds the blocks under way, and lets a rank work on one that has arrived whole.

Messages between two ranks arrive in order. Receiving each one stage after it was sent, in the
order it was sent, is enough to keep the chunks in step. A rank may send to itself, which is how it
keeps a partial result for a later stage. Every message carries the call's signature, and its
receiver checks it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from coterie._plans.topology import Topology


class Buffer(IntEnum):
    IN = 0
    OUT = 1
    HELD = 2  # What a rank only passes on, or has yet to find a place for.
    DESCRIPTORS_IN = 3  # Dtypes and shapes, for a rank that doesn't know them.
    DESCRIPTORS_OUT = 4

    def block(self, number: int = 0) -> Block:
        return _block(self, number)


IN, OUT, HELD, DESCRIPTORS_IN, DESCRIPTORS_OUT = Buffer


class Block(NamedTuple):
    buffer: Buffer
    number: int

    def __str__(self) -> str:
        return f"{self.buffer.name}[{self.number}]"


_block = functools.cache(Block)  # A large group's plans name each block thousands of times.


class Source(NamedTuple):
    """The next message from `rank`, or one of this rank's blocks.

    A `partial` one is an unfinished reduction. One to `keep` stays for a later step to read again.
    """

    rank: int = -1
    block: Block | None = None
    partial: bool = False
    keep: bool = False


def own(block: Block) -> Source:
    return Source(block=block)


class Verb(IntEnum):
    COPY = 0
    REDUCE = 1
    SIGNAL = 2
    WAIT = 3
    LEARN = 4
    PLACE = 5
    OFFER = 6
    MEET = 7
    PACK = 8
    UNPACK = 9
    # These begin a phase: in any call, in one whose blocks all fitted their bundles, or in others.
    PHASE = 10
    SMALL_PHASE = 11
    LARGE_PHASE = 12


class Step(NamedTuple):
    verb: Verb
    stage: int
    block: Block | None = None  # Gives the length, and takes the result if `writes`.
    writes: bool = False
    partial: bool = False
    sources: tuple[Source, ...] = ()
    to: tuple[int, ...] = ()


class Plan:
    """One rank's steps as they are written. Each goes into the current `stage`."""

    def __init__(self, topology: Topology, rank: int) -> None:
        self.topology = topology
        self.rank = rank
        self.size = topology.size
        self.host = topology.host_of(rank)
        self.neighbours = [other for other in self.host if other != rank]
        self.stage = 0
        self._earlier_phases: list[Step] = []
        self._steps: list[Step] = []
        self._held = 0

    @property
    def steps(self) -> list[Step]:
        return self._earlier_phases + sorted(self._steps, key=operator.attrgetter("stage"))

    def next_phase(self, if_large: bool | None = None) -> None:
        """Begin a phase, with stages from 0. `if_large` limits it to large calls, or to small."""
        self._earlier_phases += sorted(self._steps, key=operator.attrgetter("stage"))
        self._steps, self.stage = [], 0
        self._add({None: Verb.PHASE, False: Verb.SMALL_PHASE, True: Verb.LARGE_PHASE}[if_large])

    def hold(self) -> Block:
        """A new block of HELD."""
        self._held += 1
        return Block(HELD, self._held - 1)

    @property
    def peers(self) -> list[int]:
        """All other ranks, starting after this one."""
        return [*range(self.rank + 1, self.size), *range(self.rank)]

    def contributions(self, ranks: Iterable[int], block: Block) -> list[Source]:
        """A source for each of `ranks`: `block` for this rank, and a message for the others."""
        return [own(block) if rank == self.rank else Source(rank) for rank in ranks]

    def send(self, block: Block, to: Sequence[int]) -> None:
        """Send a block. On shared memory it is written once, however many read it."""
        if to:
            self._add(Verb.COPY, block, sources=[own(block)], to=to)

    def receive(self, source: Source, into: Block, forward: Sequence[int] = ()) -> None:
        self._add(Verb.COPY, into, writes=True, sources=[source], to=forward)

    def forward(self, source: Source, like: Block, to: Sequence[int]) -> None:
        """Pass on a message as long as `like`, without keeping it."""
        self._add(Verb.COPY, like, sources=[source], to=to)

    def reduce(self, sources: Sequence[Source], into: Block, forward: Sequence[int] = ()) -> None:
        """Finish a reduction: combine adjacent sources, level by level, divide and round."""
        self._add(Verb.REDUCE, into, writes=True, sources=sources, to=forward)

    def reduce_away(
        self, sources: Sequence[Source], like: Block, to: Sequence[int], partial: bool = True
    ) -> None:
        """Combine sources as long as `like`, and send the result without keeping it."""
        self._add(Verb.REDUCE, like, partial=partial, sources=sources, to=to)

    def signal(self, to: Sequence[int], length_of: Block | None = None) -> None:
        """Send an empty message, from which the receivers can `learn` a block's length."""
        if to:
            self._add(Verb.SIGNAL, length_of, to=to)

    def wait(self, ranks: Sequence[int]) -> None:
        """Take a signal from each of `ranks`."""
        if ranks:
            self._add(Verb.WAIT, sources=[Source(rank) for rank in ranks])

    def learn(self, block: Block, source: Source) -> None:
        """Make `block` as long as the block that `source` belongs to. A message stays queued."""
        self._add(Verb.LEARN, block, sources=[source])

    def place(self, block: Block) -> None:
        """Find memory for a held block, or for all of another's buffer, once lengths are known."""
        self._add(Verb.PLACE, block)

    def pack(self, bundle: Block, blocks: Sequence[Block]) -> None:
        """Make a held block of these. Of a large input it has only the length."""
        self._add(Verb.PACK, bundle, sources=[Source(block=block) for block in blocks])

    def unpack(self, bundle: Block, blocks: Sequence[Block]) -> None:
        """Make these held blocks the ones in a bundle that has arrived whole."""
        self._add(Verb.UNPACK, bundle, sources=[Source(block=block) for block in blocks])

    def offer(self, to: Sequence[int]) -> None:
        """Let ranks on this host work on this one's input and output where they are."""
        self._add(Verb.OFFER, to=to)

    def meet(self, ranks: Iterable[int], block: Block) -> None:
        """Reduce a block of the inputs that `ranks` offer into that block of all their outputs.

        If one of them sends anything else, the call starts over with its ordinary plan.
        """
        self._add(Verb.MEET, block, sources=self.contributions(ranks, block))

    def _add(
        self,
        verb: Verb,
        block: Block | None = None,
        *,
        writes: bool = False,
        partial: bool = False,
        sources: Sequence[Source] = (),
        to: Sequence[int] = (),
    ) -> None:
        step = Step(verb, self.stage, block, writes, partial, tuple(sources), tuple(to))
        self._steps.append(step)
