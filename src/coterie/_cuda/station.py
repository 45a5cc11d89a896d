"""What a group has for GPUs: its routes, and its calls that the GPU has yet to finish."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from coterie._cuda import routes
from coterie._cuda.interface import Event, Gpu
from coterie._cuda.routes import Note, Route
from coterie._errors import CoterieError
from coterie._log import logger
from coterie._rounds import Pause, Rounds

if TYPE_CHECKING:
    from coterie._calls.recipe import Planner
    from coterie._cuda.links import Link

_BETWEEN_LOOKS = 0.01
_IDLE_LOOKS = 100
_LONGEST_ABORT = 5.0
_judging = threading.local()


class Station:
    def __init__(self) -> None:
        self.routes: dict[tuple[bytes, ...], Route] = {}  # By the ranks' GPUs.
        self.latest: Route | None = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.flights: dict[Flight, None] = {}
        self.failure: CoterieError | None = None  # Of work that a call left behind.
        self.is_reported = False
        self.links: dict[tuple[int, int, int], Link] = {}  # By sender, receiver and generation.
        self.generations: collections.Counter[int] = collections.Counter()  # By receiver.
        self.lock = threading.RLock()
        self._pid = os.getpid()

    def route(self, planner: Planner, gpu: Gpu, notes: Sequence[Note]) -> Rounds[Route]:
        key = tuple(note.gpu for note in notes)
        if key not in self.routes:
            reason = routes.obstacle(notes)
            self.routes[key] = (
                Route(reason) if reason else (yield from routes.connect(planner, gpu))
            )
        self.latest = self.routes[key]
        return self.latest

    def statistics(self) -> dict[str, Any]:
        used = [self, *(link.station for link in list(self.links.values()))]
        route = next((each.latest for each in used if each.latest is not None), None)
        counts = sum((each.counts for each in used), collections.Counter[str]())
        return {
            "route": None if route is None else "staged" if route.reason else "nccl",
            "reason": None if route is None else route.reason,
            "calls": {"nccl": counts["nccl"], "staged": counts["staged"]},
        }

    def heed_error(self) -> None:
        """An error of the group is being made. Unless a flight asks, it is for the user."""
        self.is_reported |= not getattr(_judging, "now", False)

    def report(self) -> None:
        """Raise a failure that no call has raised."""
        for station in (self, *(link.station for link in self.links.values())):
            if station.failure is not None and not station.is_reported:
                station.is_reported = True
                raise station.failure

    def land(self) -> None:
        """Wait for the calls that have returned already. Each has its deadline."""
        for link in list(self.links.values()):
            link.station.land()
        if self._pid == os.getpid():
            for flight in list(self.flights):
                Pause(flight.is_over).sit_out()

    def release(self, cleanly: bool) -> None:
        if self._pid != os.getpid():
            return
        own = list(self.routes.values())
        for route in own:
            route.leave() if cleanly and not self.flights else route.abort()
        # The process may end next, and should not do so in the midst of an abort.
        limit = time.monotonic() + _LONGEST_ABORT
        Pause(lambda: all(route.done() for route in own) or time.monotonic() > limit).sit_out()


class Flight:
    """Work in a stream. It holds on to the memory that the work uses.

    For work of NCCL's, `judge(finished)` raises if the call has failed.
    """

    def __init__(
        self,
        events: Sequence[Event],
        held: object,
        station: Station | None = None,
        route: Route | None = None,
        judge: Callable[[bool], None] | None = None,
    ) -> None:
        self.error: CoterieError | None = None
        self._events, self._held = events, held
        self._station, self._route, self._judge = station, route, judge
        self._lock = threading.RLock()
        self._landed = False
        if station is not None:
            station.flights[self] = None
        _watch.add(self)

    def is_over(self) -> bool:
        return self.look() or self.error is not None

    def look(self) -> bool:
        """Whether the GPU is done with the memory."""
        with self._lock:
            if self._landed:
                return True
            finished = True  # An event that fails is of a context in which nothing runs any more.
            try:
                finished = all(event.done() for event in self._events)
                # Even if it has: once some rank aborts, work can end with wrong values.
                if self._judge is not None and self.error is None:
                    _judging.now = True
                    self._judge(finished)
            except CoterieError as error:
                self._fail(error)
            finally:
                _judging.now = False
            if finished:
                self._landed, self._held, self._judge = True, None, None
                if self._station is not None:
                    self._station.flights.pop(self, None)
            return finished

    def _fail(self, error: CoterieError) -> None:
        if self.error is not None:
            return
        self.error = error
        if self._station is not None:
            self._station.flights.pop(self, None)
            self._station.failure = self._station.failure or error
        if self._route is not None and not self._route.aborted:
            logger().error("work on the GPU is aborted, and its results are wrong: %s", error)
            self._route.abort()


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
