"""A group's calls that change who is in it. `Group` has their contracts."""

from __future__ import annotations

import dataclasses
import enum
import math
import time
from typing import TYPE_CHECKING, Protocol, TypeVar

from coterie import _native
from coterie._arrays import checks
from coterie._bootstrap import sockets
from coterie._bootstrap.launchers.own import ElasticRankInfo
from coterie._bootstrap.rank_info import RankInfo, TcpAddress
from coterie._errors import CoterieError, PeerLostError
from coterie._native import agreement as native
from coterie._recovery import notify
from coterie._runtime import failures, journal, reports
from coterie._runtime.protocol import GroupLike
from coterie._system.log import logger

if TYPE_CHECKING:
    from coterie._recovery.agreement import Outcome
    from coterie._recovery.runner import Agreements

_START_SECONDS = 600.0  # For a launcher's replacement, however short the timeout for calls is.


class Flag(enum.IntFlag):
    """What ranks bring to an agreement. Each call sets its own, so calls that differ fail safe."""

    YES = enum.auto()
    SHRINKS = enum.auto()
    HAS_GROWN = enum.auto()
    # For `elastic`.
    SUCCEEDED = enum.auto()
    GOES_ON = enum.auto()
    SKIPS_GROW = enum.auto()


class Recoverable(GroupLike, Protocol):
    @property
    def _agreements(self) -> Agreements: ...


AnyGroup = TypeVar("AnyGroup", bound=Recoverable)


def agree(group: Recoverable, flag: object, timeout: float | None) -> bool:
    flags = Flag.YES if checks.flag(flag, "flag") else 0
    return bool(decide(group, "agree", flags, _seconds(group, timeout)).flags & Flag.YES)


def shrink(group: AnyGroup, min_size: object, timeout: float | None) -> AnyGroup:
    least = None if min_size is None else checks.integer(min_size, "min_size")
    if least is not None and not 1 <= least <= group.size:
        raise ValueError(f"min_size is {least}, but must be from 1 to the group's {group.size}")
    deadline = time.monotonic() + (seconds := _seconds(group, timeout))
    # To ranks that are in `agree` this is a no, and they will come to the next one.
    while True:
        outcome = decide(group, "shrink", Flag.SHRINKS, seconds, least)
        if outcome.flags & Flag.SHRINKS:
            break
        seconds = max(deadline - time.monotonic(), min(seconds, 1.0))
    absent = set(outcome.absent)
    members = tuple(rank for rank in range(group.size) if rank not in absent)
    if least is not None and len(members) < least:
        raise PeerLostError(
            f"shrink in group {group._name!r} has {len(members)} ranks left, and min_size is "
            f"{least}",
            outcome.absent,
        )
    label = f"shrink#{group._agreements.number}"
    shrunk = group._child(members, label, next_name(group))
    has_live_evicted = group._history.has_live_evicted or not absent <= group._agreements.exited
    shrunk._history = dataclasses.replace(
        group._history,
        generation=group.generation + 1,
        joined=False,
        has_live_evicted=has_live_evicted,
    )
    logger().info("%r goes on without ranks %s of %r", shrunk, outcome.absent, group._name)
    return shrunk


def growth_terms(
    group: GroupLike, min_size: object, address: object, timeout: float | None
) -> tuple[RankInfo, int, float] | None:
    """Where `grow` listens, the size that it waits for, and how long. None if nobody can come."""
    from coterie._recovery import join_listener

    least = least_size(group) if min_size is None else checks.count(min_size, "min_size")
    info = group._history.rank_info
    if address is not None:
        listen_at = TcpAddress(*sockets.parse_address(address))
        info = dataclasses.replace(
            info or RankInfo(0, group.size, listen_at, ""), address=listen_at
        )
    seconds = _seconds(group, timeout)
    if timeout is None and isinstance(info, ElasticRankInfo):
        seconds = max(seconds, _START_SECONDS)
    if info is None or not join_listener.accepts_newcomers(info):
        if least <= group.size:
            return None
        raise ValueError(
            f"newcomers have no way to find group {group._name!r}, which is a subgroup or was "
            'not started at an address. Pass address="host:port", for rank 0 to listen at.'
        )
    return info, least, seconds


def least_size(group: GroupLike) -> int:
    """The fewest ranks with which the launcher lets the job go on."""
    info = group._history.rank_info
    return info.min_size if isinstance(info, ElasticRankInfo) else 1


def next_name(group: GroupLike) -> str:
    return f"{group._name.removesuffix(f'#{group.generation}')}#{group.generation + 1}"


def decide(
    group: Recoverable,
    call: str,
    flags: int,
    timeout: float,
    least: int | None = None,
    *,
    silent_timeout: float = math.inf,
) -> Outcome:
    """Run the group's next agreement."""
    from coterie._recovery.runner import AgreementRequest

    request = AgreementRequest(
        call, int(flags), timeout, bool(flags & Flag.SHRINKS), least, silent_timeout
    )
    before = group._agreements.absent
    with journal.calling(group, f"{call}()"):
        outcome = group._agreements.decide(group, request)
    if isinstance(group._history.rank_info, ElasticRankInfo) and len(outcome.absent) > len(before):
        notify.left_out(group, outcome.absent, group.generation)
    return outcome


def explain(group: GroupLike, finding: failures.Finding) -> CoterieError:
    """The error for a failed call, which may have failed because this group or another recovers."""
    if native.is_evicted(group):
        return reports.left_out(group)
    own = [blame for blame in finding.found if blame[0] in group._ranks]
    if own or not finding.found or finding.kind != failures.Kind.LOST:
        return reports.explain(group, finding._replace(found=own))
    # An ancestor group is recovering, and its failure names ranks that are not in this group.
    rank, cause, text = finding.found[0]
    member = group._directory.members[rank]
    fate = failures.fate(failures.Blame(rank, cause, text, member.host, member.pid))
    return PeerLostError(
        f"{finding.during} in group {group._name!r} was broken off, since a group that it comes "
        "from is recovering\n"
        f"  rank {rank} of the world (pid {member.pid} on {member.host}) {fate}\n"
        "Call agree or shrink on that group, as its other ranks have.",
        [],
        member.host,
        member.pid,
        text or None,
    )


def _seconds(group: GroupLike, timeout: float | None) -> float:
    if timeout is None:
        return group._timeout
    _native.check_timeout(timeout)
    return float(timeout)
