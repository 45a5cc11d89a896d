"""A launcher's deadline for frozen ranks, and its warning about slow ones.

A job may run for any time, so the timeout counts only while a rank is stopped.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Hashable
from typing import TypeVar

from coterie._errors import name_ranks
from coterie._system import settings

T = TypeVar("T", bound=Hashable)

WARN_AFTER = 60.0

_PERIOD = 0.1
# A longer gap between two looks may be the launcher's own freeze, as by Ctrl-Z, and doesn't count.
_LONGEST_GAP = 0.5
# A profiler or a throttler stops a process for a moment, which a short timeout must not punish.
_LEAST_TIMEOUT = 1.0


class Watchdog:
    """`timeout` is by default that of `init`, and may be changed. `say` warns the user."""

    def __init__(self, timeout: float | None, say: Callable[[str], object]) -> None:
        if timeout is None:
            try:
                timeout = settings.default_timeout()
            except ValueError:  # It is for `init` to complain, if the program calls it.
                timeout = math.inf
        self.timeout = timeout
        self._say = say
        self._looked = time.monotonic()
        self._now = 0.0  # For how long the launcher has been awake.
        self._stopped_since: dict[Hashable, float] = {}
        self._slow_since: float | None = None
        self._has_warned = False

    def is_due(self) -> bool:
        """Whether it is time to look again, with `frozen` and `warn_of`."""
        if (gap := time.monotonic() - self._looked) < _PERIOD:
            return False
        self._looked += gap
        self._now += min(gap, _LONGEST_GAP)
        return True

    def frozen(self, stopped: Collection[T]) -> list[T]:
        """Those of `stopped` that have been so at every look for the whole timeout."""
        since = self._stopped_since = {x: self._stopped_since.get(x, self._now) for x in stopped}
        return [x for x in stopped if self._now - since[x] >= max(self.timeout, _LEAST_TIMEOUT)]

    def warn_of(self, awaited: Collection[int], are_stopped: bool) -> None:
        """Warn once, when `awaited`, the ranks that hold up the job, has had any for a minute."""
        if not awaited or self._has_warned or self.timeout == math.inf:
            self._slow_since = None
        elif self._slow_since is None:
            self._slow_since = self._now
        elif self._now - self._slow_since >= WARN_AFTER:
            self._has_warned = True
            state = "frozen" if are_stopped else "still running"
            self._say(f"the job has waited {WARN_AFTER:.0f} s for {name_ranks(awaited)}: {state}")
