"""Checks the agreement over all interleavings, crash points and wrong suspicions.

    python tests/recovery/interleavings.py 3 4

It explores `View.next_message` and `View.recipients`, which are the code that runs. A state has the
messages that each rank has sent, and the decision if any rank has made one. In a step, a rank looks
at any one message that each other rank has sent it, or none, and suspects whom it likes. That
covers every delay, cut link and freeze, and more: a real rank never goes back to an older message.
It may also learn that a rank has exited, before or after that rank's last message had been sent.

No step may make a second decision, or a wrong one. With suspicion only of the dead, the living must
also get to a decision, whoever crashes next, and all be in it.

Two things keep the states few. A crash that nobody has seen is only slowness, so a state has just
the facts that its steps depended on, and one with more facts than its like is skipped. And a
decided message is not kept, since it is checked that whoever reads one does nothing but copy it.
A rank that has decided answers any message with that, so each must write to those that it awaits.

With wrong suspicion a leader may name any witnesses, in any order, which would multiply the states.
So there a vote may have gone to any ranks, and to which is again a fact: the leader can count it as
told to a rank, or that rank can learn of the voter's exit without it, but not both. Any rank may
also read any message there, as when a timeout has passed.
"""

import collections
import functools
import itertools
import sys
import time

from coterie._recovery.agreement import Message, Outcome, View

TRUSTED, SUSPECTED, EXITED = range(3)
# Facts about one rank. It has crashed; its last message has gone to all; that message never will.
DEAD, SENT, CUT = 1, 2, 4
MOST_RANKS = 5
FACT_BITS = 3 + 2 * MOST_RANKS**2


class ViolationError(AssertionError):
    pass


def about(rank, facts):
    return facts << FACT_BITS * rank


def of(rank, facts):
    return facts >> FACT_BITS * rank & (1 << FACT_BITS) - 1


def told(ballot, witness):
    """The fact that a rank's vote went to that witness. The next bit says that it did not."""
    return 8 << 2 * (ballot * MOST_RANKS + witness)


def flags_of(rank):
    """Each rank lacks its own bit, so an AND shows exactly whose flags went into it."""
    return ~(1 << rank)


def fewest(facts):
    """Those that contain no other."""
    return [each for each in facts if not any(f != each and f & each == f for f in facts)]


