"""A group's GPU state: its routes, and the calls that the GPU has yet to finish."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from coterie._calls.rounds import Pause, Rounds
from coterie._cuda.interface import Event, Gpu
from coterie._cuda.pending import PendingOp
from coterie._errors import CoterieError
from coterie._gpu import routes
from coterie._gpu.routes import Header, Route
from coterie._plans.planner import Planner
from coterie._runtime.protocol import GroupLike
from coterie._system.log import logger

_LONGEST_ABORT = 5.0
_polling = threading.local()


class Subgroup(Protocol):
    """A private group, such as a `Pair`, whose work on GPUs counts as its owner's."""

    @property
    def group(self) -> GroupLike: ...
    @property
    def state(self) -> GpuState: ...


class GpuState:
    def __init__(self) -> None:
        self.routes: dict[tuple[bytes, ...], Route] = {}  # By the ranks' GPUs.
        self.latest: Route | None = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.pending: dict[PendingNcclOp, None] = {}
        self.failure: CoterieError | None = None  # Of work that a call left behind.
        self.is_reported = False
        self.pairs: dict[tuple[int, int, int], Subgroup] = {}  # By sender, receiver and generation.
        self.generations: collections.Counter[int] = collections.Counter()  # By receiver.
        self.lock = threading.RLock()
        self._pid = os.getpid()

    def route(self, planner: Planner, gpu: Gpu, headers: Sequence[Header]) -> Rounds[Route]:
        key = tuple(header.gpu for header in headers)
        if key not in self.routes:
            reason = routes.obstacle(headers)
            self.routes[key] = (
                Route(reason) if reason else (yield from routes.connect(planner, gpu))
            )
        self.latest = self.routes[key]
        return self.latest

    def statistics(self) -> dict[str, Any]:
        used = [self, *(pair.state for pair in list(self.pairs.values()))]
        route = next((each.latest for each in used if each.latest is not None), None)
        counts = sum((each.counts for each in used), collections.Counter[str]())
        return {
            "route": None if route is None else "staged" if route.reason else "nccl",
            "reason": None if route is None else route.reason,
            "calls": {"nccl": counts["nccl"], "staged": counts["staged"]},
        }

    def mark_reported(self) -> None:
        """Mark the failure as reported, unless it is a poll of pending work that raised it."""
        self.is_reported |= not getattr(_polling, "now", False)

    def report(self) -> None:
        """Raise a failure that no call has raised."""
        for state in (self, *(pair.state for pair in self.pairs.values())):
            if state.failure is not None and not state.is_reported:
                state.is_reported = True
                raise state.failure

    def wait_for_pending(self) -> None:
        """Wait for the calls that have returned already. Each has its deadline."""
        for pair in list(self.pairs.values()):
            pair.state.wait_for_pending()
        if self._pid == os.getpid():
            for operation in list(self.pending):
                Pause(operation.is_over).sit_out()

    def release(self, cleanly: bool) -> None:
        if self._pid != os.getpid():
            return
        own = list(self.routes.values())
        for route in own:
            if cleanly and not self.pending:
                route.leave()
            else:
                route.abort()
        # The process may end next, and should not do so in the midst of an abort.
        limit = time.monotonic() + _LONGEST_ABORT
        Pause(lambda: all(route.done() for route in own) or time.monotonic() > limit).sit_out()


class PendingNcclOp(PendingOp):
    """NCCL work that a call has launched. `check(finished)` raises if that call has failed."""

    def __init__(
        self,
        end: Event,
        held: object,
        state: GpuState,
        route: Route,
        check: Callable[[bool], None],
    ) -> None:
        self.error: CoterieError | None = None
        self._end, self._gpu_state, self._route = end, state, route
        self._check_pending: Callable[[bool], None] | None = check
        state.pending[self] = None
        super().__init__([end], held)

    def is_over(self) -> bool:
        return self.poll() or self.error is not None

    def _is_finished(self) -> bool:
        finished = True  # If the event itself fails, as in any pending operation.
        try:
            finished = self._end.done()
            # Check finished work too: once some rank aborts, work can end with wrong values.
            if self._check_pending is not None and self.error is None:
                _polling.now = True
                self._check_pending(finished)
        except CoterieError as error:
            self._fail(error)
        finally:
            _polling.now = False
        if finished:
            self._check_pending = None  # It holds the call's arrays too.
            self._gpu_state.pending.pop(self, None)
        return finished

    def _fail(self, error: CoterieError) -> None:
        if self.error is not None:
            return
        self.error = error
        self._gpu_state.pending.pop(self, None)
        self._gpu_state.failure = self._gpu_state.failure or error
        if not self._route.aborted:
            logger().error("work on the GPU is aborted, and its results are wrong: %s", error)
            self._route.abort()
