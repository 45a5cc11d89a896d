"""Background threads that run only while they have work."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable

from coterie._system.waiting import Bell

_IDLE_SECONDS = 1.0


class OnDemandThread:
    """A daemon thread that calls `step` again and again, from a `wake` until it has been idle.

    `step` returns the seconds to pause before the next one, or None if nothing is left to do.
    A `wake` ends a pause, and some step always begins after it.
    """

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._name, self._step = name, step
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # Finalizers and signal handlers may wake it.
        self._bell = Bell()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        with self._lock:
            self._bell.ring()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # Ctrl-C came as it was started, and the next wake starts another.
        while True:
            pause = self._step()
            if pause == 0 or self._bell.wait(pause or _IDLE_SECONDS) or pause is not None:
                continue
            with self._lock:
                if not self._bell.wait(0):
                    self._thread = None
                    return


def _forget_threads() -> None:
    for each in _all:
        each._reset()


_all: weakref.WeakSet[OnDemandThread] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_threads)
