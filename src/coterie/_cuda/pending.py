"""Keeps memory alive until the GPU work that uses it has finished."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Sequence

from coterie._cuda.interface import Event
from coterie._errors import CoterieError
from coterie._system.threads import OnDemandThread

_POLL_SECONDS = 0.01


class PendingOp:
    """Keeps `held` alive until all `events` are done. The watchdog thread polls it."""

    def __init__(self, events: Sequence[Event], held: object) -> None:
        self._events, self._held = events, held
        self._lock = threading.RLock()
        self._done = False
        _watchdog.add(self)

    def poll(self) -> bool:
        """Whether the GPU is done with the memory."""
        with self._lock:
            if not self._done and self._is_finished():
                self._done, self._held = True, None
            return self._done

    def _is_finished(self) -> bool:
        try:
            return all(event.done() for event in self._events)
        except CoterieError:
            return True  # An event that fails is of a context in which nothing runs any more.


class _Watchdog:
    """Polls pending operations."""

    def __init__(self) -> None:
        self._thread = OnDemandThread("coterie-gpu", self._poll_all)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._pending: collections.deque[PendingOp] = collections.deque()

    def add(self, operation: PendingOp) -> None:
        with self._lock:
            oldest = self._pending[0] if self._pending else None
            self._pending.append(operation)
        # Calls in quick succession would otherwise hold many results until the next poll.
        if oldest is not None:
            self._poll(oldest)
        else:
            self._thread.wake()

    def _poll(self, operation: PendingOp) -> None:
        if operation.poll():
            with self._lock:
                if operation in self._pending:
                    self._pending.remove(operation)

    def _poll_all(self) -> float | None:
        with self._lock:
            pending = list(self._pending)
        while pending:
            self._poll(pending.pop(0))
        return _POLL_SECONDS if self._pending else None


_watchdog = _Watchdog()
