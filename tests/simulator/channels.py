"""The channels of native/engine/channel.cpp, at their least forgiving.

The ring is taken to wrap wherever that wastes the most, since earlier calls leave it anywhere.
The kernel buffers nothing: a TCP message is in its sender's backlog until it has been received.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from coterie._plans.cost import Capacity, most_bundled
from coterie._plans.topology import Topology
from simulator.roles import Content

# As in native/transport.
_SLOT = 128
_INLINE = 96
_FRAMING = 64  # A header, and the gap that TCP may leave behind it.


class Kind(Enum):
    DATA = auto()
    PARTIAL = auto()
    SIGNAL = auto()
    OFFER = auto()


class Message(msgspec.Struct, gc=False):
    """Chunk number `chunk`, of `size` bytes, of a block of `total`."""

    kind: Kind
    heard: int  # A bit for each rank whose signature the sender has checked, at whatever hand.
    total: int = 0
    content: Content | None = None
    chunk: int = 0
    size: int = 0
    lent: bool = False
    hold: int = 0  # The ring can't be reused beyond here until this is released.


class Wait(NamedTuple):
    what: str
    rank: int


class Channels:
    """Every rank's outbox. `moves` counts the messages posted and released.

    If there is a `log`, each message adds its sender, its phase, its step and its block's length.
    """

    def __init__(self, topology: Topology, capacity: Capacity, log: list | None = None) -> None:
        self.capacity, self.most_bundled, self.log = capacity, most_bundled(topology), log
        self.moves = 0
        self.outboxes = [
            Outbox(self, topology.host_of(rank) if topology.shared else [rank])
            for rank in range(topology.size)
        ]
        self.queues = [outbox.queues for outbox in self.outboxes]


class Outbox:
    """What one rank has sent, and its receivers have not released."""

    def __init__(self, channels: Channels, local: Sequence[int]) -> None:
        self.local = frozenset(local)
        self.queues: defaultdict[int, list[Message]] = defaultdict(list)
        self._channels = channels
        self._depth, self._most_backlog = channels.capacity.depth, channels.capacity.ring
        self.ring = channels.capacity.ring
        self._head = self._tail = self._largest = self._backlog = 0

    def post(self, to: Sequence[int], message: Message) -> Wait | None:
        """Queue a message for all of `to`, or say why not yet."""
        queues, local = self.queues, self.local
        size = 0 if message.lent else message.size
        remote = 0
        for rank in to:
            remote += rank not in local
            # A group with no channel of its own has that limit for remote ranks too.
            if len(queues[rank]) >= self._depth:
                return Wait(f"one of its {self._depth} slots to be released by", rank)
        if remote and self._backlog + size > self._most_backlog:
            waiting = (rank for rank in queues if queues[rank] and rank not in local)
            slowest = max(waiting, key=lambda rank: len(queues[rank]), default=to[0])
            return Wait(f"its TCP backlog of {self._backlog} bytes to be read by", slowest)
        message.hold = self._head
        if size > _INLINE:  # TCP needs the room too, to reduce into, though it doesn't use it up.
            if size > self._largest:
                self._largest = size
            end = self._head + self._largest + size
            if end - self._tail > self.ring:
                held = ((queues[rank][0].hold, rank) for rank in local if queues[rank])
                self._tail, slowest = min(held, default=(self._head, to[0]))
                if end - self._tail > self.ring:
                    return Wait(f"room in its ring of {self.ring} bytes, held by", slowest)
            if remote < len(to):
                self._head += (size + _SLOT - 1) & -_SLOT
        self._backlog += remote * (_FRAMING + size)
        for rank in to:
            queues[rank].append(message)
        self._channels.moves += 1
        return None

    def release(self, reader: int) -> None:
        message = self.queues[reader].pop(0)
        if reader not in self.local:
            self._backlog -= _FRAMING + message.size
        self._channels.moves += 1

    def unsettled(self, borrowers: Iterable[int]) -> Wait | None:
        """What keeps a call from returning once its last step has run."""
        for rank in borrowers:
            if self.queues[rank]:
                return Wait("what it lent to be released by", rank)
        if self._backlog:
            rank = next(r for r, queue in self.queues.items() if queue and r not in self.local)
            return Wait("its last messages to be read by", rank)
        return None
