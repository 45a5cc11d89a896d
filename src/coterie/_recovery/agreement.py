"""How ranks agree on who is left, as a pure function: no clocks, no sockets.

It is Paxos in which each rank may lead once, in rank order. A rank's whole state is its `Message`,
which it sends to all the others whenever it changes.

1. A rank follows the lowest rank that it doesn't suspect, and never goes back to a lower one.
2. A leader waits until those that it doesn't suspect follow it. If they are a quorum it votes: as
   the highest leader that it has heard of did, or else for these ranks and the AND of their flags.
3. Its followers copy that vote. When a quorum has, it decides, and whoever hears of that does too.

Suspicion may be wrong. It costs the suspect its place, and never gives two decisions.

A quorum is more than half of the ranks that are not known to have exited. Ranks differ in whom they
know that of, so two quorums need not meet. Two rules close the gap. A message goes to its sender's
leader last, so any other rank reads a message that a leader has counted before it learns of that
sender's exit. And a leader gets no credit for the exit of a rank that had gone on to a later one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence, Set
from typing import NamedTuple


class Outcome(NamedTuple):
    absent: tuple[int, ...]
    flags: int  # The bits that all the others had set.


class Message(NamedTuple):
    flags: int
    leader: int = 0
    ballot: int = -1  # The leader whose `vote` this is.
    vote: Outcome | None = None
    decided: bool = False


class View(NamedTuple):
    """What rank `me` knows. `messages` has the latest of each rank, its own included.

    `exited` is part of `suspects`, and has only ranks whose messages have all been read. `min_size`
    replaces the rule for a quorum.
    """

    me: int
    messages: Sequence[Message | None]
    suspects: Set[int]
    exited: Set[int]
    min_size: int | None = None

    def next_message(self, flags: int) -> Message:
        """This rank's message after one step. If it has changed, send it before taking another."""
        own = self.messages[self.me] or Message(flags)
        if own.decided:
            return own
        for message in self.messages:
            if message is not None and message.decided:
                return own._replace(vote=message.vote, decided=True)
        leader = self.leader()
        own = own._replace(leader=leader)
        if leader != self.me:
            lead = self.messages[leader]
            if lead is not None and lead.ballot == leader:
                return own._replace(ballot=leader, vote=lead.vote)
        elif own.ballot == self.me:
            return own._replace(decided=self.is_quorum(self.voters()))
        elif not self.awaited() and self.is_quorum(followers := self.followers()):
            vote = self.earlier_vote() or self.fresh_vote(followers, own.flags)
            return own._replace(ballot=self.me, vote=vote)
        return own

    def recipients(self, message: Message) -> list[int]:
        """The order in which to send `message`."""
        others = (rank for rank in range(len(self.messages)) if rank != self.me)
        return sorted(others, key=lambda rank: rank == message.leader)

    def leader(self) -> int:
        own = self.messages[self.me]
        return next(r for r in range(own.leader if own else 0, self.me + 1) if self.trusts(r))

    def trusts(self, rank: int) -> bool:
        return rank not in self.suspects

    def awaited(self) -> list[int]:
        """The ranks that this one needs to hear from."""
        if (leader := self.leader()) != self.me:
            return [leader]
        own = self.messages[self.me]
        voted = own is not None and own.ballot == self.me
        return [
            rank
            for rank, message in self._later()
            if message is None or (message.ballot if voted else message.leader) < self.me
        ]

    def followers(self) -> list[int]:
        return [
            self.me,
            *(r for r, message in self._later() if message and message.leader == self.me),
        ]

    def voters(self) -> list[int]:
        return [
            self.me,
            *(r for r, message in self._later() if message and message.ballot == self.me),
        ]

    def is_quorum(self, ranks: Collection[int]) -> bool:
        if self.min_size is not None:
            return len(ranks) >= self.min_size
        return 2 * len(ranks) > len(self.messages) - self.credited_exits()

    def credited_exits(self) -> int:
        last_messages = (self.messages[rank] for rank in self.exited)
        return sum(message is None or message.leader <= self.me for message in last_messages)

    def earlier_vote(self) -> Outcome | None:
        latest = max(filter(None, self.messages), key=operator.attrgetter("ballot"), default=None)
        return None if latest is None else latest.vote

    def fresh_vote(self, followers: Collection[int], own_flags: int) -> Outcome:
        absent = tuple(sorted(set(range(len(self.messages))).difference(followers)))
        flags = (message.flags for rank in followers if (message := self.messages[rank]))
        return Outcome(absent, functools.reduce(operator.and_, flags, own_flags))

    def _later(self) -> list[tuple[int, Message | None]]:
        """The trusted ranks that could follow this one, with their messages."""
        later = range(self.me + 1, len(self.messages))
        return [(rank, self.messages[rank]) for rank in later if self.trusts(rank)]
