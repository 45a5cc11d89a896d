"""What a group has for GPUs: its routes, and its calls that the GPU has yet to finish."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from coterie._cuda.flights import Flight
from coterie._cuda.interface import Event, Gpu
from coterie._errors import CoterieError
from coterie._gpu import routes
from coterie._gpu.routes import Note, Route
from coterie._log import logger
from coterie._rounds import Pause, Rounds

if TYPE_CHECKING:
    from coterie._gpu.links import Link
    from coterie._plans.planner import Planner

_LONGEST_ABORT = 5.0
_judging = threading.local()


class Station:
    def __init__(self) -> None:
        self.routes: dict[tuple[bytes, ...], Route] = {}  # By the ranks' GPUs.
        self.latest: Route | None = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.flights: dict[NcclFlight, None] = {}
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
            if cleanly and not self.flights:
                route.leave()
            else:
                route.abort()
        # The process may end next, and should not do so in the midst of an abort.
        limit = time.monotonic() + _LONGEST_ABORT
        Pause(lambda: all(route.done() for route in own) or time.monotonic() > limit).sit_out()


class NcclFlight(Flight):
    """Work that needs the other ranks. `judge(finished)` raises if its call has failed."""

    def __init__(
        self,
        end: Event,
        held: object,
        station: Station,
        route: Route,
        judge: Callable[[bool], None],
    ) -> None:
        self.error: CoterieError | None = None
        self._end, self._station, self._route = end, station, route
        self._judge: Callable[[bool], None] | None = judge
        station.flights[self] = None
        super().__init__([end], held)

    def is_over(self) -> bool:
        return self.look() or self.error is not None

    def _is_finished(self) -> bool:
        finished = True  # If the event itself fails, as in any flight.
        try:
            finished = self._end.done()
            # Even if it has: once some rank aborts, work can end with wrong values.
            if self._judge is not None and self.error is None:
                _judging.now = True
                self._judge(finished)
        except CoterieError as error:
            self._fail(error)
        finally:
            _judging.now = False
        if finished:
            self._judge = None  # It holds the call's arrays too.
            self._station.flights.pop(self, None)
        return finished

    def _fail(self, error: CoterieError) -> None:
        if self.error is not None:
            return
        self.error = error
        self._station.flights.pop(self, None)
        self._station.failure = self._station.failure or error
        if not self._route.aborted:
            logger().error("work on the GPU is aborted, and its results are wrong: %s", error)
            self._route.abort()
