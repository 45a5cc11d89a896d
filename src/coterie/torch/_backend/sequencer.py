"""Keeps the collectives that futures' callbacks make in one order on all ranks.

A communication hook such as PowerSGD makes calls from the callbacks of one bucket's future, while
the backward pass goes on to the next bucket. Left to race, ranks would make those calls in
different orders. So while a future is open, later calls queue behind it, and its callbacks' calls
go first. They also do when the future is done before the callback is attached.
"""

from __future__ import annotations

import collections
import math
import os
import threading
import time
import weakref
from collections.abc import Callable

from coterie._errors import ClosedError
from coterie._log import logger
from coterie._system.exit import after_exit_handlers
from coterie._system.waiting import wait_until

LINGER = 1.0
"""How long an idle thread stays, and how long the end of a group waits for its jobs."""

_started: weakref.WeakSet[Sequencer] = weakref.WeakSet()


class Job:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action: Callable[[], object] | None = action
        self.over = threading.Event()
        self.pid = os.getpid()

    def run(self) -> None:
        """Only the first call does anything."""
        action, self._action = self._action, None
        try:
            if action is not None:
                action()
        except Exception:
            logger().exception("a call of torch.distributed failed in the background")


class Sequencer:
    """Runs jobs in order, on a thread that is there while it has some."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.jobs: collections.deque[Job] = collections.deque()  # The first is running.
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def is_calling(self) -> bool:
        """Whether the caller is a job, or a callback that one has set off."""
        return threading.current_thread() is self._thread

    def holds_up_caller(self) -> bool:
        """Whether a call that this thread makes now has to queue."""
        return bool(self.jobs) and not self.is_calling()

    def add(self, action: Callable[[], object]) -> Job:
        job = Job(action)
        with self._changed:
            if self._thread is None:
                _started.add(self)
                self._thread = threading.Thread(target=self._run, name="coterie-torch", daemon=True)
                try:
                    self._thread.start()
                except RuntimeError:  # Later calls must not queue for a thread that never ran.
                    self._thread = None
                    raise
            self.jobs.append(job)
            self._changed.notify()
        return job

    def wait_for(self, job: Job, deadline: float = math.inf) -> bool:
        """Returns whether the job has run. Jobs wait only for calls, which have deadlines."""
        if job.pid != os.getpid() and not job.over.is_set():
            raise ClosedError(
                "the call belongs to the process that made it, and this is a forked child",
                "used in a forked child",
            )
        if self.is_calling():
            jobs = list(self.jobs)
            for each in jobs[: jobs.index(job) + 1] if job in jobs else ():
                each.run()
            return True
        return wait_until(job.over.is_set, job.over.wait, deadline)

    def drain(self, deadline: float = math.inf) -> None:
        for job in list(self.jobs)[-1:]:
            self.wait_for(job, deadline)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self.jobs, LINGER):
                    self._thread = None
                    return
            self.jobs[0].run()
            self.jobs.popleft().over.set()


@after_exit_handlers
def _leave_torch() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process.

    The groups are closed by now, so no job waits for a call.
    """
    deadline = time.monotonic() + LINGER
    for sequencer in list(_started):
        sequencer.drain(deadline)


def _after_fork() -> None:
    """A child has no thread to run the jobs, and its calls are to fail rather than queue."""
    for sequencer in _started:
        sequencer.reset()


os.register_at_fork(after_in_child=_after_fork)
