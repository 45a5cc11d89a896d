"""The thread that follows up on calls in the background, with steps that never block."""

from __future__ import annotations

import os
from typing import Protocol

from coterie import _native
from coterie._system.threads import OnDemandThread


class Steps(Protocol):
    def step(self) -> float | None:
        """Go as far as is possible without waiting.

        Returns None at the end, and else the seconds after which to look again if no call finishes.
        """

    def disown(self) -> None:
        """For a forked child, which has no stepper."""


class _Stepper:
    """It never waits for one call, so calls of different groups can't hold each other up.

    Its thread is not the callbacks', since one may take long, or wait for a call that needs this.
    """

    def __init__(self) -> None:
        self._jobs: dict[Steps, None] = {}
        self._thread = OnDemandThread("coterie-steps", self._step_all)
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        for job in self._jobs:
            job.disown()
        self._jobs = {}

    def add(self, job: Steps) -> None:
        self._thread.wake()  # First too, so that a job is never added that no thread will run.
        self._jobs[job] = None
        self._thread.wake()
        _native.add_completion()

    def _step_all(self) -> float | None:
        seen, naps = _native.completions(), []
        for job in list(self._jobs):
            if (nap := job.step()) is None:
                del self._jobs[job]
            else:
                naps.append(nap)
        if not naps:
            return None
        _native.await_completion(seen, min(naps))
        return 0


stepper = _Stepper()
