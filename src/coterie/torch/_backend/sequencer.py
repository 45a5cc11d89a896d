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
from coterie._system.exit import after_exit_handlers
from coterie._system.log import logger
from coterie._system.waiting import wait_until

LINGER = 1.0
"""How long an idle thread stays, and how long the end of a group waits for its tasks."""

_started: weakref.WeakSet[Sequencer] = weakref.WeakSet()


class QueuedTask:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action: Callable[[], object] | None = action
        self.over = threading.Event()
        self.pid = os.getpid()

    def run(self) -> None:
        """Run the task, unless it has run already."""
        action, self._action = self._action, None
        try:
            if action is not None:
                action()
        except Exception:
            logger().exception("a call of torch.distributed failed in the background")


class Sequencer:
    """Runs tasks in order, on a thread that is there while it has some."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tasks: collections.deque[QueuedTask] = collections.deque()  # The first is running.
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def is_calling(self) -> bool:
        """Whether the caller is a task, or a callback that one has set off."""
        return threading.current_thread() is self._thread

    def holds_up_caller(self) -> bool:
        """Whether a call that this thread makes now has to queue."""
        return bool(self.tasks) and not self.is_calling()

    def add(self, action: Callable[[], object]) -> QueuedTask:
        task = QueuedTask(action)
        with self._changed:
            if self._thread is None:
                _started.add(self)
                self._thread = threading.Thread(target=self._run, name="coterie-torch", daemon=True)
                try:
                    self._thread.start()
                except RuntimeError:  # Later calls must not queue for a thread that never ran.
                    self._thread = None
                    raise
            self.tasks.append(task)
            self._changed.notify()
        return task

    def wait_for(self, task: QueuedTask, deadline: float = math.inf) -> bool:
        """Returns whether the task has run. Tasks wait only for calls, which have deadlines."""
        if task.pid != os.getpid() and not task.over.is_set():
            raise ClosedError(
                "the call belongs to the process that made it, and this is a forked child",
                "used in a forked child",
            )
        if self.is_calling():
            tasks = list(self.tasks)
            for each in tasks[: tasks.index(task) + 1] if task in tasks else ():
                each.run()
            return True
        return wait_until(task.over.is_set, task.over.wait, deadline)

    def drain(self, deadline: float = math.inf) -> None:
        for task in list(self.tasks)[-1:]:
            self.wait_for(task, deadline)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self.tasks, LINGER):
                    self._thread = None
                    return
            self.tasks[0].run()
            self.tasks.popleft().over.set()


@after_exit_handlers
def _leave_torch() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process.

    The groups are closed by now, so no task waits for a call.
    """
    deadline = time.monotonic() + LINGER
    for sequencer in list(_started):
        sequencer.drain(deadline)


def _after_fork() -> None:
    """A child has no thread to run the tasks, and its calls are to fail rather than queue."""
    for sequencer in _started:
        sequencer.reset()


os.register_at_fork(after_in_child=_after_fork)
