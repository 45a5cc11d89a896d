"""The interface between the engines and the rest: a line to one worker."""

from __future__ import annotations

import abc
import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

from coterie.iter._errors import Failure

Callback = Callable[[Failure | None, Any, Any], None]
"""Gets a reply's failure, its value, and bytes that last only until it returns."""

STOPPED = Failure("was stopped by close() while this iterator still read it", fatal=True)


class Link(abc.ABC):
    """Requests are answered in order, each once. If the worker is lost, the answer is a failure."""

    handle: Any
    """What `zip_with_source_actor` gives."""
    batch_seconds: float
    batch_bytes: int
    """Limits on a batch that make the cost of a request small. No time means single items."""

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self._callbacks: collections.deque[Callback] = collections.deque()
        self._lock = threading.RLock()

    @abc.abstractmethod
    def post(self, request: tuple[Any, ...], callback: Callback) -> None:
        """Send a request. `callback` runs later, in a thread that sleeps on `signals`."""

    @abc.abstractmethod
    def signals(self) -> Sequence[tuple[Any, Callable[[Any], None]]]:
        """As for a `Waitable`."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Let go of the worker, and end it if it is this link's own."""

    def expect(self) -> None:  # noqa: B027
        """Take a reply that comes within a moment, if that is quicker than a sleep on `signals`."""

    def _break(self, error: BaseException) -> None:
        """A message may be lost, so later replies could go to the wrong readers."""
        self._fail(Failure(f"was cut off from its worker by {error!r}", fatal=True))

    def _fail(self, failure: Failure) -> None:
        with self._lock:
            self.failure = self.failure or failure
            while self._callbacks:
                self._callbacks.popleft()(self.failure, None, b"")


def ignore(*_: object) -> None:
    """The callback for a reply that doesn't matter."""
