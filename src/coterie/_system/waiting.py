"""How Python waits for anything but a call on a group, which native/engine/wait.hpp waits for."""

from __future__ import annotations

import threading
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
    """Wakes one thread. Each method is one step, so a signal can't leave it half done.

    An Event's are not. A SimpleQueue waits for ever if a signal holds it up past its timeout.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105  With `suppress`, signals would have more places to land.
            self._silence.release()
        except RuntimeError:
            pass

    def wait(self, timeout: float) -> bool:
        """Whether it has rung since the last wait, or does in this time."""
        return self._silence.acquire(timeout=timeout)
