"""One simulated rank: native/engine/executor.cpp with formulas in place of bytes.

Chunks of 16-bit floats are half as long and their partial results twice that, so they need no more
room than the chunks here. But a partial result must be received as one, which is checked.
The executor meets in larger pieces than these chunks, which no other rank can tell.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from coterie._plans.steps import IN, Block, Source, Step, Verb
from simulator.channels import Channels, Kind, Message, Wait
from simulator.memory import Memory, Misuse
from simulator.roles import Content, Role

_LEAST_LENT = 4096
_DATA, _PARTIAL, _SIGNAL, _OFFER = Kind
CHUNKED = frozenset([Verb.COPY, Verb.REDUCE, Verb.MEET])
_KINDS = {_DATA: "data", _PARTIAL: "a partial result", _SIGNAL: "a signal", _OFFER: "an offer"}


class PlanError(Exception):
    """The ranks' plans don't do what their specification says."""


class Script(NamedTuple):
    steps: Sequence[Step]
    role: Role


class _Declined(Exception):
    """Some rank's arrays are not shared."""


class Rank:
    """Each verb's method returns False to stall, and must then be safe to repeat."""

    def __init__(
        self, number: int, ranks: Sequence[Rank], channels: Channels, script: Script, lends: bool
    ) -> None:
        self.number = number
        self.wait = Wait("", number)  # Why it last stalled.
        self._ranks = ranks
        self._channels, self._capacity = channels, channels.capacity
        self._outboxes, self._queues = channels.outboxes, channels.queues
        self._outbox = channels.outboxes[number]
        self._scripts = [script]
        self._memory = Memory(number, script.role, self._capacity.chunking)
        self._lends = lends
        self._borrowers: set[int] = set()
        self._heard = 1 << number
        self._step: Step | None = None
        self._chunk = self._phase = 0
        self._large = 1 << len(channels.outboxes)  # It is heard of as a rank is.

    def begin_with(self, script: Script) -> None:
        """Try a plan for shared arrays first."""
        self._scripts.insert(0, script)
        self._memory = Memory(self.number, script.role, self._capacity.chunking)
        self._lends = False  # As in place, which leaves the ring the most to carry.

    def run(self) -> Iterator[bool]:
        """Yields True whenever it stalls."""
        try:
            try:
                yield from self._follow(self._scripts[0].steps)
            except _Declined:
                del self._scripts[0]
                self._memory = Memory(self.number, self._scripts[0].role, self._capacity.chunking)
                yield from self._follow(self._scripts[0].steps)
        except Misuse as misuse:
            raise PlanError(f"{self.whereabouts()} {misuse}") from None
        except IndexError:
            raise PlanError(
                f"{self.whereabouts()} names a block or rank that isn't there"
            ) from None
        self._step = None
        while wait := self._outbox.unsettled(self._borrowers):
            self.wait = wait
            yield True

    def review(self, checks_signatures: bool) -> None:
        """Once all ranks have finished."""
        try:
            self._memory.review()
            for reader, queue in self._outbox.queues.items():
                if queue:
                    raise Misuse(f"leaves {_KINDS[queue[0].kind]} for rank {reader}, unreceived")
            unheard = ~self._heard & (1 << len(self._ranks)) - 1
            if checks_signatures and unheard:
                rank = unheard.bit_length() - 1
                raise Misuse(f"finishes before it has heard from rank {rank}, even at second hand")
        except Misuse as misuse:
            raise PlanError(f"rank {self.number} {misuse}") from None

    def whereabouts(self) -> str:
        if (step := self._step) is None:
            return f"rank {self.number}, after its last step,"
        what = step.verb.name.lower()
        if step.verb in CHUNKED:
            what += f" of chunk {self._chunk} of {step.block}"
        return f"rank {self.number}, at a {what} in stage {step.stage},"

    def _follow(self, steps: Sequence[Step]) -> Iterator[bool]:
        if max(self._memory.lengths[IN], default=0) > self._channels.most_bundled:
            self._heard |= self._large
        starts = [i for i, step in enumerate(steps) if step.verb >= Verb.PHASE]
        for self._phase, (start, stop) in enumerate(itertools.pairwise([-1, *starts, len(steps)])):
            skipped = Verb.SMALL_PHASE if self._heard & self._large else Verb.LARGE_PHASE
            if stop > start + 1 and (start < 0 or steps[start].verb is not skipped):
                yield from self._follow_phase(steps[start + 1 : stop])

    def _follow_phase(self, steps: Sequence[Step]) -> Iterator[bool]:
        stride, memory, verbs = self._capacity.stride, self._memory, _METHODS
        beginning: defaultdict[int, list[Step]] = defaultdict(list)
        continuing: defaultdict[int, list[Step]] = defaultdict(list)
        for step in steps:
            self._step = step
            _, stage, _, _, _, sources, to = step
            if len(to) > 1 and len(set(to)) < len(to):
                raise Misuse("sends twice to one rank, and so into a slot that may be in use")
            if len(sources) > 1:
                senders = [source.rank for source in sources if source.block is None]
                if len(set(senders)) < len(senders):
                    raise Misuse("takes one message twice, and so frees the next one's slot early")
            beginning[stage * stride].append(step)

        number = 0
        while beginning or continuing:
            number = number + 1 if number + 1 in continuing else min(beginning)
            for step in continuing.pop(number, []) + beginning.pop(number, []):
                self._step = step
                self._chunk = chunk = number - step.stage * stride
                while not verbs[step.verb](self, step, chunk):
                    yield True
                if chunk == 0 and step.verb in CHUNKED:
                    block = cast(Block, step.block)
                    for later in range(1, len(memory.cuts[block.buffer][memory.length(block)])):
                        continuing[number + later].append(step)

    def _copy(self, step: Step, chunk: int) -> bool:
        _, _, block, writes, _, (source,), to = step
        assert block
        memory = self._memory
        total = memory.length(block)
        content = self._operand(source, chunk, total)
        if content is None:
            return False
        if to:
            size = memory.cuts[block[0]][total][chunk]
            message = Message(_DATA, self._heard, total, content, chunk, size)
            is_input = source.block is not None and source.block.buffer is IN
            if self._lends and is_input and not writes and size >= _LEAST_LENT:
                message.lent = self.number not in to and self._outbox.local.issuperset(to)
            if not self._post(to, message):
                return False
        if writes:
            memory.write(block, chunk, content)
        if source.block is None and not source.keep:
            self._outboxes[source.rank].release(self.number)
        return True

    def _reduce(self, step: Step, chunk: int) -> bool:
        _, _, block, writes, partial, sources, to = step
        assert block
        total = self._memory.length(block)
        operands = []
        for source in sources:
            if (operand := self._operand(source, chunk, total)) is None:
                return False
            operands.append(operand)
        content = _combine(operands, partial)
        if to:
            size = self._memory.cuts[block[0]][total][chunk]
            kind = _PARTIAL if partial else _DATA
            if not self._post(to, Message(kind, self._heard, total, content, chunk, size)):
                return False
        if writes:
            self._memory.write(block, chunk, content)
        self._release(sources)
        return True

    def _meet(self, step: Step, chunk: int) -> bool:
        block = cast(Block, step.block)
        total = self._memory.length(block)
        memories = []
        for source in step.sources:
            if source.block is None:
                if (message := self._next(source.rank, take_offer=True)) is None:
                    return False
                if message.kind is not _OFFER:
                    raise _Declined
            memories.append((self if source.block else self._ranks[source.rank])._memory)
        given = IN.block(block.number)
        content = _combine([memory.read(given, chunk, total) for memory in memories], False)
        for memory in memories:
            memory.write(block, chunk, content)
        if chunk + 1 == len(self._memory.cuts[block.buffer][total]):
            self._release(step.sources)
        return True

    def _signal(self, step: Step, chunk: int) -> bool:
        total = self._memory.length(step.block) if step.block else 0
        return self._post(step.to, Message(_SIGNAL, self._heard, total))

    def _offer(self, step: Step, chunk: int) -> bool:
        if len(self._scripts) == 1 or not self._outbox.local.issuperset(step.to):
            raise Misuse("offers arrays that aren't shared with all whom it offers them to")
        return self._post(step.to, Message(_OFFER, self._heard, lent=True))

    def _wait(self, step: Step, chunk: int) -> bool:
        for source in step.sources:
            if (message := self._next(source.rank)) is None:
                return False
            if message.kind is not _SIGNAL:
                raise Misuse(f"needs a signal from rank {source.rank}, {_but(message)}")
        self._release(step.sources)
        return True

    def _learn(self, step: Step, chunk: int) -> bool:
        source = step.sources[0]
        if source.block:
            total = self._memory.length(source.block)
        elif message := self._next(source.rank):
            total = message.total
        else:
            return False
        self._memory.learn(cast(Block, step.block), total)
        return True

    def _place(self, step: Step, chunk: int) -> bool:
        self._memory.place(cast(Block, step.block))
        return True

    def _pack(self, step: Step, chunk: int) -> bool:
        blocks = [source.block for source in step.sources]
        self._memory.pack(step.block, blocks, self._channels.most_bundled)
        return True

    def _unpack(self, step: Step, chunk: int) -> bool:
        self._memory.unpack(step.block, [source.block for source in step.sources])
        return True

    def _next(self, sender: int, take_offer: bool = False) -> Message | None:
        queue = self._queues[sender][self.number]
        while queue:
            message = queue[0]
            self._heard |= message.heard
            if take_offer or message.kind is not _OFFER:
                return message
            self._outboxes[sender].release(self.number)
        self.wait = Wait("a message from", sender)
        return None

    def _operand(self, source: Source, chunk: int, total: int) -> Content | None:
        sender, block, partial, _ = source
        if block:
            if partial:
                raise Misuse(f"reads {block} as a partial result")
            return self._memory.read(block, chunk, total)
        if (message := self._next(sender)) is None:
            return None
        kind = _PARTIAL if partial else _DATA
        if message.kind is not kind or message.total != total:
            needed = f"{_KINDS[kind]} for a block of {total} bytes"
            raise Misuse(f"needs {needed} from rank {sender}, {_but(message)}")
        if message.chunk != chunk:
            cause = ", as it has freed the slot too early" if message.chunk > chunk else ""
            raise Misuse(f"gets chunk {message.chunk} from rank {sender} instead{cause}")
        return message.content

    def _post(self, to: Sequence[int], message: Message) -> bool:
        if wait := self._outbox.post(to, message):
            self.wait = wait
            return False
        if self._channels.log is not None:
            self._channels.log.append((self.number, self._phase, self._step, message.total))
        if message.lent:
            self._borrowers.update(to)
        return True

    def _release(self, sources: Sequence[Source]) -> None:
        for sender, block, _, keep in sources:
            if block is None and not keep:
                self._outboxes[sender].release(self.number)


_METHODS = [getattr(Rank, f"_{verb.name.lower()}") for verb in Verb if verb < Verb.PHASE]


def _but(message: Message) -> str:
    length = "" if message.kind is _SIGNAL else f" for a block of {message.total} bytes"
    return f"but the next message is {_KINDS[message.kind]}{length}"


def _combine(operands: list[Content], partial: bool) -> Content:
    formulas, blocks = zip(*operands, strict=True)
    if blocks.count(blocks[0]) < len(blocks):
        other = next(block for block in blocks if block != blocks[0])
        raise Misuse(f"reduces one rank's {blocks[0]} with another's {other}")
    return _formula(formulas, partial), blocks[0]


@functools.lru_cache(maxsize=1024)
def _formula(level: Sequence[str], partial: bool) -> str:
    """What the kernels compute: adjacent pairs, level by level, an odd last one carried up."""
    while len(level) > 1:
        pairs = [f"({left}+{right})" for left, right in zip(level[::2], level[1::2], strict=False)]
        level = [*pairs, *level[2 * len(pairs) :]]
    if partial:
        return level[0]
    return f"final{level[0]}" if level[0].startswith("(") else f"final({level[0]})"
