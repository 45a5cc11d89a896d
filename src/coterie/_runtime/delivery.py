"""Messages whose sends have returned, but which are still on this host when their world closes."""

from __future__ import annotations

from collections.abc import Sequence

from coterie import _native
from coterie._errors import CoterieError, DeadlineError, PeerLostError, name_ranks
from coterie._runtime.failures import Cause, Found
from coterie._system.log import logger


def error(found: Found, timeout: float, ranks: Sequence[int] = ()) -> CoterieError:
    """`ranks` has the world's number of each member of the group that raises it."""
    cut = {rank: text for rank, cause, text in found if cause == Cause.UNREACHABLE}
    lacking = [rank for rank, _, _ in found]
    members = [ranks.index(rank) for rank in lacking if rank in ranks]
    words = f"messages that were sent to {name_ranks(lacking)} of the world are lost"
    if cut:
        reason = next(iter(cut.values()))
        return PeerLostError(f"{words}: {name_ranks(cut)} can't be reached: {reason}", members)
    return DeadlineError(
        f"{words}: they had not been taken {timeout:g} s after this rank began to close. The "
        "receiver may be frozen. Look at what it is doing, or raise the group's timeout.",
        members,
    )


def raise_or_report(left: _native.Undelivered, ranks: Sequence[int]) -> None:
    """For `close`, which raises unless delivery goes on or the rank has an error already."""
    found, timeout, is_failing, goes_on = left
    if not (is_failing or goes_on):
        raise error(found, timeout, ranks)
    report(left)


def report(left: _native.Undelivered) -> bool:
    """For when it can't be raised. Returns whether it must fail the process."""
    found, timeout, is_failing, goes_on = left
    if goes_on:
        logger().warning(
            "%s of the world has not yet taken all messages that were sent to it. Delivery goes on "
            "until the group's timeout, and this process waits for that before it exits.",
            name_ranks(rank for rank, _, _ in found),
        )
    elif found:
        logger().error("%s", error(found, timeout))
    if fails := bool(found) and not (goes_on or is_failing):
        _native.fail_at_exit()
    return fails
