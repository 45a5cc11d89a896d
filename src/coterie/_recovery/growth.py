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
from coterie._recovery import notify
from coterie._recovery.group import AnyGroup, Flag, decide, next_name
from coterie._recovery.join_listener import RENDEZVOUS_TIME, JoinListener, Ticket
from coterie._runtime.layout import GroupHistory
from coterie._runtime.new_world import found
from coterie._runtime.protocol import GroupLike
from coterie._system.log import logger

LAG = RENDEZVOUS_TIME + 2 * SETTLING_TIME
"""How much later than another, beyond the group's timeout, a rank may learn that a start failed."""

_ROUND_TIME = 2.0  # How long rank 0 may accept newcomers while the others wait for it.

# Small groups that keep old worlds open. A rank that was left out of one must be able to learn so
# when it wakes, and not conclude that all the others have exited.
_old_worlds: collections.deque[GroupLike] = collections.deque(maxlen=8)


class _Decision(enum.Enum):
    """What rank 0 broadcasts when it has no ticket for the others."""

    ENOUGH = enum.auto()
    WAIT = enum.auto()


class _Overdue(NamedTuple):
    """What rank 0 broadcasts when the time is up."""

    missing: list[int]  # The job's first numbers that no member or newcomer has.


def grow(group: AnyGroup, info: RankInfo, least: int, timeout: float) -> AnyGroup:
    """`Group.grow`. Rank 0 listens for newcomers at `info.address`."""
    deadline = time.monotonic() + timeout
    patience = min(timeout, group._timeout) + _ROUND_TIME
    warn_at = time.monotonic() + WARN_AFTER if timeout < math.inf else math.inf
    lack = f"it has {group.size} ranks and needs {least}, and too few newcomers came"
    has_failed = False
    while True:
        is_spent = has_failed and time.monotonic() >= deadline
        with _Admission(group, info, least, deadline) as admission:
            decision: Ticket | _Decision | _Overdue = _Decision.WAIT
            while decision is _Decision.WAIT:
                if time.monotonic() >= warn_at:
                    logger().warning("%r has waited %.0f s in grow: %s", group, WARN_AFTER, lack)
                    warn_at = math.inf
                plan = admission.plan(is_spent) if group.rank == 0 else None
                decision = group.broadcast_object(plan, timeout=patience)
            if isinstance(decision, _Overdue):
                advice = "Start more, or pass a lower min_size."
                if decision.missing and isinstance(info, ElasticRankInfo):
                    advice = f"No replacement for {name_ranks(decision.missing)} got in."
                raise DeadlineError(
                    f"grow in group {group._name!r} timed out after {timeout:g} s: {lack} to "
                    f"{info.address}. {advice}"
                )
            if not isinstance(decision, Ticket):
                return group
            began = time.monotonic()
            if (grown := _move(group, decision, info, admission)) is not None:
                return grown
        if group.size >= least:
            return group
        # A frozen newcomer may have used up all the time. One that always fails must not stall it.
        if not has_failed:
            deadline += time.monotonic() - began
        has_failed = True


def start_world(
    kind: type[AnyGroup], ticket: Ticket, next_info: RankInfo, history: GroupHistory, timeout: float
) -> AnyGroup:
    world = found(kind, next_info, timeout, ticket.network, history.token)
    world._name = ticket.name
    world._history = dataclasses.replace(
        history, generation=ticket.generation, numbers=ticket.numbers, has_live_evicted=False
    )
    return world


def _move(
    group: AnyGroup, ticket: Ticket, info: RankInfo, admission: _Admission
) -> AnyGroup | None:
    """The new world, or None if a newcomer has kept it from starting."""
    history = dataclasses.replace(group._history, joined=False, rank_info=info)
    with contextlib.ExitStack() as on_failure:
        grown = None
        try:
            next_info = ticket.rank_info(group.rank, admission.let_in(ticket), admission.watch)
            grown = start_world(type(group), ticket, next_info, history, group._timeout)
            on_failure.enter_context(grown)
        except CoterieError as error:
            logger().warning("%r could not grow: %s", group, error)
        admission.close()
        flags = 0 if grown is None else Flag.HAS_GROWN
        # A member that answers may still be waiting for the start. One that doesn't is frozen.
        silent_timeout = 0 if grown is None else group._timeout
        outcome = decide(group, "grow", flags, group._timeout + LAG, silent_timeout=silent_timeout)
        succeeded = not outcome.absent and outcome.flags & Flag.HAS_GROWN
        if grown is not None and not succeeded:
            notify.left_out(grown, range(group.size, grown.size), group.generation)
        if outcome.absent:
            raise PeerLostError(
                f"grow in group {group._name!r} has lost {name_ranks(outcome.absent)}. "
                "Call shrink, and then grow again.",
                outcome.absent,
            )
        if grown is None or not succeeded:
            return None
        on_failure.pop_all()
    notify.admitted(grown, grown.generation)
    if group._history.has_live_evicted:
        _old_worlds.append(group._child((group.rank,), f"sentry#{ticket.generation}"))
    # All members hold this group now, whatever becomes of it. Its next call will raise again.
    with contextlib.suppress(PeerLostError, DeadlineError):
        grown.barrier(timeout=max(group._timeout, SETTLING_TIME))
    return grown


