"""The thread that follows up on calls in the background, with steps that never block."""

from __future__ import annotations

import os
import threading
from typing import Protocol

from coterie import _native
from coterie._system.waiting import Bell

_IDLE = 1.0


class Steps(Protocol):
    def step(self) -> float | None:
        """Go as far as is possible without waiting.

        Returns None at the end, and else the seconds after which to look again if no call finishes.
        """

    def disown(self) -> None:
        """For a forked child, which has no stepper."""


class _Stepper:
    """It ends when idle.

    It never waits for one call, so calls of different groups can't hold each other up. Nor is it
    the callbacks' thread, since a callback may take long, or wait for a call that needs this one.
    """

    def __init__(self) -> None:
        self._jobs: dict[Steps, None] = {}
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        for job in self._jobs:
            job.disown()
        self._jobs = {}
        self._lock = threading.RLock()  # A signal's handler may make calls.
        self._bell = Bell()
        self._thread: threading.Thread | None = None

    def add(self, job: Steps) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="coterie-steps", daemon=True)
                thread.start()
                self._thread = thread
            self._jobs[job] = None
        self._bell.ring()
        _native.add_completion()

    def _run(self) -> None:
        stirred = True
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():
                    return  # Ctrl-C came as it was started, and the next job starts another.
                if not (self._jobs or stirred):
                    self._thread = None
                    return
            seen = _native.completions()
            if naps := self._step_all():
                _native.await_completion(seen, min(naps))
            else:
                stirred = self._bell.wait(_IDLE)

    def _step_all(self) -> list[float]:
        naps = []
        for job in list(self._jobs):
            if (nap := job.step()) is None:
                del self._jobs[job]
            else:
                naps.append(nap)
        return naps


stepper = _Stepper()
