"""Keeps memory alive until the GPU work that uses it has finished."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Sequence

from coterie._cuda.interface import Event
from coterie._errors import CoterieError

_POLL_SECONDS = 0.01
_IDLE_POLLS = 100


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
    """The thread that polls pending operations. It ends when idle."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._pending: collections.deque[PendingOp] = collections.deque()
        self._running = False

    def add(self, operation: PendingOp) -> None:
        with self._lock:
            oldest = self._pending[0] if self._pending else None
            self._pending.append(operation)
            if not self._running:
                threading.Thread(target=self._run, name="coterie-gpu", daemon=True).start()
                self._running = True
        # Calls in quick succession would otherwise hold many results until the next poll.
        if oldest is not None:
            self._poll(oldest)

    def _poll(self, operation: PendingOp) -> None:
        if operation.poll():
            with self._lock:
                if operation in self._pending:
                    self._pending.remove(operation)

    def _run(self) -> None:
        idle = 0
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                pending = list(self._pending)
                idle = 0 if pending else idle + 1
                if idle > _IDLE_POLLS:
                    self._running = False
                    return
            while pending:
                self._poll(pending.pop(0))


_watchdog = _Watchdog()
