"""How ranks agree on who is left, as a pure function: no clocks, no sockets.

It is Paxos in which each rank may lead once, in rank order. A rank's whole state is its `Message`,
which it sends whenever it changes: a leader to all, and any other rank to its leader.

1. A rank follows the lowest rank that it doesn't suspect, and never goes back to a lower one.
2. A leader waits until those that it doesn't suspect follow it. If they are a quorum it votes: as
   the highest leader that it has heard of did, or else for these ranks and the AND of their flags.
3. Its followers copy that vote. When a quorum has, it decides, and whoever hears of that does too.

Suspicion may be wrong. It costs the suspect its place, and never gives two decisions.

A quorum is more than half of the ranks that are not known to have exited. Ranks differ in whom they
know that of, so two quorums need not meet. These rules close the gap.

- A leader names as *witnesses* the later ranks that may not vote, and could yet lead. A vote counts
  only if it went to each of those first, so they read it before they learn of the voter's exit.
- A rank also tells the earlier leaders when it goes on to a later one, and they get no credit for
  its exit. A leader says that it leads before it votes.

So a rank that neither votes nor has exited costs one more message from each voter.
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
    witnesses: tuple[int, ...] = ()  # As the leader of `ballot` named them.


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
        last = self.messages[self.me]
        own = last or Message(flags)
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
                named = max(lead.witnesses, own.witnesses if own.ballot == leader else (), key=len)
                return own._replace(ballot=leader, vote=lead.vote, witnesses=named)
        elif own != last and self.me > 0:
            return own
        elif own.ballot == self.me:
            if self.is_quorum(self.voters()):
                return own._replace(decided=True)
            return own._replace(witnesses=self.witnesses(own.witnesses))
        elif not self.awaited() and self.is_quorum(followers := self.followers()):
            vote = self.earlier_vote() or self.fresh_vote(followers, own.flags)
            return own._replace(ballot=self.me, vote=vote, witnesses=self.witnesses(()))
        return own

    def recipients(self, message: Message) -> list[int]:
        """The order in which to send `message`."""
        if message.leader == self.me:
            return [rank for rank in range(len(self.messages)) if rank != self.me]
        first = {*range(message.leader), *message.witnesses} - {self.me, message.leader}
        return [*sorted(first), message.leader]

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
        if own is None or own.ballot != self.me:
            return [r for r, message in self._later() if not message or message.leader < self.me]
        vote = self.me, own.witnesses
        return [
            rank
            for rank, message in self._later()
            if not message
            or (message.leader <= self.me and (message.ballot, message.witnesses) != vote)
        ]

    def followers(self) -> list[int]:
        return [
            self.me,
            *(r for r, message in self._later() if message and message.leader == self.me),
        ]

    def voters(self) -> list[int]:
        """Those whose votes went to every later rank that may know of none."""
        unheard = set(self._unheard())
        return [
            self.me,
            *(
                rank
                for rank, message in self._later()
                if message and message.ballot == self.me and unheard.issubset(message.witnesses)
            ),
        ]

    def witnesses(self, named: Collection[int]) -> tuple[int, ...]:
        lost = (rank for rank in self._unheard() if not self.trusts(rank) or self._went_on(rank))
        return tuple(sorted({*named, *lost}))

    def is_quorum(self, ranks: Collection[int]) -> bool:
        if self.min_size is not None:
            return len(ranks) >= self.min_size
        return 2 * len(ranks) > len(self.messages) - self.credited_exits()

    def credited_exits(self) -> int:
        return sum(map(self.is_credited, self.exited))

    def is_credited(self, rank: int) -> bool:
        return rank in self.exited and not self._went_on(rank)

    def earlier_vote(self) -> Outcome | None:
        latest = max(filter(None, self.messages), key=operator.attrgetter("ballot"), default=None)
        return None if latest is None else latest.vote

    def fresh_vote(self, followers: Collection[int], own_flags: int) -> Outcome:
        absent = tuple(sorted(set(range(len(self.messages))).difference(followers)))
        flags = (message.flags for rank in followers if (message := self.messages[rank]))
        return Outcome(absent, functools.reduce(operator.and_, flags, own_flags))

    def _went_on(self, rank: int) -> bool:
        message = self.messages[rank]
        return message is not None and message.leader > self.me

    def _unheard(self) -> list[int]:
        """The later ranks that have not voted with this one, and may have led or may yet."""
        return [
            rank
            for rank, message in enumerate(self.messages)
            if rank > self.me
            and not (message and message.ballot == self.me)
            and not self.is_credited(rank)
        ]

    def _later(self) -> list[tuple[int, Message | None]]:
        """The trusted ranks that could follow this one, with their messages."""
        later = range(self.me + 1, len(self.messages))
        return [(rank, self.messages[rank]) for rank in later if self.trusts(rank)]
