"""How Python waits for anything but a call on a group, which native/engine/wait.hpp waits for."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable

TICK = 0.05
"""The longest sleep, as in the core: a signal that lands on another thread doesn't wake this."""


def wait_until(
    condition: Callable[[], object], sleep: Callable[[float], object], deadline: float
) -> bool:
    """Whether `condition` came to hold by `deadline`, a time of the monotonic clock.

    `sleep(seconds)` returns early on news, and takes it in. Its last call is with 0, so what has
    arrived counts even if this process was too busy or frozen to look in time.
    """
    while not condition():
        left = deadline - time.monotonic()
        sleep(max(0.0, min(left, TICK)))
        if left <= 0:
            return bool(condition())
    return True


class Bell:
    """Wakes one thread. Unlike an Event, it has no lock that a signal could find or leave held."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, timeout: float) -> bool:
        """Whether it has rung since the last wait, or does in this time."""
        try:
            self._rings.get(timeout=timeout)
        except queue.Empty:
            return False
        return True
