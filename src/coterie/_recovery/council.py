"""Runs a group's agreements: it carries the notes, and judges whom to suspect and when."""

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

from coterie import _failures
from coterie._bootstrap.rendezvous import WARN_AFTER
from coterie._errors import CoterieError, DeadlineError, PeerLostError, name_ranks
from coterie._failures import Cause
from coterie._native import agreement as native
from coterie._recovery.agreement import Note, Outcome, View
from coterie._runtime import reports
from coterie._runtime.protocol import GroupLike
from coterie._system.waiting import TICK

SILENCE = 3.0
"""After a failure, a rank whose service thread has not answered for this long is left out."""

_FIRST_LOOK = 0.02
# A longer gap between two looks at the clock may be this process's own freeze, and doesn't count.
_LONGEST_GAP = 0.25
# Before an error, for notes and news that are on their way.
_LAST_WORD = 0.5
# With nothing wrong in sight, those still at work get this long before a shrink fails their calls.
_COURTESY = 1.0


class Request(NamedTuple):
    """`insists` if the caller has no more use for the group as it is.

    `silent_timeout` is a shorter timeout for ranks that don't answer at all.
    """

    call: str
    flags: int
    timeout: float
    insists: bool = False
    min_size: int | None = None
    silent_timeout: float = math.inf


class _Letter(msgspec.Struct, array_like=True):
    number: int
    note: Note
    overdue: bool


_decoder = msgspec.msgpack.Decoder(_Letter)


@dataclasses.dataclass
class _Minutes:
    """One agreement so far. They outlast a call that gives up, so that the next can take it up."""

    notes: dict[int, Note] = dataclasses.field(default_factory=dict)
    overdue: set[int] = dataclasses.field(default_factory=set)  # Ranks whose timeout has passed.
    insisted: bool = False  # This rank came with a request that insists.


@dataclasses.dataclass
class Council:
    """What a rank keeps from one agreement of a group to the next."""

    number: int = 1
    absent: frozenset[int] = frozenset()  # Left out for good.
    exited: set[int] = dataclasses.field(default_factory=set)
    minutes: dict[int, _Minutes] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(_Minutes)
    )
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def decide(self, group: GroupLike, request: Request) -> Outcome:
        if group.rank in self.absent or native.is_evicted(group):
            raise reports.left_out(group)
        if not self.lock.acquire(blocking=False):
            raise group._busy_error()
        try:
            outcome = _Sitting(self, group, request).run()
        finally:
            self.lock.release()
        if group.rank in self.absent:
            raise reports.left_out(group)
        return outcome


