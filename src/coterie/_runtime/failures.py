"""Puts the core's findings into words."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from coterie._errors import (
    ClosedError,
    CoterieError,
    DeadlineError,
    MismatchError,
    PeerLostError,
    name_ranks,
)

_MOST_LISTED = 8


class Kind(IntEnum):
    LOST = 0
    MISMATCH = 1
    DEADLINE = 2
    CLOSED = 3


class Cause(IntEnum):
    """As in native/control/health.hpp."""

    DIED = 0
    VANISHED = 1
    UNREACHABLE = 2
    LEFT = 3
    GAVE_UP = 4
    ABSENT = 5
    SILENT = 6
    SLOW = 7
    CALLED = 8
    ABORTED = 9
    CLOSED = 10
    REVOKED = 11
    NO_DESCRIPTORS = 12
    BUSY = 13


Found = list[tuple[int, int, str]]
"""The core's blames: a rank of the world, its `Cause`, and any words that go with that."""


class Finding(NamedTuple):
    """Why a call failed, as the core says. `call` is None for a message."""

    kind: int
    call: int | None
    found: Found
    during: str  # The call in words.
    timeout: float


class Blame(NamedTuple):
    rank: int
    cause: int
    text: str
    host: str
    pid: int
    world_rank: int | None = None

    @property
    def is_renumbered(self) -> bool:
        return self.world_rank not in (None, self.rank)

    def __str__(self) -> str:
        in_world = f"rank {self.world_rank} of the world, " if self.is_renumbered else ""
        return f"rank {self.rank} ({in_world}pid {self.pid} on {self.host})"


def _name(blames: Sequence[Blame]) -> str:
    """Some ranks, with their numbers in the world if those differ, since logs go by them."""
    words = name_ranks(blame.rank for blame in blames)
    if not any(blame.is_renumbered for blame in blames):
        return words
    numbers = [blame.world_rank or 0 for blame in sorted(blames)]
    if len(numbers) == 1 or len(numbers) > _MOST_LISTED:
        return f"{words} ({name_ranks(numbers)} of the world)"
    return f"{words} (ranks {', '.join(map(str, numbers[:-1]))} and {numbers[-1]} of the world)"


def explain(finding: Finding, blames: Sequence[Blame], group: str, rank: int) -> CoterieError:
    """The error for `rank` to raise. `blames` are the finding's, as its group knows them."""
    kind, call, _, during, timeout = finding
    where = f"{during} in group {group!r}"
    if call is not None:
        where = f"call {call} of group {group!r}, {during},"
    if kind == Kind.MISMATCH:
        calls = {blame.rank: blame.text for blame in sorted(blames)}
        return mismatch(f"call {call} of group {group!r}", calls, blames)
    if kind == Kind.DEADLINE:
        message = f"{where} timed out after {timeout:g} s: {hold_ups(blames)}"
        if any(blame.cause == Cause.NO_DESCRIPTORS for blame in blames):
            message += "\nClose files on that rank, or raise its limit (ulimit -n)."
        elif call is not None:
            message += "\nLook at what that rank is doing, or raise timeout= or COTERIE_TIMEOUT."
        overdue = DeadlineError(message, sorted(blame.rank for blame in blames))
        overdue._awaited_pids = [blame.pid for blame in blames]
        return overdue
    blames = sorted(blames, key=_guilt)
    first = blames[0]
    if first.cause == Cause.ABORTED:
        return ClosedError(f"{first} aborted group {group!r}: {first.text}", first.text)
    if first.cause == Cause.CLOSED:
        return closed(group, forked=False)
    if first.cause == Cause.REVOKED:
        error = ClosedError(f"{where} failed: {first} {first.text}", first.text)
        error._by_peer = first.rank != rank
        return error
    if first.cause == Cause.GAVE_UP and first.rank == rank:
        return ClosedError(f"{where} was broken off on this rank: {first.text}", first.text)
    lines = [f"{blame} {fate(blame)}" for blame in blames[:_MOST_LISTED]]
    ranks = [blame.rank for blame in blames]
    message = f"{where} needs {name_ranks(ranks)}\n  " + "\n  ".join(lines)
    lost = PeerLostError(message, sorted(ranks), first.host, first.pid, first.text or None)
    lost._has_finished = all(blame.cause == Cause.LEFT and not blame.text for blame in blames)
    return lost


def closed(group: str, forked: bool) -> ClosedError:
    if forked:
        return ClosedError(
            f"group {group!r} belongs to the process that made it, and this is a forked child",
            "used in a forked child",
        )
    return ClosedError(f"group {group!r} is closed", "closed")


def hold_ups(blames: Sequence[Blame]) -> str:
    """Whom a call is waiting for."""
    phrases = {
        Cause.ABSENT: "{} had not made the call",
        Cause.SILENT: "{} did not answer, and may be frozen",
        Cause.SLOW: "it was waiting for {}",
        Cause.NO_DESCRIPTORS: "{} had run out of file descriptors (too many open files)",
        Cause.BUSY: "{} had yet to finish, though waiting for no other rank's part",
    }
    found = {cause: [blame for blame in blames if blame.cause == cause] for cause in phrases}
    words = [
        phrases[cause].format(some[0] if len(some) == 1 else _name(some))
        for cause, some in found.items()
        if some
    ]
    return "; ".join(words) or "no rank had sent such a message"


def _guilt(blame: Blame) -> int:
    """Sorts the likeliest first cause ahead of the ranks that it may have brought down."""
    if blame.cause in (Cause.DIED, Cause.UNREACHABLE):
        return 0
    if blame.text.startswith("coterie.PeerLostError"):
        return 3
    return 1 if blame.text else 2


def fate(blame: Blame) -> str:
    """What became of a rank that a call needed."""
    if blame.cause == Cause.DIED:
        return "was killed, crashed or exited without closing the group"
    if blame.cause == Cause.VANISHED:
        return "has exited"
    if blame.cause == Cause.UNREACHABLE:
        return f"can't be reached: {blame.text}"
    if blame.cause == Cause.GAVE_UP:
        return f"broke off the call: {blame.text}"
    return f"left after {blame.text}" if blame.text else "closed the group or exited"


def mismatch(where: str, calls: dict[int, str], blames: Sequence[Blame] = ()) -> MismatchError:
    """`blames` give the ranks' numbers in the world."""
    known = {blame.rank: blame for blame in blames}
    callers: dict[str, list[Blame]] = {}
    for rank, text in calls.items():
        callers.setdefault(text, []).append(known.get(rank, Blame(rank, Cause.CALLED, text, "", 0)))
    lines = [f"  {_name(some)}: {text}" for text, some in callers.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more, which are in .calls"]
    advice = "Every rank must make the same collective calls in the same order."
    if all(text.startswith("exchange(to=") for text in callers):
        advice = "A rank's sources must be exactly the ranks that send to it."
    if len({text.endswith("on a GPU)") for text in callers}) > 1:
        advice += " If one rank's array is on a GPU, each needs one there, as x or out."
    return MismatchError("\n".join([f"{where} differs between ranks", *lines, advice]), calls)
