"""The windows that a rank serves. Each lasts until it is closed, or every rank has dropped it."""

from __future__ import annotations

import os
import time
import weakref
from typing import Any

from coterie._native import rma
from coterie._native.tensors import TensorHold
from coterie._system.threads import OnDemandThread
from coterie._system.waiting import TICK

_LONGEST_PAUSE = 1.0


class OpenWindows:
    """A group's open windows. A rank that only serves a window need not hold on to its `Window`."""

    def __init__(self) -> None:
        self._open: dict[rma.Window, weakref.finalize[Any, Any]] = {}
        self._dropped: dict[rma.Window, TensorHold | None] = {}
        self._dropped_at = 0.0

    def add(self, window: object, native: rma.Window, hold: TensorHold | None) -> None:
        self._sweep()  # A loop that makes windows may be quicker than the thread.
        self._open[native] = finalizer = weakref.finalize(window, self._drop, native, hold)
        finalizer.atexit = False

    def close(self, native: rma.Window, graceful: bool) -> bool:
        """Returns False if a frozen rank may still write to its array."""
        is_sealed = native.close(graceful)
        self._dropped.pop(native, None)
        if (finalizer := self._open.pop(native, None)) is not None:
            finalizer.detach()
        return is_sealed

    def close_all(self) -> None:
        for native in list(self._open):
            self.close(native, graceful=False)

    def _drop(self, native: rma.Window, hold: TensorHold | None) -> None:
        if not native.drop():
            return
        self._dropped[native], self._dropped_at = hold, time.monotonic()
        _to_sweep.add(self)
        _sweeper.wake()

    def _sweep(self) -> None:
        for native, hold in self._dropped.copy().items():
            # The owner makes no more calls that could report a moved tensor, so fail the others'.
            if not native.has_users() or (hold is not None and hold.has_moved()):
                self.close(native, graceful=False)


def _sweep_all() -> float | None:
    """It looks ever more rarely."""
    pauses = []
    for windows in _to_sweep.copy():
        _to_sweep.discard(windows)  # First, so that a drop meanwhile adds it again.
        windows._sweep()
        if windows._dropped:
            _to_sweep.add(windows)
            pauses.append(min(TICK + time.monotonic() - windows._dropped_at, _LONGEST_PAUSE))
    return min(pauses, default=None)


_to_sweep: set[OpenWindows] = set()
_sweeper = OnDemandThread("coterie-windows", _sweep_all)
os.register_at_fork(after_in_child=_to_sweep.clear)
