"""One rank's buffers in a simulation, which refuse every use that its role doesn't allow."""

from __future__ import annotations

import functools
import re
import sys
from collections import Counter
from collections.abc import Sequence

from coterie._plans.cost import Chunking
from coterie._plans.steps import DESCRIPTORS_IN, DESCRIPTORS_OUT, HELD, IN, OUT, Block, Buffer
from simulator.roles import Content, Role


class Misuse(Exception):
    """Something that a rank does wrong, in words that follow its name."""


class Cuts(dict[int, tuple[int, ...]]):
    """The sizes of the chunks that a block of each length travels in."""

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(chunking: Chunking | None) -> Cuts:
        return Cuts(chunking)

    def __init__(self, chunking: Chunking | None) -> None:
        self._chunking = chunking

    def __missing__(self, total: int) -> tuple[int, ...]:
        each = total
        if self._chunking:
            least, most, pieces = self._chunking
            each = min(max((1 << (total - 1).bit_length()) // pieces, least), most)
        starts = range(0, total, each) if total else [0]
        self[total] = sizes = tuple(min(each, total - start) for start in starts)
        return sizes


_UNCUT = Cuts(None)


class Memory:
    """An output chunk is written once, with its final content. So a count stands for the data."""

    def __init__(self, rank: int, role: Role, chunking: Chunking | None) -> None:
        self._held_lengths: dict[int, int] = {}
        self._held: dict[int, Content | None] = {}  # Those that have memory.
        self._held_chunks: dict[int, int] = {}
        data = role.inputs, role.outputs, self._held_lengths
        self.lengths = (*data, role.descriptors, role.arriving_descriptors)
        self.cuts = (*[Cuts.of(chunking)] * len(data), _UNCUT, _UNCUT)
        self._name = str(rank)
        self._in_place = role.in_place
        self._expected = {OUT: role.expected, DESCRIPTORS_OUT: role.expected_descriptors}
        self._written = {buffer: [0] * len(self.lengths[buffer]) for buffer in self._expected}
        # For each buffer that is yet to be placed, the blocks whose lengths have been learned.
        self._unplaced: dict[Buffer, set[int]] = {}
        if role.learns:
            self._unplaced = {buffer: set() for buffer in self._expected if self.lengths[buffer]}

    def length(self, block: Block) -> int:
        buffer, number = block
        known = self._held_lengths if buffer is HELD else self._unplaced.get(buffer)
        if known is not None and number not in known:
            raise Misuse(f"uses the length of {block} before it has learned it")
        return self.lengths[buffer][number]

    def learn(self, block: Block, length: int) -> None:
        buffer, number = block
        if buffer is HELD:
            self._held_lengths[number] = length
            return
        if buffer not in self._unplaced:
            raise Misuse(f"learns the length of {block}, whose place is fixed already")
        if length != (right := self.lengths[buffer][number]):
            raise Misuse(f"learns that {block} has {length} bytes, but it should have {right}")
        self._unplaced[buffer].add(number)

    def place(self, block: Block) -> None:
        buffer, number = block
        if buffer is HELD:
            self.length(block)
            self._held[number], self._held_chunks[number] = None, 0
            return
        if buffer not in self._unplaced:
            raise Misuse(f"places {buffer.name}, whose place is fixed already")
        if unknown := set(range(len(self.lengths[buffer]))) - self._unplaced.pop(buffer):
            first = buffer.block(min(unknown))
            raise Misuse(f"places {buffer.name} before it has learned the length of {first}")

    def read(self, block: Block, chunk: int, total: int) -> Content:
        buffer, number = block
        if buffer is IN or buffer is DESCRIPTORS_IN:
            content = self._name, block
            overwritten = self._in_place and buffer is IN and self._written[OUT][number] > chunk
            if overwritten and self._expected[OUT][number] != content:
                raise Misuse(f"reads {block}, which a call in place has overwritten by now")
        elif buffer is HELD and self._held_chunks.get(number, 0) > chunk:
            content = self._held[number]
        elif buffer is not HELD and self._written[buffer][number] > chunk:
            content = self._expected[buffer][number]
        else:
            raise Misuse(f"reads {block} before anything is written there")
        if (length := self.lengths[buffer][number]) != total:
            raise Misuse(f"reads {block}, which has {length} bytes, as a block of {total}")
        return content

    def write(self, block: Block, chunk: int, content: Content) -> None:
        buffer, number = block
        if buffer is HELD:
            if number not in self._held:
                raise Misuse(f"writes to {block} before it has placed it")
            self._held[number], self._held_chunks[number] = content, chunk + 1
            return
        if buffer not in self._written:
            raise Misuse(f"writes to {block}, which is the caller's input")
        if buffer in self._unplaced:
            raise Misuse(f"writes to {block} before it has placed {buffer.name}")
        if content != self._expected[buffer][number]:
            raise Misuse(_difference(block, content, self._expected[buffer][number]))
        written = self._written[buffer]
        if written[number] != chunk:
            raise Misuse(f"writes to {block} twice")
        written[number] = chunk + 1

    def pack(self, bundle: Block, blocks: Sequence[Block], most: int) -> None:
        """A bundle's content is a list of blocks."""
        packed, size = [], 0
        for block in blocks:
            length = self.length(block)
            is_long = block.buffer is IN and length > most
            is_absent = is_long or (block.buffer is HELD and block.number not in self._held)
            packed.append((length, None if is_absent else self._read_whole(block, length)))
            size += -(-(2 * length + 1).bit_length() // 7) + (0 if is_absent else length)
        self._hold(bundle, size, packed)

    def unpack(self, bundle: Block, blocks: Sequence[Block]) -> None:
        packed = self._read_whole(bundle, self.length(bundle))
        if not isinstance(packed, list) or len(packed) != len(blocks):
            raise Misuse(f"takes {bundle} for a bundle of {len(blocks)} blocks, which it is not")
        for block, (length, content) in zip(blocks, packed, strict=True):
            self._hold(block, length, content)

    def _read_whole(self, block: Block, length: int):
        return self.read(block, len(self.cuts[block.buffer][length]) - 1, length)

    def _hold(self, block: Block, length: int, content) -> None:
        self._held_lengths[block.number] = length
        if content is not None:
            self._held[block.number], self._held_chunks[block.number] = content, sys.maxsize

    def review(self) -> None:
        for buffer, written in self._written.items():
            if 0 in written:
                raise Misuse(f"never writes to {buffer.block(written.index(0))}")


def _difference(block: Block, found: Content, expected: Content) -> str:
    has, needs = (Counter(re.findall(r"\d+", formula)) for formula, _ in (found, expected))
    if found[1] != expected[1]:
        fault = "comes from the wrong block"
    elif missing := needs - has:
        fault = f"lacks the contribution of rank {min(missing, key=int)}"
    elif extra := has - needs:
        rank = min(extra, key=int)
        fault = f"counts rank {rank} " + ("twice" if rank in needs else "wrongly")
    elif found[0].count("final") != expected[0].count("final"):
        fault = f"is divided and rounded {found[0].count('final')} times"
    else:
        fault = "is reduced in the wrong order"
    return f"gives {block} a value that {fault}: {_short(found)} and not {_short(expected)}"


def _short(content: Content) -> str:
    formula, block = content
    return f"{block} of {formula if len(formula) <= 100 else formula[:97] + '...'}"