class _Sitting:
    """One call's part in an agreement. Its times are seconds for which it has been awake."""

    def __init__(self, council: Council, group: GroupLike, request: Request) -> None:
        self.council, self.group, self.request = council, group, request
        self.minutes = council.minutes[council.number]
        self.gone: dict[int, _failures.Blame] = {}
        self.given_up: set[int] = set()
        self.summoned: set[int] = set()
        self.signs: dict[int, tuple[int, float]] = {}  # Each rank's latest answer, and its time.
        self.troubled = self.warned = False
        self.now = self.changed = 0.0
        self.hopeless_since = math.inf

    def run(self) -> Outcome:
        native.enter(self.group, self.council.number)
        self._collect()
        if self.minutes.insisted and not self.request.insists:
            raise CoterieError(
                f"{self.request.call} can't follow a shrink of group {self.group._name!r} that has "
                "not returned: the other ranks may yet complete it. Call shrink again."
            )
        self.minutes.insisted = self.request.insists
        self.minutes.overdue.discard(self.group.rank)
        clock, next_look = time.monotonic(), _FIRST_LOOK
        resend = self.group.rank in self.minutes.notes  # An interrupt may have cut that short.
        while True:
            news = self._collect()
            while True:
                view = self._view()
                note = view.next_note(self.request.flags)
                if note.decided:
                    return self._conclude(view, note)
                if note == view.notes[view.me] and not resend:
                    break
                self._post(view, note)
                resend = False
            if self.now >= next_look:
                self._look_around(view)
                next_look = self.now + TICK
                continue
            native.await_news(self.group, news, next_look - self.now)
            before, clock = clock, time.monotonic()
            self.now += min(clock - before, _LONGEST_GAP)

    def _collect(self) -> int:
        news, letters, ends, broken = native.collect(self.group)
        for sender, data in letters:
            letter = _decoder.decode(data)
            if letter.number >= self.council.number:
                minutes = self.council.minutes[letter.number]
                minutes.notes[sender] = letter.note
                (minutes.overdue.add if letter.overdue else minutes.overdue.discard)(sender)
                self.changed = self.now
        if len(ends) > len(self.gone):
            self.gone = {blame.rank: blame for blame in reports.blames(self.group, ends)}
            self._confirm_exits()
        self.troubled |= broken or bool(ends)
        return news

    def _confirm_exits(self) -> None:
        for rank, blame in self.gone.items():
            if rank not in self.council.exited and _has_exited(self.group, blame):
                self.council.exited.add(rank)

    def _view(self) -> View:
        notes = [self.minutes.notes.get(rank) for rank in range(self.group.size)]
        suspects = self.council.absent.union(self.gone, self.given_up, self.council.exited)
        return View(self.group.rank, notes, suspects, self.council.exited, self.request.min_size)

    def _post(self, view: View, note: Note) -> None:
        self.minutes.notes[view.me] = note
        self.changed = self.now
        self._send(view, note, self.council.absent)

    def _send(self, view: View, note: Note, but: Collection[int]) -> None:
        letter = _Letter(self.council.number, note, view.me in self.minutes.overdue)
        ranks = [rank for rank in view.recipients(note) if rank not in but]
        native.post(self.group, ranks, msgspec.msgpack.encode(letter))

    def _conclude(self, view: View, note: Note) -> Outcome:
        assert note.vote is not None
        council, absent = self.council, frozenset(note.vote.absent)
        native.evict(self.group, sorted(absent - council.absent - {view.me}))
        self._send(view, note, absent)
        council.absent, council.number = absent, council.number + 1
        del council.minutes[council.number - 1]
        return note.vote

    def _look_around(self, view: View) -> None:
        """Fetch those who have not come, give up on those who won't, and raise if that is all."""
        self._confirm_exits()
        trusted = {rank for rank in range(self.group.size) if view.trusts(rank)}
        late = trusted - self.minutes.notes.keys()
        silences = {rank: self._silence(rank) for rank in late.union(view.awaited())}
        if late:
            native.heed_ancestors(self.group, self.request.call)
            self._summon(late)
        overdue = self.now - self.request.timeout
        if overdue >= 0 and view.me not in self.minutes.overdue:
            self.minutes.overdue.add(view.me)
            self._post(view, self.minutes.notes[view.me])

        lost = set(late) if self.minutes.overdue else set()
        impatient = self.request.insists or self.now >= self.request.silent_timeout
        if self.troubled or impatient or self.minutes.overdue:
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
            if self.now >= self.hopeless_since + _LAST_WORD:
                raise self._give_up(view, trusted, set())
        elif stuck or (lost and overdue >= _LAST_WORD):
            raise self._give_up(view, trusted, lost)
        if self.now >= WARN_AFTER and self.request.timeout < math.inf and not self.warned:
            self.warned = True
            self.group._warn(self.request.call, self.now, self._hold_ups(late or view.awaited()))

    def _silence(self, rank: int) -> float:
        """For how long that rank's service thread has not answered."""
        answer, ahead = native.sound_out(self.group, rank)
        if rank not in self.signs or self.signs[rank][0] != answer:
            self.signs[rank] = answer, self.now
        # It waits for this rank in a collective, which came before this call in its order.
        self.troubled |= ahead and rank not in self.minutes.notes
        return self.now - self.signs[rank][1]

    def _summon(self, late: set[int]) -> None:
        if self.troubled or (self.request.insists and self.now >= _COURTESY):
            why = f"it has gone on to {self.request.call}"
            native.summon(self.group, sorted(late - self.summoned), why)
            self.summoned |= late

    def _hold_ups(self, ranks: Collection[int]) -> _failures.Found:
        def cause(rank: int) -> Cause:
            if self.now - self.signs.get(rank, (0, self.now))[1] >= _LAST_WORD / 2:
                return Cause.SILENT
            return Cause.SLOW if rank in self.minutes.notes else Cause.ABSENT

        return [(self.group._ranks[rank], cause(rank), "") for rank in sorted(ranks)]

    def _give_up(self, view: View, trusted: set[int], late: set[int]) -> CoterieError:
        request, group = self.request, self.group
        # The others are not to leave anybody out for the sake of a call that is over.
        self.minutes.overdue.discard(view.me)
        self._post(view, self.minutes.notes[view.me])
        need = f"min_size is {request.min_size}"
        if request.min_size is None:
            need = f"it takes more than half of the {group.size - len(view.exited)} ranks "
            need += "that may be alive, or the others could form a second group"
        where = f"{request.call} in group {group._name!r}"
        words = f"That leaves {name_ranks(trusted - late)}, and {need}."
        error: CoterieError
        if view.is_quorum(trusted):
            hold_ups = _failures.hold_ups(reports.blames(group, self._hold_ups(late)))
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


def _has_exited(group: GroupLike, end: _failures.Blame) -> bool:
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
