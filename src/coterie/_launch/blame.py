"""Which of several failed ranks is the cause.

The first to exit often is not: a rank that raises closes its groups and then takes its time,
while its peers get a PeerLostError and are gone. So a failure that another rank can have caused
ranks below any other, and only then does the earlier one win.
"""

from __future__ import annotations

from collections.abc import Callable

from coterie._launch.job import Job, RankProcess

SURVIVOR_SECONDS = 1.0  # For the others to notice the loss, and say or save what they want.
SUSPECT_SECONDS = 4.0  # More, for a rank that left its group and has not yet shown why.


def find_culprit(
    job: Job, failed: Callable[[RankProcess], bool], unless: Callable[[], object] = bool
) -> RankProcess:
    """The failed rank that the others followed. Waits a little for news, until `unless` holds.

    Call it before stopping the job: a rank that the launcher kills is not to blame.
    """

    def culprit() -> RankProcess:
        return min(filter(failed, job.history), key=_precedence)

    def settled() -> bool:
        suspect = lost_by(job, culprit())
        return suspect is None or suspect.status is not None or suspect.done or failed(suspect)

    job.wait_until(lambda: not job.running() or unless(), SURVIVOR_SECONDS)
    job.wait_until(lambda: settled() or unless(), SUSPECT_SECONDS)
    return culprit()


def since_recovery(
    job: Job, failed: Callable[[RankProcess], bool], fatal: RankProcess
) -> Callable[[RankProcess], bool]:
    """`failed`, less the failures that the job had got over when `fatal` ended it."""
    # Ranks need not exit in the order in which they failed.
    last = max([fatal, *filter(failed, job.ranks.values())], key=lambda r: _precedence(r)[-1])

    def counts(rank: RankProcess) -> bool:
        # One that failed before it was in the world, and has been replaced, has harmed nobody.
        return not rank.left_out and (rank.in_world or job.ranks[rank.number] is rank)

    return lambda rank: rank is last or (failed(rank) and counts(rank))


def lost_by(job: Job, rank: RankProcess) -> RankProcess | None:
    """The rank whose loss `rank` failed of, if any."""
    if rank.report is None or not rank.report.lost:
        return None
    if rank.report.lost_pid is None:
        return job.ranks.get(rank.report.lost[0])
    # The error's rank numbers are those of its group, which may not be the world.
    return next((peer for peer in job.history if peer.pid == rank.report.lost_pid), None)


def _precedence(rank: RankProcess) -> tuple[bool, bool, float]:
    if rank.report is None:
        return False, False, rank.exit_time
    return rank.report.disturbed, bool(rank.report.lost), rank.report.time
