"""Ray actors as a job that a `RestartPolicy` can follow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from coterie._bootstrap.launcher_socket import ErrorReport, Message
from coterie._bootstrap.rank_info import TcpAddress
from coterie._launch import actors
from coterie._launch.job import RankProcess
from coterie._launch.ray_watchdog import ActorWatchdog
from coterie._system.waiting import wait_until


@dataclasses.dataclass(eq=False)
class ActorRank(RankProcess):
    actor: Any = None
    host: str = ""
    address: TcpAddress | None = None
    ending: Any = None  # The call that has its pickled result, or its failure.

    @property
    def fate(self) -> str:
        if self.frozen_for is not None:
            return super().fate
        return "died" if self.report is None else "failed"


class ActorJob:
    """`make(number)` returns a new actor, which is loading the task.

    A running actor can't report, so evictions are learnt only when some actor returns. A frozen
    actor is therefore killed at the timeout, when the others give up on it too.
    """

    has_started = True
    wants_ranks = False

    def __init__(
        self, make: Callable[[int], Any], invitation: actors.Invitation, watchdog: ActorWatchdog
    ) -> None:
        self.ranks: dict[int, ActorRank] = {}
        self.history: list[ActorRank] = []
        self._ray = actors.import_ray()
        self._make, self._invitation, self._watchdog = make, invitation, watchdog
        self._listeners: dict[Any, tuple[ActorRank, Callable[[Any], object]]] = {}
        self._membership: dict[tuple[str, int], tuple[int, bool]] = {}

    def adopt(self, number: int, actor: Any, *, is_newcomer: bool = False) -> None:
        """Run the task on an actor that has been given its rank info."""
        rank = ActorRank(number, 0, is_newcomer, not is_newcomer, actor=actor)
        self.ranks[number] = rank
        self.history.append(rank)
        self._expect(rank, actor.introduce.remote(), self._introduced)
        self._expect(rank, actor.enter.remote(), self._entered)
        rank.ending = actor.run.remote()
        self._expect(rank, actor.membership.remote(), self._ended)

    def start(self, number: int) -> None:
        self._ray.kill(self.ranks[number].actor)
        actor = self._make(number)
        candidates = [rank.address for rank in self.running() if rank.address is not None]
        actors.invite(actor, number, dataclasses.replace(self._invitation, candidates=candidates))
        self.adopt(number, actor, is_newcomer=True)

    def running(self) -> list[ActorRank]:
        return [rank for rank in self.ranks.values() if rank.status is None]

    def wait_until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        return wait_until(condition, self._listen, time.monotonic() + timeout)

    def tell_all(self, message: Message) -> None:
        """Ranks that have a world see exits for themselves."""

    def signal(self, number: int, only: Sequence[Any] | None = None) -> None:
        if number == signal.SIGKILL:
            for rank in self.running() if only is None else only:
                self._ray.kill(rank.actor)

    def _listen(self, seconds: float) -> None:
        calls = list(self._listeners)
        self._ray.wait(calls, timeout=seconds)
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            rank, listener = self._listeners.pop(call)
            try:
                listener(self._ray.get(call))
            except self._ray.exceptions.RayError:
                rank.status = rank.status if rank.status is not None else 1
        running = {rank.actor: rank.number for rank in self.running()}
        for actor in self._watchdog.look(running, any(rank.done for rank in self.history)):
            rank = self.ranks[running[actor]]
            rank.frozen_for, rank.status = self._watchdog.timeout, 1

    def _expect(self, rank: ActorRank, call: Any, hear: Callable[[ActorRank, Any], object]) -> None:
        self._listeners[call] = rank, functools.partial(hear, rank)

    def _introduced(self, rank: ActorRank, facts: tuple[str, int, TcpAddress | None]) -> None:
        rank.host, rank.pid, rank.address = facts
        self._apply_membership()

    def _entered(self, rank: ActorRank, in_world: bool) -> None:
        rank.in_world |= in_world

    def _ended(self, rank: ActorRank, facts: tuple[ErrorReport | None, dict[Any, Any]]) -> None:
        rank.report, membership = facts
        rank.done, rank.status = rank.report is None, int(rank.report is not None)
        for who, entry in membership.items():
            self._membership[who] = max(entry, self._membership.get(who, entry))
        self._apply_membership()

    def _apply_membership(self) -> None:
        for rank in self.history:
            with contextlib.suppress(KeyError):
                rank.left_out = not self._membership[rank.host, rank.pid][1]
                rank.in_world = True
