"""The part of a Group that changes who is in it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

from coterie import _failures, _journal, _native
from coterie._arrays import checks
from coterie._bootstrap import sockets
from coterie._bootstrap.launchers.own import KeptSeat
from coterie._bootstrap.venue import Seat, TcpVenue
from coterie._errors import CoterieError, PeerLostError
from coterie._log import logger
from coterie._membership import Membership
from coterie._native import agreement as native
from coterie._recovery import news

if TYPE_CHECKING:
    from coterie._group import Group
    from coterie._recovery.agreement import Outcome
    from coterie._recovery.council import Council

_START_SECONDS = 600.0  # For a launcher's replacement, however short the timeout for calls is.


class Flag(enum.IntFlag):
    """What ranks bring to an agreement. Each call sets its own, so calls that differ fail safe."""

    YES = enum.auto()
    SHRINKS = enum.auto()
    HAS_GROWN = enum.auto()
    # For `elastic`.
    SUCCEEDED = enum.auto()
    GOES_ON = enum.auto()
    KEEPS_SHUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Lineage:
    """What a group hands down to those that are made from it."""

    generation: int = 0
    joined: bool = False
    has_ghosts: bool = False  # Ranks of this world were left out that may still be alive.
    numbers: Sequence[int] | None = None  # In the first world, by rank in this one, if they differ.
    # The job's first meeting place and secret, at which it takes in newcomers. Subgroups have none.
    seat: Seat | None = None
    token: str | bytes | None = dataclasses.field(default=None, repr=False)


class Recovery(Membership):
    _lineage = Lineage()

    @property
    def generation(self) -> int:
        """How often `shrink` and `grow` have made a new group on the way to this one."""
        return self._lineage.generation

    @property
    def joined(self) -> bool:
        """Whether this rank is a newcomer of this generation, with none of the job's state."""
        return self._lineage.joined

    @property
    def ranks(self) -> list[int]:
        """Each member's number in the first world. A newcomer has one that was free."""
        numbers = self._lineage.numbers
        return [rank if numbers is None else numbers[rank] for rank in self._ranks]

    def agree(self, flag: bool, *, timeout: float | None = None) -> bool:
        """Whether every survivor passed True. All get the same verdict, whoever dies meanwhile.

        It works in a group whose collectives have failed. It needs a quorum, and leaves out ranks,
        as `shrink` does.
        """
        flags = Flag.YES if checks.flag(flag, "flag") else 0
        return bool(self._decide("agree", flags, self._seconds(timeout)).flags & Flag.YES)

    def shrink(self, *, min_size: int | None = None, timeout: float | None = None) -> Self:
        """A new group of the survivors, in their old order. All of them call this.

        It needs more than half of the ranks that are not known to have exited, or else `min_size`.
        A rank that is frozen, or has not come within `timeout`, is left out and gets ClosedError.
        Survivors that wait in other calls, in subgroups too, get PeerLostError and can come.
        """
        least = None if min_size is None else checks.integer(min_size, "min_size")
        if least is not None and not 1 <= least <= self.size:
            raise ValueError(f"min_size is {least}, but must be from 1 to the group's {self.size}")
        deadline = time.monotonic() + (seconds := self._seconds(timeout))
        # To ranks that are in `agree` this is a no, and they will come to the next one.
        while True:
            outcome = self._decide("shrink", Flag.SHRINKS, seconds, least)
            if outcome.flags & Flag.SHRINKS:
                break
            seconds = max(deadline - time.monotonic(), min(seconds, 1.0))
        absent = set(outcome.absent)
        members = tuple(rank for rank in range(self.size) if rank not in absent)
        if least is not None and len(members) < least:
            raise PeerLostError(
                f"shrink in group {self._name!r} has {len(members)} ranks left, and min_size is "
                f"{least}",
                outcome.absent,
            )
        label = f"shrink#{self._council.number}"
        group = super()._child(members, label, self._next_name())
        has_ghosts = self._lineage.has_ghosts or not absent <= self._council.exited
        group._lineage = dataclasses.replace(
            self._lineage, generation=self.generation + 1, joined=False, has_ghosts=has_ghosts
        )
        logger().info("%r goes on without ranks %s of %r", group, outcome.absent, self._name)
        return group

    def grow(
        self,
        *,
        min_size: int | None = None,
        address: str | None = None,
        timeout: float | None = None,
    ) -> Self:
        """A new group of these ranks and then the newcomers that wait; this one, if none do.

        It waits until there would be `min_size` ranks: by default the launcher's minimum, or else
        not at all. Rank 0 listens for newcomers where the job first met, or at `address`, a
        "host:port". They have `joined` set, and need the job's state from the others.
        """
        from coterie._recovery import door, growth

        least = self._least() if min_size is None else checks.count(min_size, "min_size")
        seat = self._lineage.seat
        if address is not None:
            venue = TcpVenue(*sockets.parse_address(address))
            seat = dataclasses.replace(seat or Seat(0, self.size, venue, ""), venue=venue)
        seconds = self._seconds(timeout)
        if timeout is None and isinstance(seat, KeptSeat):
            seconds = max(seconds, _START_SECONDS)
        if seat is None or not door.has_door(seat):
            if least <= self.size:
                return self
            raise ValueError(
                f"newcomers have no way to find group {self._name!r}, which is a subgroup or was "
                'not started at an address. Pass address="host:port", for rank 0 to listen at.'
            )
        return cast(Self, growth.grow(cast("Group", self), seat, least, seconds))

    def _least(self) -> int:
        """The fewest ranks with which the launcher lets the job go on."""
        seat = self._lineage.seat
        return seat.min_size if isinstance(seat, KeptSeat) else 1

    def _take_seat(self, seat: Seat | None, token: str | bytes | None) -> None:
        """Start-up calls this on a new world, before any rank can have finished `init`."""
        self._lineage = Lineage(seat=seat, token=token)
        if isinstance(seat, KeptSeat):
            news.seated(True)

    @functools.cached_property
    def _council(self) -> Council:
        from coterie._recovery.council import Council

        return Council()

    def _decide(
        self,
        call: str,
        flags: int,
        timeout: float,
        least: int | None = None,
        *,
        silent_timeout: float = math.inf,
    ) -> Outcome:
        from coterie._recovery.council import Request

        request = Request(
            call, int(flags), timeout, bool(flags & Flag.SHRINKS), least, silent_timeout
        )
        before = self._council.absent
        with _journal.calling(self, f"{call}()"):
            outcome = self._council.decide(self, request)
        if isinstance(self._lineage.seat, KeptSeat) and len(outcome.absent) > len(before):
            news.left_out(self, outcome.absent, self.generation)
        return outcome

    def _seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self._timeout
        _native.check_timeout(timeout)
        return float(timeout)

    def _next_name(self) -> str:
        return f"{self._name.removesuffix(f'#{self.generation}')}#{self.generation + 1}"

    def _child(self, members: Sequence[int], label: str, name: str | None = None) -> Self:
        child = super()._child(members, label, name)
        child._lineage = dataclasses.replace(self._lineage, seat=None)
        native.descend(child, self)
        return child

    def _explain(self, finding: _failures.Finding) -> CoterieError:
        if native.is_evicted(self):
            return self._left_out_error()
        own = [blame for blame in finding.found if blame[0] in self._ranks]
        if own or not finding.found or finding.kind != _failures.Kind.LOST:
            return super()._explain(finding._replace(found=own))
        # A summons to an ancestor names ranks that are not in this group.
        rank, cause, text = finding.found[0]
        member = self._directory.members[rank]
        fate = _failures.fate(_failures.Blame(rank, cause, text, member.host, member.pid))
        return PeerLostError(
            f"{finding.during} in group {self._name!r} was broken off, since a group that it comes "
            "from is recovering\n"
            f"  rank {rank} of the world (pid {member.pid} on {member.host}) {fate}\n"
            "Call agree or shrink on that group, as its other ranks have.",
            [],
            member.host,
            member.pid,
            text or None,
        )
