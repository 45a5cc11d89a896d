"""The restart policy of an elastic job: replace a failed rank, go on without it, or end the job."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from coterie._bootstrap import launcher_socket
from coterie._launch.blame import SURVIVOR_SECONDS
from coterie._launch.job import GRACE_SECONDS, Job, RankProcess
from coterie._launch.options import RestartBudget

if TYPE_CHECKING:
    from coterie._launch.ray_job import ActorJob

LAST_CHANCE_SECONDS = 30.0
"""How long ranks that all the others have timed out on get to show progress."""


class RestartPolicy:
    """`start(number)` starts a rank again, and `say` tells the user.

    `finished` says whether a rank has done its work. One that exits without that has failed.
    """

    def __init__(
        self,
        job: Job | ActorJob,
        budget: RestartBudget,
        start: Callable[[int], object],
        finished: Callable[[RankProcess], bool],
        say: Callable[[str], object],
    ) -> None:
        self._job, self._budget, self._start = job, budget, start
        self._finished, self._say = finished, say
        self._exited: set[RankProcess] = set()

    def follow(self, grace: float, unless: Callable[[], object] = bool) -> RankProcess | None:
        """Supervise until the job ends or `unless` holds.

        Returns the rank that ended it, if any.
        """
        job = self._job

        def has_changed() -> object:
            return unless() or self._exits() or job.wants_ranks or not self._working()

        while not unless():
            if fatal := self._first_fatal():
                return fatal
            if job.wants_ranks:
                job.wants_ranks = False
                self._make_room_for_newcomers()
            elif not self._working():
                return self._end(grace)
            elif timed_out := self._timed_out_rank():
                job.signal(signal.SIGCONT, self._working())
                if not job.wait_until(
                    lambda: has_changed() or not self._timed_out_rank(), LAST_CHANCE_SECONDS
                ):
                    return timed_out
            else:
                job.wait_until(has_changed)
        return None

    def _make_room_for_newcomers(self) -> None:
        """Wake stopped newcomers, and kill left-out ranks so that they can be replaced."""
        job, budget = self._job, self._budget
        waiting = [rank for rank in job.running() if rank.is_waiting]
        job.signal(signal.SIGCONT, waiting)
        if waiting or budget.restarts or len(self._working()) < budget.min_ranks:
            self._kill_left_out(SURVIVOR_SECONDS)

    def _timed_out_rank(self) -> RankProcess | None:
        """A rank that exited after timing out on a working rank, if that is true of every one.

        No rank is then left to evict the working ones, and if they are frozen the job never ends.
        """
        awaited = {
            rank: rank.report.awaited_pids
            for rank in self._job.history
            if rank.report is not None and rank.status is not None and not rank.left_out
        }
        timed_out = [
            next((rank for rank, pids in awaited.items() if worker.pid in pids), None)
            for worker in self._working()
        ]
        return timed_out[0] if timed_out and all(timed_out) else None

    def _first_fatal(self) -> RankProcess | None:
        while exits := self._exits():
            self._exited.add(exits[0])
            if not self._survives(exits[0]):
                return exits[0]
        return None

    def _exits(self) -> list[RankProcess]:
        ranks = self._job.ranks.values()
        return [rank for rank in ranks if rank.status is not None and rank not in self._exited]

    def _working(self) -> list[RankProcess]:
        running = self._job.running()
        return [r for r in running if not (r.is_waiting or r.left_out or self._finished(r))]

    def _kill_left_out(self, grace: float) -> None:
        """Kill the ranks that were left out, after `grace` seconds in which to report an error."""
        job = self._job
        left_out = [rank for rank in job.running() if rank.left_out]

        def remaining() -> list[RankProcess]:  # A newcomer that wakes may rejoin instead.
            return [rank for rank in left_out if rank.left_out and rank.status is None]

        for number, seconds in [(signal.SIGCONT, grace), (signal.SIGKILL, GRACE_SECONDS)]:
            job.signal(number, remaining())
            job.wait_until(lambda: not remaining(), seconds)

    def _survives(self, rank: RankProcess) -> bool:
        job, budget = self._job, self._budget
        message = f"rank {rank.number} (pid {rank.pid}) {rank.fate}"
        if rank.report is not None:
            message += f": {rank.report.summary.removesuffix('.')}"
        if not self._finished(rank) and budget.restarts and self._can_be_replaced():
            self._say(f"{message}. {budget.restart()}")
            self._start(rank.number)
            return True
        job.tell_all(launcher_socket.Departed(rank.number, rank.fate))
        if self._finished(rank):
            return True
        left = sum(each.status is None or self._finished(each) for each in job.ranks.values())
        # With a restart to spare, only the end of the job has kept this rank from being replaced.
        if left < budget.min_ranks:
            return bool(budget.restarts)
        self._say(f"{message}. Going on with {left} ranks.")
        return True

    def _can_be_replaced(self) -> bool:
        return not self._job.has_started or bool(self._working())

    def _end(self, grace: float) -> RankProcess | None:
        job = self._job
        self._kill_left_out(grace)
        if fatal := self._first_fatal():
            return fatal
        finished = sum(self._finished(rank) and not rank.left_out for rank in job.history)
        failed = [r for r in job.history if r.status is not None and not self._finished(r)]
        # The others may have knowingly done without a rank whose replacement came too late.
        unnoticed = [rank for rank in failed if rank.in_world and not rank.left_out]
        if failed and (not finished or (unnoticed and finished < self._budget.min_ranks)):
            return (unnoticed or failed)[-1]
        job.signal(signal.SIGKILL, [rank for rank in job.running() if rank.is_waiting])
        return None
