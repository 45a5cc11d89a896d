"""Tells a frozen worker from a busy one, for whoever waits for it.

Only the operating system can: a worker that holds the GIL in a long call answers nothing either.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from coterie._errors import DeadlineError
from coterie._system.log import logger
from coterie.iter._errors import WorkerFailure

WARN_AFTER = 60.0
_LOOKS = 8  # In each timeout.


def default_timeout() -> float:
    from coterie._world import chosen_timeout  # It needs NumPy, which a worker may not.

    return chosen_timeout(None)


class WorkerWatchdog:
    """Call `look` during a wait, whenever the monotonic clock has passed `due`."""

    def __init__(self) -> None:
        self.timeout: float | None = None  # A reading sets it. Until then, it is the default.
        self.shard: int | None = None  # None in a partition, whose own reader gives the warning.
        self.due = 0.0
        self._progress = -1
        self._last = self._waited = self._probe_at = 0.0
        self._stopped_at = math.inf

    def look(
        self, now: float, progress: int, stopped: Callable[[], bool], worker: Callable[[], str]
    ) -> WorkerFailure | None:
        """A failure if the worker has been `stopped` for the timeout, with `progress` unchanged."""
        if self.timeout is None:
            self.timeout = default_timeout()
        period = min(max(self.timeout / _LOOKS, 0.02), 1.0)
        self.due, last, self._last = now + period, self._last, now
        if self.timeout == math.inf:
            return None
        if progress != self._progress:
            self._progress, self._waited, self._stopped_at = progress, 0.0, math.inf
            self._probe_at = now + min(self.timeout / _LOOKS, 10.0)
            return None
        # A longer gap is time that the reader spent elsewhere.
        before, self._waited = self._waited, self._waited + min(now - last, period + 0.5)
        if before < WARN_AFTER <= self._waited and self.shard is not None:
            words = "an iterator has waited %.0f s for shard %d, whose worker%s has not answered"
            logger().warning(words, self._waited, self.shard, worker())
        if now < self._probe_at:
            return None
        self._probe_at = now + min(self.timeout / _LOOKS, 10.0)
        # A profiler stops it too, for an instant, so every look in a row must find it stopped.
        self._stopped_at = min(self._stopped_at, now) if stopped() else math.inf
        if now - self._stopped_at < self.timeout:
            return None
        words = (
            f"is frozen: a signal or a debugger has kept its worker{worker()} stopped for "
            f"{self.timeout:g} s. To pause it for longer, raise COTERIE_TIMEOUT."
        )
        return WorkerFailure.of(DeadlineError(f"the shard {words}"))._replace(
            words=words, trace="", fatal=True
        )