class Explorer:
    """With `accurate`, only the dead are suspected."""

    def __init__(self, size, view=View, accurate=False):
        self.size, self.view, self.accurate = size, view, accurate
        ranks = range(size)
        self.relevant = [
            DEAD
            | SENT
            | CUT
            | sum({told(r, me) for r in ranks} | {told(me, r) << 1 for r in ranks})
            for me in ranks
        ]
        self.histories = [()]  # A state refers to them by their place here.
        for name in ("extended", "order", "sent_to", "sights", "steps", "moves", "check_copying"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def run(self):
        """The number of states.

        Each step adds a message or the decision, so they come in layers.
        """
        layer, count = {((0,) * self.size, None): {0}}, 0
        while layer:
            following = collections.defaultdict(set)
            for (sent, decision), ways in layer.items():
                for facts in fewest(ways):
                    count += 1
                    if self.accurate and decision is None:
                        self.check_progress(sent, facts)
                    for state, more in self.successors(sent, decision, facts):
                        following[state].add(more)
            layer = following
        return count

    def successors(self, sent, decision, facts):
        for me in range(self.size):
            if of(me, facts) & DEAD:
                continue
            others = (r for r in range(self.size) if r != me)
            mask = self.relevant[me]
            sights = tuple(self.sights(me, r, sent[r], of(r, facts) & mask) for r in others)
            for message, needs in self.steps(me, self.last(sent[me]), (), sights):
                after = (facts | needs) & ~about(me, SENT)
                if not message.decided:
                    longer = (*sent[:me], self.extended(sent[me], message), *sent[me + 1 :])
                    yield (longer, decision), after
                    continue
                self.check_decision(message.vote, sent, decision, after)
                if decision is None:
                    yield (sent, message.vote), after | about(me, SENT)

    def last(self, history):
        return (None, *self.histories[history])[-1]

    def extended(self, history, message):
        self.histories.append((*self.histories[history], message))
        return len(self.histories) - 1

    def order(self, rank, message):
        return self.view(rank, [None] * self.size, set(), set()).recipients(message)

    def sent_to(self, me, rank, history):
        return (None, *(each for each in self.histories[history] if me in self.order(rank, each)))

    def sights(self, me, rank, history, facts):
        """What `me` may know of `rank`: each a message, a standing, and the facts that it takes."""
        everything = (None, *self.histories[history])
        latest = everything[-1]
        is_last = latest is not None and self.order(rank, latest)[-1] == me
        readable = dict.fromkeys(
            self.sent_to(me, rank, history) if self.accurate else everything, 0
        )
        if is_last:
            readable[latest] = SENT
            if facts & CUT:
                del readable[latest]
        found = [(message, TRUSTED, needs) for message, needs in readable.items()]
        found += [(message, SUSPECTED, n | DEAD * self.accurate) for message, n in readable.items()]
        # It reads the last message that came its way. The very last may have been cut short.
        for messages, needs in (
            (everything, DEAD),
            (everything[:-1] * (not facts & SENT), DEAD | CUT),
        ):
            for message in reversed(messages):
                if message in readable:
                    found.append((message, EXITED, needs | readable[message]))
                if message is None or (more := self.missing(me, rank, message, facts)) is None:
                    break
                needs |= more
        return frozenset(
            (seen, standing, about(rank, needs | more))
            for message, standing, needs in found
            for seen, more in self.with_witnesses(me, rank, message, facts)
        )

    def missing(self, me, rank, message, facts):
        """The facts that it takes for `me` not to get a message that was sent whole, or None."""
        if me in self.order(rank, message):
            return None
        if self.accurate or message.ballot != message.leader:
            return 0
        return None if facts & told(message.ballot, me) else told(message.ballot, me) << 1

    def with_witnesses(self, me, rank, message, facts):
        """What a leader may read of a vote for it."""
        yield message, 0
        if self.accurate or message is None or message.ballot != me:
            return
        able = [r for r in range(me + 1, self.size) if r != rank and not facts & told(me, r) << 1]
        for count in range(1, len(able) + 1):
            for named in itertools.combinations(able, count):
                yield message._replace(witnesses=named), sum(told(me, r) for r in named)

    def steps(self, me, own, chosen, rest):
        """Each new message that `me` can come to, with the facts that it takes."""
        if not rest:
            message = self.moves(me, (*chosen[:me], (own, TRUSTED), *chosen[me:]))
            return () if message is None else ((message, 0),)
        ways = collections.defaultdict(set)
        for seen, standing, needs in rest[0]:
            self.check_copying(me, own, len(chosen) + (len(chosen) >= me), standing)
            for message, more in self.steps(me, own, (*chosen, (seen, standing)), rest[1:]):
                ways[message].add(needs | more)
        return tuple((message, needs) for message in ways for needs in fewest(ways[message]))

    def moves(self, me, sights):
        """The next message, or None if it stays the same."""
        suspects = {rank for rank, (_, standing) in enumerate(sights) if standing != TRUSTED}
        exited = {rank for rank, (_, standing) in enumerate(sights) if standing == EXITED}
        view = self.view(me, [n for n, _ in sights], suspects, exited)
        message = view.next_message(flags_of(me))
        if not set(message.witnesses) - {me} <= set(self.order(me, message)):
            raise ViolationError(f"rank {me} doesn't tell the witnesses of {message}")
        if not self.accurate:
            message = message._replace(witnesses=())
        if message != sights[me][0]:
            return message
        if not set(view.awaited()) <= set(self.order(me, message)):
            raise ViolationError(f"rank {me} awaits a rank that it has not sent {message}")
        return None

    def check_copying(self, me, own, decider, standing):
        sights = [(None, TRUSTED)] * self.size
        decision = Outcome((), 12345)
        sights[me] = own, TRUSTED
        sights[decider] = Message(flags_of(decider), vote=decision, decided=True), standing
        message = self.moves(me, tuple(sights))
        if message is None or not message.decided or message.vote != decision:
            raise ViolationError(f"a decision that is not copied, by rank {me} with {own}")

    def check_decision(self, outcome, sent, earlier, facts):
        members = set(range(self.size)) - set(outcome.absent)
        if earlier not in (None, outcome):
            self.fail(f"two decisions, {earlier} and {outcome}", sent, facts)
        if not all(sent[rank] for rank in members):
            self.fail("a member that never came", sent, facts)
        if ~outcome.flags != sum(1 << rank for rank in members):
            self.fail("flags that are not the members'", sent, facts)
        if self.accurate and not all(of(rank, facts) & DEAD for rank in outcome.absent):
            self.fail("a living rank left out", sent, facts)

    def check_progress(self, sent, facts):
        """Messages are finite, so all decide unless some crashes leave nobody able to move."""
        fates = [self.fates(rank, sent[rank], of(rank, facts)) for rank in range(self.size)]
        for missed in itertools.product(*fates):
            living = [rank for rank in range(self.size) if missed[rank] is None]
            # A majority must get by without news of an exit, as when the others are frozen.
            for dead in [EXITED] * bool(living) + [SUSPECTED] * (2 * len(living) > self.size):
                if not any(self.moves(me, self.all_read(me, sent, missed, dead)) for me in living):
                    self.fail(f"a deadlock of ranks {living}", sent, facts)

    def fates(self, rank, history, facts):
        """None if it lives, or else the ranks that its last message doesn't reach."""
        order = self.order(rank, self.last(history)) if history and not facts & SENT else []
        cuts = [order[count:] for count in range(len(order))]
        return [None] * (not facts & DEAD) + [[]] * (not facts & CUT) + cuts

    def all_read(self, me, sent, missed, dead):
        return tuple(
            (self.last(history), TRUSTED)
            if rank == me
            else (self.sent_to(me, rank, history)[-1], TRUSTED)
            if lost is None
            else (self.sent_to(me, rank, history)[-1 - (me in lost)], dead)
            for rank, (history, lost) in enumerate(zip(sent, missed, strict=True))
        )

    def fail(self, what, sent, facts):
        for rank, history in enumerate(sent):
            state = "crashed" if of(rank, facts) & DEAD else "alive"
            what += f"\n  rank {rank}, {state}: {self.histories[history]}"
        raise ViolationError(what)


def main():
    for size in map(int, sys.argv[1:]):
        for accurate, mode in [(True, "crashes"), (False, "crashes and wrong suspicion")]:
            began = time.process_time()
            states = Explorer(size, accurate=accurate).run()
            seconds = time.process_time() - began
            print(
                f"{size} ranks, {mode}: {states:,} states in {seconds:.0f} s, no fault", flush=True
            )


if __name__ == "__main__":
    main()
