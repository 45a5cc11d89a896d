"""Runs the protocol of `agreement.py` for a group: carries messages, and detects failures.

A rank watches only its leader, so that an agreement needs no link between two other ranks. If that
one is missing it watches the next ones too. The first rank that is not missing, the *chair*,
watches all: it alone can tell whether a quorum would be left without the missing. If there is none
it raises an alarm, and then each rank looks for itself.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import socket
import threading
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec

from coterie._bootstrap.rendezvous import WARN_AFTER
from coterie._errors import CoterieError, DeadlineError, PeerLostError, name_ranks
from coterie._native import agreement as native
from coterie._recovery.agreement import Message, Outcome, View
from coterie._runtime import failures, reports
from coterie._runtime.failures import Cause
from coterie._runtime.protocol import GroupLike
from coterie._system.waiting import TICK

SILENCE = 3.0
"""After a failure, a rank whose service thread has not answered for this long is left out."""

_FIRST_LOOK = 0.02
# A longer gap between two looks at the clock may be this process's own freeze, and doesn't count.
_LONGEST_GAP = 0.25
# How long to wait for messages in flight before raising.
_DRAIN_SECONDS = 0.5
# If nothing has failed, busy ranks get this long before a shrink fails their calls.
_FORCE_AFTER = 1.0
# Long enough for a rank that runs to answer, even on a new link and a crowded host.
_ANSWER_SECONDS = 0.5


class AgreementRequest(NamedTuple):
    """The arguments of one agreement.

    `force`: fail the group's pending calls so that the other ranks join this shrink.
    `silent_timeout` is a shorter timeout for ranks that don't answer at all.
    """

    call: str
    flags: int
    timeout: float
    force: bool = False
    min_size: int | None = None
    silent_timeout: float = math.inf


class _Envelope(msgspec.Struct, array_like=True):
    message: Message
    overdue: bool  # Its sender's timeout has passed, or one that made it take the lead.
    alarm: bool


_decoder = msgspec.msgpack.Decoder(_Envelope)


@dataclasses.dataclass
class _Progress:
    """What is known of one agreement. It outlasts a call that raises, so a retry can resume."""

    messages: dict[int, Message] = dataclasses.field(default_factory=dict)
    overdue: set[int] = dataclasses.field(default_factory=set)  # Ranks whose timeout has passed.
    alarms: set[int] = dataclasses.field(default_factory=set)  # Chairs that have found no quorum.
    forced: bool = False  # This rank's request had `force` set.


@dataclasses.dataclass
class Agreements:
    """What a rank keeps from one agreement of a group to the next."""

    number: int = 1
    absent: frozenset[int] = frozenset()  # Left out for good.
    exited: set[int] = dataclasses.field(default_factory=set)
    progress: dict[int, _Progress] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(_Progress)
    )
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def decide(self, group: GroupLike, request: AgreementRequest) -> Outcome:
        if group.rank in self.absent or native.is_evicted(group):
            raise reports.left_out(group)
        if not self.lock.acquire(blocking=False):
            raise group._busy_error()
        try:
            outcome = _Attempt(self, group, request).run()
        finally:
            self.lock.release()
        if group.rank in self.absent:
            raise reports.left_out(group)
        return outcome


class _Attempt:
    """One call's part in an agreement. Its clock leaves out time for which the process froze."""

    def __init__(self, agreements: Agreements, group: GroupLike, request: AgreementRequest) -> None:
        self.agreements, self.group, self.request = agreements, group, request
        self.progress = agreements.progress[agreements.number]
        self.gone: dict[int, failures.Blame] = {}
        self.given_up: set[int] = set()
        self.laggards: set[int] = set()  # They have followed this rank, but don't vote.
        self.come: set[int] = set()  # As their answers say.
        self.told_overdue: set[int] = set()
        # Each watched rank's latest answer, and its time.
        self.last_answers: dict[int, tuple[int, float]] = {}
        self.unanswered: set[int] = set()  # They have not yet had the time to.
        self.has_failure = self.has_summoned = self.warned = False
        self.now = self.changed = 0.0
        self.hopeless_since = math.inf

    def run(self) -> Outcome:
        native.enter(self.group, self.agreements.number)
        self._collect()
        if self.progress.forced and not self.request.force:
            raise CoterieError(
                f"{self.request.call} can't follow a shrink of group {self.group._name!r} that has "
                "not returned: the other ranks may yet complete it. Call shrink again."
            )
        self.progress.forced = self.request.force
        self.progress.overdue.discard(self.group.rank)
        self.progress.alarms.discard(self.group.rank)
        clock, next_look = time.monotonic(), _FIRST_LOOK
        resend = self.group.rank in self.progress.messages  # An interrupt may have cut that short.
        while True:
            version = self._collect()
            while True:
                view = self._view()
                message = view.next_message(self.request.flags)
                if message.decided:
                    return self._conclude(view, message)
                if message == view.messages[view.me] and not resend:
                    break
                self._post(view, message)
                resend = False
            if self.now >= next_look:
                self._check_peers(view)
                next_look = self.now + TICK
                continue
            native.await_news(self.group, version, next_look - self.now)
            before, clock = clock, time.monotonic()
            self.now += min(clock - before, _LONGEST_GAP)

    def _collect(self) -> int:
        version, envelopes, ends, broken = native.collect(self.group)
        for sender, number, data in envelopes:
            if number >= self.agreements.number:
                envelope, progress = _decoder.decode(data), self.agreements.progress[number]
                progress.messages[sender] = envelope.message
                (progress.overdue.add if envelope.overdue else progress.overdue.discard)(sender)
                (progress.alarms.add if envelope.alarm else progress.alarms.discard)(sender)
                self.changed = self.now
                self.laggards.discard(sender)
        if len(ends) > len(self.gone):
            self.gone = {blame.rank: blame for blame in reports.blames(self.group, ends)}
            self._confirm_exits()
        self.has_failure |= broken or bool(ends)
        return version

    def _confirm_exits(self) -> None:
        for rank, blame in self.gone.items():
            if rank not in self.agreements.exited and _has_exited(self.group, blame):
                self.agreements.exited.add(rank)

    def _view(self) -> View:
        messages = [self.progress.messages.get(rank) for rank in range(self.group.size)]
        suspects = self.agreements.absent.union(
            self.gone, self.given_up, self.laggards, self.agreements.exited
        )
        return View(
            self.group.rank, messages, suspects, self.agreements.exited, self.request.min_size
        )

    def _post(self, view: View, message: Message) -> None:
        self.progress.messages[view.me] = message
        self.changed = self.now
        ranks = view.recipients(message)
        if message.leader != view.me and (witnesses := set(message.witnesses) & set(ranks[:-1])):
            # The link to a witness may be new, and the leader must not get the vote before it.
            self._send(view, ranks[:-1])
            end = time.monotonic() + _ANSWER_SECONDS / 2
            while not native.has_left_for(self.group, sorted(witnesses)) and time.monotonic() < end:
                time.sleep(0.002)
            ranks = ranks[-1:]
        self._send(view, ranks)

    def _send(self, view: View, ranks: Iterable[int]) -> None:
        """Send this rank's latest message. More ranks than need it may always have it."""
        progress, me = self.progress, view.me
        took_over = progress.messages[me].leader == me and any(r < me for r in self.given_up)
        overdue = me in progress.overdue or (took_over and bool(progress.overdue))
        envelope = _Envelope(progress.messages[me], overdue, me in progress.alarms)
        members = [rank for rank in ranks if rank != me and rank not in self.agreements.absent]
        native.post(self.group, members, self.agreements.number, msgspec.msgpack.encode(envelope))

    def _conclude(self, view: View, message: Message) -> Outcome:
        assert message.vote is not None
        agreements, absent = self.agreements, frozenset(message.vote.absent)
        native.evict(self.group, sorted(absent - agreements.absent - {view.me}))
        # Whoever waits for this rank follows it, or has written to it, or will.
        writers = self.progress.messages
        waiting = [
            rank
            for rank in range(self.group.size)
            if (not writers[rank].decided if rank in writers else message.leader == view.me)
            and rank != view.me
            and rank not in absent
        ]
        decision = msgspec.msgpack.encode(_Envelope(message, False, False))
        native.conclude(self.group, waiting, agreements.number, decision)
        agreements.absent, agreements.number = absent, agreements.number + 1
        del agreements.progress[agreements.number - 1]
        return message.vote

    def _check_peers(self, view: View) -> None:
        """Summon the late ranks, suspect those that time out, and raise if no quorum is left."""
        self._confirm_exits()
        self.unanswered = {
            rank
            for rank in self.unanswered
            if self.now - self.last_answers[rank][1] < _ANSWER_SECONDS
        }
        progress, overdue = self.progress, self.now - self.request.timeout
        if overdue >= 0:
            progress.overdue.add(view.me)
        trusted = {rank for rank in range(self.group.size) if view.trusts(rank)} | self.laggards
        silences, sees_all = self._watch(view, trusted, overdue)
        late = {rank for rank in silences if self._is_late(rank)}
        self._fetch_late(view, late, sees_all)
        if overdue >= 0:
            lower = (rank for rank in silences if rank < view.me)
            untold = {*view.recipients(progress.messages[view.me]), *lower} - self.told_overdue
            self.told_overdue |= untold
            self._send(view, sorted(untold))

        lost = late - self.unanswered if progress.overdue else set()
        impatient = self.request.force or self.now >= self.request.silent_timeout
        if self.has_failure or impatient or progress.overdue:
            lost |= {rank for rank, silence in silences.items() if silence >= SILENCE}
        # Some rank is there but doesn't go on, as after an interrupt.
        if stuck := min(overdue, self.now - self.changed) >= 2 * SILENCE:
            lost.update(view.awaited(), self.laggards)
        self._follow_chair(view, lost)
        self._name_laggards(view)
        if not view.is_quorum(trusted):
            self._raise_alarm(view)
            self.hopeless_since = min(self.hopeless_since, self.now)
            if self.now >= self.hopeless_since + _DRAIN_SECONDS:
                raise self._give_up(view, trusted, set())
        elif sees_all and not self.unanswered and (stuck or lost):
            # Without a quorum nothing is gained by suspecting them, and they may yet come.
            if lost and view.is_quorum(trusted - lost):
                self.given_up |= lost
                self.laggards -= lost
                self.changed = self.now
            elif stuck or overdue >= _DRAIN_SECONDS:
                raise self._give_up(view, trusted, lost)
            else:
                self._raise_alarm(view)
        if self.now >= WARN_AFTER and self.request.timeout < math.inf and not self.warned:
            self.warned = True
            self.group._warn(self.request.call, self.now, self._hold_ups(late or view.awaited()))

    def _watch(
        self, view: View, trusted: set[int], overdue: float
    ) -> tuple[dict[int, float], bool]:
        """Sound ranks out. Returns how long each has been silent, and whether it looked at all."""
        lower = [rank for rank in range(view.leader(), view.me) if rank in trusted]

        def is_missing(rank: int) -> bool:
            if rank not in self.last_answers:
                return False
            is_silent = self.now - self.last_answers[rank][1] >= min(_ANSWER_SECONDS, SILENCE)
            is_late = self._is_late(rank) and rank not in self.unanswered
            return is_silent or (is_late and bool(self.progress.overdue))

        missing = len(list(itertools.takewhile(is_missing, lower)))
        sees_all = missing == len(lower) or bool(self.progress.alarms) or overdue >= SILENCE
        # A whole host may be missing, so the number doubles.
        ranks = {*lower[: 2 * missing + 1], *self._skipped(view)}
        if sees_all:
            ranks |= {*view.awaited(), *filter(self._is_late, trusted)}
        return {rank: self._silence(rank) for rank in ranks}, sees_all

    def _is_late(self, rank: int) -> bool:
        return rank not in self.progress.messages and rank not in self.come

    def _silence(self, rank: int) -> float:
        """For how long that rank's service thread has not answered."""
        answer, ahead, has_come = native.sound_out(self.group, rank)
        if rank not in self.last_answers:
            self.last_answers[rank] = answer, self.now
            self.unanswered.add(rank)
        elif self.last_answers[rank][0] != answer:
            self.last_answers[rank] = answer, self.now
            self.unanswered.discard(rank)
        if has_come:
            self.come.add(rank)
        # It waits for this rank in a collective, which came before this call in its order.
        self.has_failure |= ahead and self._is_late(rank)
        return self.now - self.last_answers[rank][1]

    def _fetch_late(self, view: View, late: set[int], sees_all: bool) -> None:
        # A leader votes as soon as all have come.
        may_be_late = not sees_all and self.progress.messages[view.me].ballot != view.leader()
        if late or (may_be_late and self.now >= _ANSWER_SECONDS):
            native.heed_ancestors(self.group, self.request.call)
        must_come = self.has_failure or (self.request.force and self.now >= _FORCE_AFTER)
        if (late or may_be_late) and must_come and not self.has_summoned:
            self.has_summoned = True
            native.summon(self.group, f"it has gone on to {self.request.call}")

    def _skipped(self, view: View) -> set[int]:
        """The trusted ranks before the last earlier one that has said that it leads."""
        messages = self.progress.messages.items()
        leaders = [r for r, each in messages if each.leader == r < view.me and view.trusts(r)]
        return set(filter(view.trusts, range(view.leader(), max(leaders, default=0))))

    def _follow_chair(self, view: View, lost: set[int]) -> None:
        """A chair takes the lead only if a quorum is left, so this rank need not look."""
        if (skipped := self._skipped(view)) and skipped <= lost:
            self.given_up |= skipped
            self.changed = self.now

    def _name_laggards(self, view: View) -> None:
        """Once this rank has voted, a suspect loses no place, and only becomes a witness."""
        own = self.progress.messages[view.me]
        if own.ballot != view.me or self.now < self.changed + _ANSWER_SECONDS:
            return
        voted = [rank for rank, each in self.progress.messages.items() if each.ballot == view.me]
        if view.is_quorum(voted):
            self.laggards.update(set(view.awaited()).difference(voted))

    def _raise_alarm(self, view: View) -> None:
        if not self.progress.alarms:
            self.progress.alarms.add(view.me)
            self._send(view, range(self.group.size))

    def _hold_ups(self, ranks: Collection[int]) -> failures.Found:
        def cause(rank: int) -> Cause:
            if self.now - self.last_answers.get(rank, (0, self.now))[1] >= _DRAIN_SECONDS / 2:
                return Cause.SILENT
            return Cause.ABSENT if self._is_late(rank) else Cause.SLOW

        return [(self.group._ranks[rank], cause(rank), "") for rank in sorted(ranks)]

    def _give_up(self, view: View, trusted: set[int], late: set[int]) -> CoterieError:
        request, group = self.request, self.group
        # Withdraw this rank's timeout, so that the others don't evict anyone because of it.
        self.progress.overdue.discard(view.me)
        self.progress.alarms.add(view.me)
        self._send(view, range(group.size))
        need = f"min_size is {request.min_size}"
        if request.min_size is None:
            need = f"it takes more than half of the {group.size - len(view.exited)} ranks "
            need += "that may be alive, or the others could form a second group"
        where = f"{request.call} in group {group._name!r}"
        words = f"That leaves {name_ranks(trusted - late)}, and {need}."
        error: CoterieError
        if view.is_quorum(trusted):
            hold_ups = failures.hold_ups(reports.blames(group, self._hold_ups(late)))
            message = f"{where} timed out after {request.timeout:g} s: {hold_ups}\n{words}"
            error = DeadlineError(f"{message} Calling it again takes up the wait.", sorted(late))
        else:
            lost = sorted(view.suspects)
            if request.min_size is None:
                words += " If they can't, pass min_size= to shrink."
            first = self.gone.get(lost[0])
            place = (first.host, first.pid, first.text or None) if first else ()
            error = PeerLostError(f"{where} has lost {name_ranks(lost)}\n{words}", lost, *place)
        members = group._directory.members
        error._awaited_pids = [members[group._ranks[r]].pid for r in late.union(view.suspects)]
        return error


def _has_exited(group: GroupLike, end: failures.Blame) -> bool:
    """Whether a rank that is gone can take no more part, on any side of a partition."""
    directory, rank = group._directory, group._ranks[end.rank]
    if end.cause == Cause.UNREACHABLE:
        return False
    if end.cause == Cause.LEFT or directory.is_near(rank):
        return True
    # A link is also reset by a living rank that gave it up during a partition.
    try:
        socket.create_connection(directory.endpoints[rank], _LONGEST_GAP).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
