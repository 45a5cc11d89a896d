"""The windows that a rank serves. Each lasts until it is closed, or every rank has dropped it."""

from __future__ import annotations

import threading
import time
import weakref
from typing import Any

from coterie._native import rma
from coterie._native.tensors import TensorHold
from coterie._system.waiting import TICK

_LONGEST_PAUSE = 1.0


class OpenWindows:
    """A group's open windows. A rank that only serves a window need not hold on to its `Window`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may run while this thread holds it.
        self._open: dict[rma.Window, weakref.finalize[Any, Any]] = {}
        self._dropped: dict[rma.Window, TensorHold | None] = {}
        self._is_sweeping = False
        self._pause = TICK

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
        with self._lock:
            self._dropped[native], self._pause = hold, TICK
            if not self._is_sweeping:
                self._is_sweeping = True
                threading.Thread(target=self._run, name="coterie-windows", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._sweep()
            with self._lock:
                if not self._dropped:
                    self._is_sweeping = False
                    return

    def _sweep(self) -> None:
        for native, hold in self._dropped.copy().items():
            # The owner makes no more calls that could report a moved tensor, so fail the others'.
            if not native.has_users() or (hold is not None and hold.has_moved()):
                self.close(native, graceful=False)
