"""The connection to one worker, which each engine implements."""

from __future__ import annotations

import abc
import collections
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from coterie.iter._errors import WorkerFailure
from coterie.iter._watchdog import WorkerWatchdog

Callback = Callable[[WorkerFailure | None, Any, Any], None]
"""Gets a reply's failure, its value, and bytes that last only until it returns."""

Reply = Callable[[WorkerFailure | None, Any, Sequence[bytes]], None]
"""How a worker sends one: a failure or None, a value, and bytes that go with the value."""

STOPPED = WorkerFailure("was stopped by close() while this iterator still read it", fatal=True)


class WorkerConnection(abc.ABC):
    """Requests are answered in order, each once. If the worker is lost, the answer is a failure."""

    handle: Any
    """What `zip_with_source_actor` gives."""
    batch_seconds: float
    batch_bytes: int
    """Limits on a batch that make the cost of a request small. No time means single items."""
    leases = False
    """Whether the worker keeps a generator's items until it hears that they were taken."""
    lent = False
    """Whether other processes may read the same pipeline from this worker."""

    def __init__(self) -> None:
        self.failure: WorkerFailure | None = None
        self.watchdog = WorkerWatchdog()
        self._answered = 0
        self._callbacks: collections.deque[Callback] = collections.deque()
        self._lock = threading.RLock()

    @abc.abstractmethod
    def post(self, request: tuple[Any, ...], callback: Callback) -> None:
        """Send a request. `callback` runs later, in a thread that sleeps on `signals`."""

    @abc.abstractmethod
    def signals(self) -> Sequence[tuple[Any, Callable[[Any], None]]]:
        """The descriptors or Ray references to sleep on, as in `Waitable.signals`."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Let go of the worker, and end it if it is this connection's own."""

    def expect(self) -> None:  # noqa: B027
        """Take a reply that comes within a moment, if that is quicker than a sleep on `signals`."""

    def holder(self) -> str | None:
        """This process's id, if it is one of Ray's workers, whose death an actor can see."""
        return None

    def give_back(self, cursor: str, taken: int) -> None:
        """Close a cursor of a `lent` worker, in time for a reader that comes after this one."""
        raise NotImplementedError

    @abc.abstractmethod
    def _is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped the worker's process."""

    @abc.abstractmethod
    def _describe(self) -> str:
        """Which worker this is, for errors. The text follows "its worker"."""

    def _check_frozen(self) -> None:
        """Every wait for the worker calls this, over and over."""
        if (now := time.monotonic()) >= self.watchdog.due and self._callbacks:
            failure = self.watchdog.look(now, self._answered, self._is_stopped, self._describe)
            if failure is not None:
                self._fail(failure)

    def _break(self, error: BaseException) -> None:
        """Fail the connection: after a lost message, replies could go to the wrong readers."""
        self._fail(WorkerFailure(f"was cut off from its worker by {error!r}", fatal=True))

    def _fail(self, failure: WorkerFailure) -> None:
        with self._lock:
            self.failure = self.failure or failure
            while self._callbacks:
                self._callbacks.popleft()(self.failure, None, b"")


def ignore(*_: object) -> None:
    """The callback for a reply that doesn't matter."""
