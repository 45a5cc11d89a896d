"""Work that calls have left in a GPU's streams, and the memory that must outlast it."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Sequence

from coterie._cuda.interface import Event
from coterie._errors import CoterieError

_BETWEEN_LOOKS = 0.01
_IDLE_LOOKS = 100


class Flight:
    """Holds on to `held` until all `events` are done. A thread looks at it from now on."""

    def __init__(self, events: Sequence[Event], held: object) -> None:
        self._events, self._held = events, held
        self._lock = threading.RLock()
        self._landed = False
        _watch.add(self)

    def look(self) -> bool:
        """Whether the GPU is done with the memory."""
        with self._lock:
            if not self._landed and self._is_finished():
                self._landed, self._held = True, None
            return self._landed

    def _is_finished(self) -> bool:
        try:
            return all(event.done() for event in self._events)
        except CoterieError:
            return True  # An event that fails is of a context in which nothing runs any more.


class _Watch:
    """The thread that looks after flights. It ends when idle."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._flights: collections.deque[Flight] = collections.deque()
        self._running = False

    def add(self, flight: Flight) -> None:
        with self._lock:
            oldest = self._flights[0] if self._flights else None
            self._flights.append(flight)
            if not self._running:
                threading.Thread(target=self._run, name="coterie-gpu", daemon=True).start()
                self._running = True
        # Calls in quick succession would otherwise hold many results until the next look.
        if oldest is not None:
            self._look_at(oldest)

    def _look_at(self, flight: Flight) -> None:
        if flight.look():
            with self._lock:
                if flight in self._flights:
                    self._flights.remove(flight)

    def _run(self) -> None:
        idle = 0
        while True:
            time.sleep(_BETWEEN_LOOKS)
            with self._lock:
                flights = list(self._flights)
                idle = 0 if flights else idle + 1
                if idle > _IDLE_LOOKS:
                    self._running = False
                    return
            while flights:
                self._look_at(flights.pop(0))


_watch = _Watch()
