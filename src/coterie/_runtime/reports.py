"""The errors and warnings of one group, with its name and its numbers for the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from coterie._errors import ClosedError, CoterieError
from coterie._runtime import failures
from coterie._runtime.failures import Blame, Finding, Found
from coterie._runtime.protocol import GroupLike
from coterie._system.log import logger

_MOST_TAGS_LISTED = 8


class Reporter(NamedTuple):
    """Words the failures of a private group, in the terms of the group that its user knows."""

    explain: Callable[[Finding], CoterieError]
    warn: Callable[[str, float, Found], None]


def blames(group: GroupLike, found: Found) -> list[Blame]:
    members = group._directory.members
    return [
        Blame(group._ranks.index(rank), cause, text, members[rank].host, members[rank].pid, rank)
        for rank, cause, text in found
    ]


def explain(group: GroupLike, finding: Finding) -> CoterieError:
    return failures.explain(finding, blames(group, finding.found), group._name, group.rank)


def list_waiting(group: GroupLike) -> str:
    """A line for a receive that has timed out, if messages wait that it doesn't match."""
    waiting = group._waiting(_MOST_TAGS_LISTED + 1)
    words = [f"tag {tag} from rank {rank}" for rank, tag in waiting[:_MOST_TAGS_LISTED]]
    more = ", and more" * (len(waiting) > len(words))
    return f"\nThese messages wait to be received: {', '.join(words)}{more}." if words else ""


def left_out(group: GroupLike) -> ClosedError:
    return ClosedError(
        f"the other ranks have gone on without rank {group.rank} of group {group._name!r}, which "
        "was frozen, cut off or late. This process has no more part in it, and should exit.",
        "left out",
    )


def busy(group: GroupLike) -> CoterieError:
    return CoterieError(
        f"another thread is in a blocking collective of group {group._name!r}, so their order "
        "could differ between ranks. Give each thread its own group, made with subgroup."
    )


def warn(group: GroupLike, during: str, waited: float, found: Found) -> None:
    words = failures.hold_ups(blames(group, found))
    where = f"rank {group.rank} of group {group._name!r}"
    logger().warning("%s has waited %.0f s in %s: %s", where, waited, during, words)
