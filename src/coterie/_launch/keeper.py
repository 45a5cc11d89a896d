"""Follows a job that may outlast its ranks: replaces those that fail, or lets it go on smaller."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from coterie._bootstrap import tether
from coterie._launch.blame import SURVIVOR_SECONDS
from coterie._launch.job import GRACE_SECONDS, Job, Rank
from coterie._launch.options import Allowance

if TYPE_CHECKING:
    from coterie._launch.ray_job import ActorJob

LAST_CHANCE_SECONDS = 30.0
"""For ranks that all the others have given up on to show that they go on."""


class Keeper:
    """`start(number)` starts a rank again, and `say` tells the user.

    `finished` says whether a rank has done its work. One that exits without that has failed.
    """

    def __init__(
        self,
        job: Job | ActorJob,
        allowance: Allowance,
        start: Callable[[int], object],
        finished: Callable[[Rank], bool],
        say: Callable[[str], object],
    ) -> None:
        self._job, self._allowance, self._start = job, allowance, start
        self._finished, self._say = finished, say
        self._exited: set[Rank] = set()

    def follow(self, grace: float, unless: Callable[[], object] = bool) -> Rank | None:
        """Return at the job's end, or when `unless` holds. A rank is one whose failure is fatal."""
        job = self._job

        def has_news() -> object:
            return unless() or self._exits() or job.wants_ranks or not self._at_work()

        while not unless():
            if fatal := self._first_fatal():
                return fatal
            if job.wants_ranks:
                job.wants_ranks = False
                self._clear_the_way()
            elif not self._at_work():
                return self._end(grace)
            elif quitter := self._quitter():
                job.signal(signal.SIGCONT, self._at_work())
                if not job.wait_until(
                    lambda: has_news() or not self._quitter(), LAST_CHANCE_SECONDS
                ):
                    return quitter
            else:
                job.wait_until(has_news)
        return None

    def _clear_the_way(self) -> None:
        """For newcomers: they may be frozen, or a rank that was left out may have their place."""
        job, allowance = self._job, self._allowance
        waiting = [rank for rank in job.running() if rank.is_waiting]
        job.signal(signal.SIGCONT, waiting)
        if waiting or allowance.restarts or len(self._at_work()) < allowance.min_ranks:
            self._lay_ghosts(SURVIVOR_SECONDS)

    def _quitter(self) -> Rank | None:
        """A rank that gave up waiting for those still at work, if they all have been given up on.

        Nobody is then left to leave them out, and if they are frozen, nothing else ends the job.
        """
        awaited = {
            rank: rank.report.awaited_pids
            for rank in self._job.history
            if rank.report is not None and rank.status is not None and not rank.left_out
        }
        quitters = [
            next((rank for rank, pids in awaited.items() if worker.pid in pids), None)
            for worker in self._at_work()
        ]
        return quitters[0] if quitters and all(quitters) else None

    def _first_fatal(self) -> Rank | None:
        while exits := self._exits():
            self._exited.add(exits[0])
            if not self._outlasts(exits[0]):
                return exits[0]
        return None

    def _exits(self) -> list[Rank]:
        ranks = self._job.ranks.values()
        return [rank for rank in ranks if rank.status is not None and rank not in self._exited]

    def _at_work(self) -> list[Rank]:
        running = self._job.running()
        return [r for r in running if not (r.is_waiting or r.left_out or self._finished(r))]

    def _lay_ghosts(self, grace: float) -> None:
        """End the ranks that were left out. They first get to learn so, or to say what failed."""
        job = self._job
        ghosts = [rank for rank in job.running() if rank.left_out]

        def remaining() -> list[Rank]:  # A newcomer that wakes may knock again instead.
            return [rank for rank in ghosts if rank.left_out and rank.status is None]

        for number, seconds in [(signal.SIGCONT, grace), (signal.SIGKILL, GRACE_SECONDS)]:
            job.signal(number, remaining())
            job.wait_until(lambda: not remaining(), seconds)

    def _outlasts(self, rank: Rank) -> bool:
        job, allowance = self._job, self._allowance
        news = f"rank {rank.number} (pid {rank.pid}) {rank.fate}"
        if rank.report is not None:
            news += f": {rank.report.summary.removesuffix('.')}"
        if not self._finished(rank) and allowance.restarts and self._can_be_replaced():
            self._say(f"{news}. {allowance.restart()}")
            self._start(rank.number)
            return True
        job.tell_all(tether.Departed(rank.number, rank.fate))
        if self._finished(rank):
            return True
        left = sum(each.status is None or self._finished(each) for each in job.ranks.values())
        # With a restart to spare, only the end of the job has kept this rank from being replaced.
        if left < allowance.min_ranks:
            return bool(allowance.restarts)
        self._say(f"{news}. Going on with {left} ranks.")
        return True

    def _can_be_replaced(self) -> bool:
        return not self._job.has_started or bool(self._at_work())

    def _end(self, grace: float) -> Rank | None:
        job = self._job
        self._lay_ghosts(grace)
        if fatal := self._first_fatal():
            return fatal
        finished = sum(self._finished(rank) and not rank.left_out for rank in job.history)
        failed = [r for r in job.history if r.status is not None and not self._finished(r)]
        # The others may have knowingly done without a rank whose replacement came too late.
        unnoticed = [rank for rank in failed if rank.is_seated and not rank.left_out]
        if failed and (not finished or (unnoticed and finished < self._allowance.min_ranks)):
            return (unnoticed or failed)[-1]
        job.signal(signal.SIGKILL, [rank for rank in job.running() if rank.is_waiting])
        return None
