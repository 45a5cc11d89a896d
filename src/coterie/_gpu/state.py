"""A group's GPU state: its routes, and its calls that are under way."""

from __future__ import annotations

import collections
import os
import threading
import time
from typing import Any, Protocol

from coterie._bootstrap.network_options import warn_of_unused
from coterie._calls.rounds import Pause, Rounds
from coterie._cuda.interface import Gpu
from coterie._gpu import routes
from coterie._gpu.routes import Route
from coterie._runtime.protocol import GroupLike

_LONGEST_ABORT = 5.0
_GRACE_IN_CLOSE = 0.7  # As the core gives the calls on the host.


class Subgroup(Protocol):
    """A private group, such as a `Pair`, whose work on GPUs counts as its owner's."""

    @property
    def group(self) -> GroupLike: ...
    @property
    def state(self) -> GpuState: ...


class GpuState:
    def __init__(self) -> None:
        self.routes: dict[bytes, Route] = {}  # By the ranks' identities, end to end.
        self.latest: Route | None = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.calls: dict[object, tuple[int, str]] = {}  # The number and words of those under way.
        self.is_closing = False
        self.pairs: dict[tuple[int, int, int], Subgroup] = {}  # By sender, receiver and generation.
        self.generations: collections.Counter[int] = collections.Counter()  # By receiver.
        self.lock = threading.RLock()
        self._pid = os.getpid()

    def route(self, group: GroupLike, gpu: Gpu, identities: bytes) -> Rounds[Route]:
        if identities not in self.routes:
            reason = routes.obstacle(group, identities)
            if reason == routes.UNTRUSTED and group.rank == 0:
                warn_of_unused("NCCL")
            self.routes[identities] = (
                Route(reason) if reason else (yield from routes.connect(group._planner, gpu))
            )
        self.latest = self.routes[identities]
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

    def wait_for_calls(self) -> None:
        """Give the calls that are under way a moment to finish."""
        if self._pid == os.getpid():
            limit = time.monotonic() + _GRACE_IN_CLOSE
            Pause(lambda: not self.calls or time.monotonic() > limit).sit_out()

    def release(self, cleanly: bool) -> None:
        if self._pid != os.getpid():
            return
        own = list(self.routes.values())
        for route in own:
            if cleanly and not self.calls:
                route.leave()
            else:
                route.abort(is_idle=not self.calls)
        # The process may end next, and should not do so in the midst of an abort.
        limit = time.monotonic() + _LONGEST_ABORT
        Pause(lambda: all(route.done() for route in own) or time.monotonic() > limit).sit_out()
