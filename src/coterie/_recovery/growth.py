"""The members' side of `grow`.

Members and newcomers start a new world, as at `init`. The members then agree, in their old group,
whether they all have. If so they enter a barrier of the new one, which tells the newcomers.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import itertools
import math
import secrets
import socket
import time
from typing import NamedTuple

from coterie._bootstrap import sockets
from coterie._bootstrap import token as tokens
from coterie._bootstrap.launchers.own import ElasticRankInfo
from coterie._bootstrap.rank_info import LocalAddress, RankInfo
from coterie._bootstrap.rendezvous import SETTLING_TIME, WARN_AFTER
from coterie._errors import CoterieError, DeadlineError, PeerLostError, name_ranks
from coterie._founding import found
from coterie._log import logger
from coterie._recovery import news
from coterie._recovery.door import MEETING_TIME, Door, Ticket
from coterie._recovery.group import AnyGroup, Flag, decide, next_name
from coterie._runtime.layout import Lineage
from coterie._runtime.protocol import GroupLike

LAG = MEETING_TIME + 2 * SETTLING_TIME
"""How much later than another, beyond the group's timeout, a rank may learn that a start failed."""

_ROUND_TIME = 2.0  # What rank 0 may spend at the door while the others wait for its word.

# Small groups that keep old worlds open. A rank that was left out of one must be able to learn so
# when it wakes, and not conclude that all the others have exited.
_sentries: collections.deque[GroupLike] = collections.deque(maxlen=8)


class _Word(enum.Enum):
    """What rank 0 tells the others when it has no ticket for them."""

    ENOUGH = enum.auto()
    WAIT = enum.auto()


class _Overdue(NamedTuple):
    """Its word when the time is up."""

    missing: list[int]  # The job's first numbers that no member or newcomer has.


def grow(group: AnyGroup, info: RankInfo, least: int, timeout: float) -> AnyGroup:
    """`info` has the door."""
    deadline = time.monotonic() + timeout
    patience = min(timeout, group._timeout) + _ROUND_TIME
    warn_at = time.monotonic() + WARN_AFTER if timeout < math.inf else math.inf
    lack = f"it has {group.size} ranks and needs {least}, and too few newcomers came"
    has_failed = False
    while True:
        is_spent = has_failed and time.monotonic() >= deadline
        with _Usher(group, info, least, deadline) as usher:
            word: Ticket | _Word | _Overdue = _Word.WAIT
            while word is _Word.WAIT:
                if time.monotonic() >= warn_at:
                    logger().warning("%r has waited %.0f s in grow: %s", group, WARN_AFTER, lack)
                    warn_at = math.inf
                plan = usher.plan(is_spent) if group.rank == 0 else None
                word = group.broadcast_object(plan, timeout=patience)
            if isinstance(word, _Overdue):
                advice = "Start more, or pass a lower min_size."
                if word.missing and isinstance(info, ElasticRankInfo):
                    advice = f"No replacement for {name_ranks(word.missing)} got in."
                raise DeadlineError(
                    f"grow in group {group._name!r} timed out after {timeout:g} s: {lack} to "
                    f"{info.address}. {advice}"
                )
            if not isinstance(word, Ticket):
                return group
            began = time.monotonic()
            if (grown := _move(group, word, info, usher)) is not None:
                return grown
        if group.size >= least:
            return group
        # A frozen newcomer may have used up all the time. One that always fails must not stall it.
        if not has_failed:
            deadline += time.monotonic() - began
        has_failed = True


def start_world(
    kind: type[AnyGroup], ticket: Ticket, meeting: RankInfo, lineage: Lineage, timeout: float
) -> AnyGroup:
    world = found(kind, meeting, timeout, ticket.transport, lineage.token)
    world._name = ticket.name
    world._lineage = dataclasses.replace(
        lineage, generation=ticket.generation, numbers=ticket.numbers, has_ghosts=False
    )
    return world


