"""The agreement passes the checker, and the checker fails it once any of its rules is dropped."""

import pathlib
import runpy

import pytest

from coterie._recovery.agreement import View

_checker = runpy.run_path(str(pathlib.Path(__file__).with_name("interleavings.py")))
Explorer, ViolationError = _checker["Explorer"], _checker["ViolationError"]


@pytest.mark.parametrize("accurate", [False, True])
def test_three_ranks_agree_in_every_interleaving(accurate):
    assert Explorer(3, accurate=accurate).run() > 2000


class HalfIsEnough(View):
    def is_quorum(self, ranks):
        return 2 * len(ranks) >= len(self.messages) - self.credited_exits()


class SuspectsCountAsExited(View):
    def credited_exits(self):
        return len(self.suspects)


class ExitsDoNotCount(View):
    def credited_exits(self):
        return 0


class ForgetsEarlierVotes(View):
    def earlier_vote(self):
        return None


class TakesTheLowestVote(View):
    def earlier_vote(self):
        votes = [message for message in self.messages if message and message.vote]
        return min(votes, key=lambda message: message.ballot).vote if votes else None


class GoesBackToALowerLeader(View):
    def leader(self):
        return next(rank for rank in range(self.me + 1) if self.trusts(rank))


class DecidesOnItsOwnVote(View):
    def voters(self):
        return self.followers()


class WaitsForNobody(View):
    def awaited(self):
        return []


class NamesNoWitness(View):
    def witnesses(self, named):
        return ()


class IgnoresFlags(View):
    def fresh_vote(self, followers, own_flags):
        return super().fresh_vote(followers, own_flags)._replace(flags=own_flags)


@pytest.mark.parametrize(
    ("variant", "accurate", "fault"),
    [
        (HalfIsEnough, False, "two decisions"),
        (SuspectsCountAsExited, False, "two decisions"),
        (ExitsDoNotCount, True, "a deadlock"),
        (ForgetsEarlierVotes, True, "two decisions"),
        (TakesTheLowestVote, False, "two decisions"),
        pytest.param(GoesBackToALowerLeader, False, "two decisions", marks=pytest.mark.slow),
        (DecidesOnItsOwnVote, False, "two decisions"),
        (WaitsForNobody, True, "a living rank left out"),
        (NamesNoWitness, True, "a deadlock"),
        (IgnoresFlags, True, "flags that are not the members'"),
    ],
)
def test_a_broken_variant_is_rejected(variant, accurate, fault):
    with pytest.raises(ViolationError, match=fault):
        Explorer(3, variant, accurate).run()


class CountsVotesThatWitnessesLack(View):
    def voters(self):
        return [self.me, *(r for r, each in self._later() if each and each.ballot == self.me)]


class TellsItsLeaderFirst(View):
    def recipients(self, message):
        return super().recipients(message)[::-1]


class CreditsEveryExit(View):
    def is_credited(self, rank):
        return rank in self.exited


# The rules about exits matter only from five ranks on, where two quorums can miss each other.


def decisions(view, script):
    """Each line is a step: (rank, whom it suspects, whose exits it knows, how many it then tells).

    It sees all that has been sent to it by those it trusts or knows to have exited.
    """
    inboxes = [[None] * 5 for _ in range(5)]
    for me, suspects, exited, told in script:
        messages = [
            None if rank in suspects else message for rank, message in enumerate(inboxes[me])
        ]
        seen = view(me, messages, {*suspects, *exited}, set(exited))
        message = seen.next_message(1)
        for rank in [me, *seen.recipients(message)[:told]]:
            inboxes[rank][me] = message
    own = [inbox[rank] for rank, inbox in enumerate(inboxes)]
    return {message.vote for message in own if message.decided}


# Ranks 1 and 2 vote with rank 0 and crash, and ranks 3 and 4 hear of that but not from rank 0.
VOTERS_CRASH = [
    *[(rank, [], [], 4) for rank in (1, 2)],
    (0, [3, 4], [], 4),
    *[(rank, [], [], 1) for rank in (1, 2)],
    (0, [3, 4], [], 4),
    *[(rank, [0], [1, 2], 4) for rank in (4, 3, 3, 4, 3)],
]
# The same, but ranks 3 and 4 had followed rank 0, which therefore names no witness at first.
FOLLOWERS_GO_ON = [
    *[(rank, [], [], 4) for rank in (1, 2, 3, 4, 0, 1, 2)],
    (0, [3, 4], [], 0),
    *[(rank, [0], [1, 2], 4) for rank in (4, 3, 3, 4, 3)],
]
# Ranks 3 and 4 vote with rank 2 and crash, and ranks 0 and 1 hear of that but not from rank 2.
DEFECTORS_CRASH = [
    (1, [], [], 4),
    (0, [2, 3, 4], [], 4),
    *[(rank, [0, 1], [], 4) for rank in (3, 4)],
    (0, [2], [3, 4], 4),
    *[(rank, [0, 1], [], 4) for rank in (2, 2, 3, 4, 2)],
    *[(rank, [2], [3, 4], 4) for rank in (1, 0)],
]


@pytest.mark.parametrize(
    ("variant", "script"),
    [
        (TellsItsLeaderFirst, VOTERS_CRASH),
        (CountsVotesThatWitnessesLack, FOLLOWERS_GO_ON),
        (CreditsEveryExit, DEFECTORS_CRASH),
    ],
)
def test_sides_that_know_of_different_exits_form_one_group(variant, script):
    assert len(decisions(View, script)) == 1
    assert len(decisions(variant, script)) == 2
