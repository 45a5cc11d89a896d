"""Finds the Ray actors that are frozen.

Ray doesn't notice, and an actor that is merely busy answers no call either. So a task on the
actor's node asks the kernel.
"""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from coterie._launch.actors import import_ray
from coterie._launch.watchdog import Watchdog
from coterie._system import processes
from coterie._system.log import logger

# Between two probes of a node. Each may cost Ray a worker process.
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 15.0
_KILL_SECONDS = 10.0


class _Location(NamedTuple):
    node: str
    pid: int


class ActorWatchdog:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._ray = import_ray()
        self._watchdog = Watchdog(timeout, logger().warning)
        self._pause = min(max(timeout / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._next_probe = time.monotonic() + self._pause
        self._locating: dict[Any, Any] = {}  # Each actor, by its call of `_locate`.
        self._locations: dict[Any, _Location] = {}  # By actor.
        self._probes: dict[Any, str] = {}  # Each node, by the call that probes it.
        self._stopped: dict[str, list[int]] = {}  # By node, the pids that its last probe found.

    def add(self, actor: Any) -> None:
        """Call this before giving the actor work, behind which the question would queue."""
        self._locating[actor.__ray_call__.remote(_locate)] = actor

    def look(
        self, awaited: Mapping[Any, int], others_have_finished: bool, *, only_if_all: bool = False
    ) -> list[Any]:
        """Kill and return the actors that have been frozen for the timeout. Call it often.

        `awaited` has each actor's rank. With `only_if_all`, none counts while another runs.
        """
        if not self._watchdog.is_due():
            return []
        self._take_answers()
        places = {actor: self._locations[actor] for actor in awaited if actor in self._locations}
        if time.monotonic() >= self._next_probe:
            self._probe(list(places.values()))
        stopped = [a for a, (node, pid) in places.items() if pid in self._stopped.get(node, ())]
        if only_if_all and len(stopped) < len(awaited):
            stopped = []
        slow = stopped or (awaited if others_have_finished else ())
        self._watchdog.warn_of([awaited[actor] for actor in slow], bool(stopped))
        frozen = self._watchdog.frozen(stopped)
        # Ray would first ask each to exit, and wait for an answer.
        if kills := [self._on(places[each].node, _kill, places[each].pid) for each in frozen]:
            self._ray.wait(kills, num_returns=len(kills), timeout=_KILL_SECONDS)
        return frozen

    def _probe(self, places: list[_Location]) -> None:
        self._next_probe = time.monotonic() + self._pause
        pids = collections.defaultdict(list)
        for place in places:
            pids[place.node].append(place.pid)
        for node in pids.keys() - self._probes.values():
            self._probes[self._on(node, _stopped, pids[node])] = node

    def _take_answers(self) -> None:
        if not (calls := [*self._locating, *self._probes]):
            return
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            try:
                answer = self._ray.get(call)
            except self._ray.exceptions.RayError:  # A death shows in the rank's own call too.
                answer = None
            if call in self._probes:
                self._stopped[self._probes.pop(call)] = answer or []
            elif answer is None:
                del self._locating[call]
            else:
                self._locations[self._locating.pop(call)] = answer

    def _on(self, node: str, function: Any, argument: object) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(node, soft=False)
        task = self._ray.remote(function).options(num_cpus=0, scheduling_strategy=there)
        return task.remote(argument)


def _locate(_: object) -> _Location:
    return _Location(import_ray().get_runtime_context().get_node_id(), os.getpid())


def _stopped(pids: list[int]) -> list[int]:
    return list(filter(processes.is_stopped, pids))


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