def _move(group: AnyGroup, ticket: Ticket, info: RankInfo, usher: _Usher) -> AnyGroup | None:
    """The new world, or None if a newcomer has kept it from starting."""
    lineage = dataclasses.replace(group._lineage, joined=False, rank_info=info)
    with contextlib.ExitStack() as on_failure:
        grown = None
        try:
            meeting = ticket.rank_info(group.rank, usher.let_in(ticket), usher.watch)
            grown = start_world(type(group), ticket, meeting, lineage, group._timeout)
            on_failure.enter_context(grown)
        except CoterieError as error:
            logger().warning("%r could not grow: %s", group, error)
        usher.close()
        flags = 0 if grown is None else Flag.HAS_GROWN
        # A member that answers may still be waiting for the start. One that doesn't is frozen.
        silent_timeout = 0 if grown is None else group._timeout
        outcome = decide(group, "grow", flags, group._timeout + LAG, silent_timeout=silent_timeout)
        succeeded = not outcome.absent and outcome.flags & Flag.HAS_GROWN
        if grown is not None and not succeeded:
            news.left_out(grown, range(group.size, grown.size), group.generation)
        if outcome.absent:
            raise PeerLostError(
                f"grow in group {group._name!r} has lost {name_ranks(outcome.absent)}. "
                "Call shrink, and then grow again.",
                outcome.absent,
            )
        if grown is None or not succeeded:
            return None
        on_failure.pop_all()
    news.admitted(grown, grown.generation)
    if group._lineage.has_ghosts:
        _sentries.append(group._child((group.rank,), f"sentry#{ticket.generation}"))
    # All members hold this group now, whatever becomes of it. Its next call will raise again.
    with contextlib.suppress(PeerLostError, DeadlineError):
        grown.barrier(timeout=max(group._timeout, SETTLING_TIME))
    return grown


class _Usher(contextlib.ExitStack):
    """Rank 0's work at the door, for one attempt. On other ranks it only watches the group."""

    def __init__(self, group: GroupLike, info: RankInfo, least: int, deadline: float) -> None:
        super().__init__()
        self._group, self._info, self._least, self._deadline = group, info, least, deadline
        self._door: Door | None = None
        self._listener: socket.socket | None = None
        self._has_warned = False

    def plan(self, is_spent: bool) -> Ticket | _Word | _Overdue:
        """`is_spent` if those who wait have had their chance."""
        if isinstance(self._info, ElasticRankInfo):
            news.wanted()
        size, wishes = self._group.size, [] if is_spent else self._attend()
        if wishes and size + len(wishes) >= self._least:
            return self._ticket(wishes)
        if size >= self._least:
            return _Word.ENOUGH
        if time.monotonic() < self._deadline:
            return _Word.WAIT
        return _Overdue(sorted(set(range(self._info.size)).difference(self._group.ranks, wishes)))

    def let_in(self, ticket: Ticket) -> socket.socket | None:
        """Returns the listener at which they will all meet."""
        if self._door is not None:
            self._door.hand_out(ticket)
        return self._listener

    def watch(self) -> None:
        if lost := self._group.lost:
            raise PeerLostError(f"it lost {name_ranks(lost)} meanwhile", lost)
        if self._door is not None:
            self._door.check_guests()

    def _attend(self) -> list[int]:
        if self._door is None:
            try:
                self._door = Door(self._info.address, tokens.find(self._group._lineage.token))
            except CoterieError as error:  # An earlier rank 0 may be frozen with its door open.
                if not self._has_warned:
                    logger().warning("%r can take in no newcomers: %s", self._group, error)
                self._has_warned = True
                time.sleep(0.1)
                return []
            self.callback(self._door.close)
        self._door.attend()
        return self._door.wishes()

    def _ticket(self, wishes: list[int]) -> Ticket:
        group, job = self._group, secrets.token_hex(16)
        host, port = self._listen(job)
        transport = group._directory.members[group._directory.rank].transport
        numbers = _numbers(group.ranks, wishes, self._info.size)
        generation, name = group.generation + 1, next_name(group)
        return Ticket(job, host, port, numbers, generation, name, transport, self._info.size)

    def _listen(self, job: str) -> tuple[str, int]:
        """Where the members are to come. Newcomers come to the address that they have used."""
        if isinstance(self._info.address, LocalAddress):
            self._listener = self.enter_context(LocalAddress(job).listen())
            return "", 0
        assert self._door is not None
        directory, addresses = self._group._directory, self._door.addresses()
        host = directory.endpoints[directory.rank][0] if any(directory.hosts) else addresses[0]
        only = host if set(addresses) == {host} else None
        self._listener = self.enter_context(sockets.listen_tcp(only, 0))
        return host, self._listener.getsockname()[1]


def _numbers(members: list[int], wishes: list[int], first_size: int) -> list[int]:
    """Everyone's entry in `Group.ranks`."""
    numbers = list(members)
    fresh = (n for n in itertools.count(first_size) if n not in numbers and n not in wishes)
    for wish in wishes:
        numbers.append(wish if wish >= 0 and wish not in numbers else next(fresh))
    return numbers