class _Admission(contextlib.ExitStack):
    """One attempt to admit newcomers. Rank 0 listens; other ranks only watch for lost members."""

    def __init__(self, group: GroupLike, info: RankInfo, least: int, deadline: float) -> None:
        super().__init__()
        self._group, self._info, self._least, self._deadline = group, info, least, deadline
        self._join_listener: JoinListener | None = None
        self._listener: socket.socket | None = None
        self._has_warned = False

    def plan(self, is_spent: bool) -> Ticket | _Decision | _Overdue:
        """Rank 0's decision for this round. With `is_spent`, it accepts no more newcomers."""
        if isinstance(self._info, ElasticRankInfo):
            notify.wanted()
        size, requested_numbers = self._group.size, [] if is_spent else self._accept_newcomers()
        if requested_numbers and size + len(requested_numbers) >= self._least:
            return self._ticket(requested_numbers)
        if size >= self._least:
            return _Decision.ENOUGH
        if time.monotonic() < self._deadline:
            return _Decision.WAIT
        return _Overdue(
            sorted(set(range(self._info.size)).difference(self._group.ranks, requested_numbers))
        )

    def let_in(self, ticket: Ticket) -> socket.socket | None:
        """Send the newcomers their tickets. Returns rank 0's listener for the next rendezvous."""
        if self._join_listener is not None:
            self._join_listener.hand_out(ticket)
        return self._listener

    def watch(self) -> None:
        if lost := self._group.lost:
            raise PeerLostError(f"it lost {name_ranks(lost)} meanwhile", lost)
        if self._join_listener is not None:
            self._join_listener.check_connected()

    def _accept_newcomers(self) -> list[int]:
        if self._join_listener is None:
            try:
                self._join_listener = JoinListener(
                    self._info.address, tokens.find(self._group._history.token)
                )
            except CoterieError as error:  # An earlier rank 0 may be frozen, and hold the address.
                if not self._has_warned:
                    logger().warning("%r can take in no newcomers: %s", self._group, error)
                self._has_warned = True
                time.sleep(0.1)
                return []
            self.callback(self._join_listener.close)
        self._join_listener.accept_waiting()
        return self._join_listener.requested_numbers()

    def _ticket(self, requested_numbers: list[int]) -> Ticket:
        group, job = self._group, secrets.token_hex(16)
        host, port = self._listen(job)
        network = group._directory.network
        numbers = _numbers(group.ranks, requested_numbers, self._info.size)
        generation, name = group.generation + 1, next_name(group)
        return Ticket(job, host, port, numbers, generation, name, network, self._info.size)

    def _listen(self, job: str) -> tuple[str, int]:
        """Where the members are to come. Newcomers come to the address that they have used."""
        if isinstance(self._info.address, LocalAddress):
            self._listener = self.enter_context(LocalAddress(job).listen())
            return "", 0
        assert self._join_listener is not None
        directory, addresses = self._group._directory, self._join_listener.addresses()
        host = directory.endpoints[directory.rank][0] if any(directory.hosts) else addresses[0]
        only = host if set(addresses) == {host} else None
        self._listener = self.enter_context(sockets.listen_tcp(only, 0))
        return host, self._listener.getsockname()[1]


def _numbers(members: list[int], requested_numbers: list[int], first_size: int) -> list[int]:
    """Everyone's entry in `Group.ranks`."""
    numbers = list(members)
    fresh = (
        n for n in itertools.count(first_size) if n not in numbers and n not in requested_numbers
    )
    for requested in requested_numbers:
        numbers.append(requested if requested >= 0 and requested not in numbers else next(fresh))
    return numbers
