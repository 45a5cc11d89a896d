"""The engine of `spawn` that starts ranks on this host.

The task and the results travel in nameless files in memory. So the task is written once for all
ranks, and neither side ever waits for the other to read.
"""

from __future__ import annotations

import contextlib
import pickle
import signal
import sys
from typing import IO, Any

from coterie._bootstrap import launcher_socket
from coterie._errors import DeadlineError, RankError, name_ranks
from coterie._launch import outcome, worker
from coterie._launch.blame import find_culprit, since_recovery
from coterie._launch.environment import worker_command
from coterie._launch.job import GRACE_SECONDS, Job, RankProcess
from coterie._launch.modules import module_files
from coterie._launch.options import START_SECONDS, RestartBudget
from coterie._launch.output import Relay
from coterie._launch.restarts import RestartPolicy
from coterie._launch.sinks import stream_sinks
from coterie._launch.task import Task
from coterie._launch.watchdog import WARN_AFTER, Watchdog
from coterie._system.files import memory_file
from coterie._system.log import logger

_INTERRUPT_SECONDS = 0.5  # For `finally` blocks to run, within the second that Ctrl-C may take.
_EXIT_SECONDS = 30.0  # At least, for ranks that have returned to join threads and flush files.


def run(task: Task, size: int, budget: RestartBudget | None = None) -> list[Any]:
    """Run `task` on `size` new processes, and return their results."""
    if worker.loading:
        raise RuntimeError(
            "spawn was called while a rank imported the module of its function, which would "
            "start ranks without end. Move that call into a function, or into the main script."
        )
    with contextlib.ExitStack() as files:
        task_file = files.enter_context(memory_file())
        pickle.dump((sys.argv, module_files()), task_file)
        task.dump(task_file)
        task_file.flush()
        results: dict[RankProcess, IO[bytes]] = {}
        argv = worker_command(worker.__name__)

        def start(number: int) -> None:
            result = files.enter_context(memory_file())
            results[job.start(number, argv, fds=[task_file.fileno(), result.fileno()])] = result

        def restart(number: int) -> None:
            start(number)
            job.tell_all(launcher_socket.Go())

        relay = Relay(*stream_sinks())
        watchdog = Watchdog(task.options.get("timeout"), logger().warning)
        patience = policy = None
        try:
            with Job(size, relay, budget.min_ranks if budget else None, watchdog) as job:
                for rank in range(size):
                    start(rank)
                if budget is None:
                    task_file.close()
                else:
                    policy = RestartPolicy(job, budget, restart, lambda r: r.done, logger().warning)
                culprit = _supervise(job, policy, watchdog.timeout)
                if culprit is not None:
                    error = _rank_error(culprit)
                    if size > 1 and culprit.ready and not culprit.done and culprit.report is None:
                        error.add_note(outcome.MIN_RANKS_ADVICE)
                    if all(rank.ready for rank in job.history[:size]):
                        job.stop(signal.SIGTERM, GRACE_SECONDS)
                    raise error
        except KeyboardInterrupt:
            patience = _INTERRUPT_SECONDS
            raise
        finally:
            relay.close(patience)
        finished = (rank for rank in job.ranks.values() if rank.done)
        return [outcome.result(rank.number, results[rank]) for rank in finished]


def _supervise(job: Job, policy: RestartPolicy | None, timeout: float) -> RankProcess | None:
    """Follow the job to its end, or to a failure: then return the rank at fault."""
    ranks = job.ranks.values()
    start_seconds = max(START_SECONDS, timeout)

    def loading() -> list[int]:
        return [] if any(map(_failed, ranks)) else [rank.number for rank in ranks if not rank.ready]

    if not job.wait_until(lambda: not loading(), min(WARN_AFTER, start_seconds)):
        words = "spawn has waited %.0f s for %s to load the function"
        logger().warning(words, WARN_AFTER, name_ranks(loading()))
    if not job.wait_until(lambda: not loading(), start_seconds - WARN_AFTER):
        late = loading()
        raise DeadlineError(
            f"{name_ranks(late)} did not load the function within {start_seconds:g} s. "
            "Look for an import that hangs, or pass a longer timeout.",
            late,
        )
    if any(map(_failed, ranks)):
        return next(filter(_failed, ranks))
    job.tell_all(launcher_socket.Go())
    try:
        if policy is None:
            job.wait_until(lambda: all(rank.done for rank in ranks) or any(map(_failed, ranks)))
            if any(map(_failed, ranks)):
                return find_culprit(job, _failed)
        elif fatal := policy.follow(GRACE_SECONDS):
            return find_culprit(job, since_recovery(job, _failed, fatal))
        return _await_exits(job, max(_EXIT_SECONDS, timeout))
    except KeyboardInterrupt:
        job.stop(signal.SIGINT, _INTERRUPT_SECONDS)
        raise


def _await_exits(job: Job, seconds: float) -> RankProcess | None:
    """A rank that is killed after it has returned may lose what it had still to write."""

    def exiting() -> list[int]:
        return [rank.number for rank in job.running() if rank.done]

    if not job.wait_until(lambda: not exiting(), seconds):
        raise DeadlineError(
            f"{name_ranks(exiting())} returned from the function but did not exit within "
            f"{seconds:g} s, and was killed. Look for a thread or an exit handler that doesn't "
            "end, or pass a longer timeout.",
            exiting(),
        )
    return next((r for r in job.ranks.values() if r.done and r.frozen_for is not None), None)


def _failed(rank: RankProcess) -> bool:
    return not rank.done and (rank.report is not None or rank.status is not None)


def _rank_error(rank: RankProcess) -> RankError:
    who = f"rank {rank.number} (pid {rank.pid})"
    if rank.done:
        return RankError(f"{who} {rank.fate} after its function returned", rank.number)
    if (report := rank.report) is None:
        when = "before its function returned" if rank.ready else "while starting"
        return RankError(f"{who} {rank.fate} {when}", rank.number)
    return outcome.raised(rank.number, who, report, loaded=rank.ready)
