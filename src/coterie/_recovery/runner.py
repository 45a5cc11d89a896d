"""Runs the protocol of `agreement.py` for a group: carries messages, and detects failures."""

from __future__ import annotations

import collections
import dataclasses
import math
import socket
import threading
import time
from collections.abc import Collection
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
    number: int
    message: Message
    overdue: bool


_decoder = msgspec.msgpack.Decoder(_Envelope)


@dataclasses.dataclass
class _Progress:
    """What is known of one agreement. It outlasts a call that raises, so a retry can resume."""

    messages: dict[int, Message] = dataclasses.field(default_factory=dict)
    overdue: set[int] = dataclasses.field(default_factory=set)  # Ranks whose timeout has passed.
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
        self.summoned: set[int] = set()
        # Each rank's latest answer, and its time.
        self.last_answers: dict[int, tuple[int, float]] = {}
        self.has_failure = self.warned = False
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
        for sender, data in envelopes:
            envelope = _decoder.decode(data)
            if envelope.number >= self.agreements.number:
                progress = self.agreements.progress[envelope.number]
                progress.messages[sender] = envelope.message
                (progress.overdue.add if envelope.overdue else progress.overdue.discard)(sender)
                self.changed = self.now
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
        suspects = self.agreements.absent.union(self.gone, self.given_up, self.agreements.exited)
        return View(
            self.group.rank, messages, suspects, self.agreements.exited, self.request.min_size
        )

    def _post(self, view: View, message: Message) -> None:
        self.progress.messages[view.me] = message
        self.changed = self.now
        self._send(view, message, self.agreements.absent)

    def _send(self, view: View, message: Message, but: Collection[int]) -> None:
        envelope = _Envelope(self.agreements.number, message, view.me in self.progress.overdue)
        ranks = [rank for rank in view.recipients(message) if rank not in but]
        native.post(self.group, ranks, msgspec.msgpack.encode(envelope))

    def _conclude(self, view: View, message: Message) -> Outcome:
        assert message.vote is not None
        agreements, absent = self.agreements, frozenset(message.vote.absent)
        native.evict(self.group, sorted(absent - agreements.absent - {view.me}))
        self._send(view, message, absent)
        agreements.absent, agreements.number = absent, agreements.number + 1
        del agreements.progress[agreements.number - 1]
        return message.vote

    def _check_peers(self, view: View) -> None:
        """Summon the late ranks, suspect those that time out, and raise if no quorum is left."""
        self._confirm_exits()
        trusted = {rank for rank in range(self.group.size) if view.trusts(rank)}
        late = trusted - self.progress.messages.keys()
        silences = {rank: self._silence(rank) for rank in late.union(view.awaited())}
        if late:
            native.heed_ancestors(self.group, self.request.call)
            self._summon(late)
        overdue = self.now - self.request.timeout
        if overdue >= 0 and view.me not in self.progress.overdue:
            self.progress.overdue.add(view.me)
            self._post(view, self.progress.messages[view.me])

        lost = set(late) if self.progress.overdue else set()
        impatient = self.request.force or self.now >= self.request.silent_timeout
        if self.has_failure or impatient or self.progress.overdue:
            lost |= {rank for rank, silence in silences.items() if silence >= SILENCE}
        # Some rank is there but doesn't go on, as after an interrupt.
        if stuck := min(overdue, self.now - self.changed) >= 2 * SILENCE:
            lost.update(view.awaited())
        # Without a quorum nothing is gained by suspecting them, and they may yet come.
        if lost and view.is_quorum(trusted - lost):
            self.given_up |= lost
            self.changed = self.now
        elif not view.is_quorum(trusted):
            self.hopeless_since = min(self.hopeless_since, self.now)
            if self.now >= self.hopeless_since + _DRAIN_SECONDS:
                raise self._give_up(view, trusted, set())
        elif stuck or (lost and overdue >= _DRAIN_SECONDS):
            raise self._give_up(view, trusted, lost)
        if self.now >= WARN_AFTER and self.request.timeout < math.inf and not self.warned:
            self.warned = True
            self.group._warn(self.request.call, self.now, self._hold_ups(late or view.awaited()))

    def _silence(self, rank: int) -> float:
        """For how long that rank's service thread has not answered."""
        answer, ahead = native.sound_out(self.group, rank)
        if rank not in self.last_answers or self.last_answers[rank][0] != answer:
            self.last_answers[rank] = answer, self.now
        # It waits for this rank in a collective, which came before this call in its order.
        self.has_failure |= ahead and rank not in self.progress.messages
        return self.now - self.last_answers[rank][1]

    def _summon(self, late: set[int]) -> None:
        if self.has_failure or (self.request.force and self.now >= _FORCE_AFTER):
            why = f"it has gone on to {self.request.call}"
            native.summon(self.group, sorted(late - self.summoned), why)
            self.summoned |= late

    def _hold_ups(self, ranks: Collection[int]) -> failures.Found:
        def cause(rank: int) -> Cause:
            if self.now - self.last_answers.get(rank, (0, self.now))[1] >= _DRAIN_SECONDS / 2:
                return Cause.SILENT
            return Cause.SLOW if rank in self.progress.messages else Cause.ABSENT

        return [(self.group._ranks[rank], cause(rank), "") for rank in sorted(ranks)]

    def _give_up(self, view: View, trusted: set[int], late: set[int]) -> CoterieError:
        request, group = self.request, self.group
        # Withdraw this rank's timeout, so that the others don't evict anyone because of it.
        self.progress.overdue.discard(view.me)
        self._post(view, self.progress.messages[view.me])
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
