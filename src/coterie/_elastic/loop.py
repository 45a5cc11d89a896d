"""A loop of steps that outlasts its ranks."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

from coterie._arrays import checks
from coterie._elastic import gradients
from coterie._elastic.snapshot import Snapshot
from coterie._errors import ClosedError, CoterieError, DeadlineError, PeerLostError
from coterie._group import Group
from coterie._recovery.group import Flag, decide, least_size
from coterie._recovery.join_listener import accepts_newcomers
from coterie._system.log import logger

_State = TypeVar("_State", bound=dict[Any, Any])

_MAX_RETRIES = 3
# Between two looks for newcomers, each of which holds up all ranks for a tenth of a second.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0


def elastic(
    world: Group,
    setup: Callable[[Group], object] | None,
    step: Callable[[Group, _State], bool | None],
    state: _State,
    *,
    size: int | None = None,
) -> Group:
    """Call `step(group, state)` until it returns True on some rank, and return the last group.

    Each step is committed by all ranks or by none. If it fails for a lost rank, the group shrinks,
    `state` is put back in place as it was before the step, and the step is run again. So `state` is
    a dict of all that a step changes: arrays, tensors, objects with `state_dict`, and other values.
    The `grad` of their parameters is put back too, and that of a ShardedOptimizer's.

    While the group has fewer than `size` ranks, by default as many as the job began with, it takes
    in newcomers. Their `state` is overwritten by a survivor's. `setup(group)` runs at the start and
    after each change of members, when `state` is in order, to build what depends on the group.
    """
    if not isinstance(world, Group):
        raise TypeError(f"world must be a Group, not {type(world).__name__}")
    if not callable(step) or not (setup is None or callable(setup)):
        raise TypeError("elastic takes the functions setup(group), or None, and step(group, state)")
    if not isinstance(state, dict):
        raise TypeError(f"state must be a dict that steps change, not {type(state).__name__}")
    if size is not None:
        checks.count(size, "size")
    return _Loop(world, setup, step, state, size).run()


class _Loop:
    group: Group
    is_set_up: bool
    looks: bool  # Whether all ranks are to look for newcomers before the next step.
    pause: float
    next_look: float

    def __init__(
        self,
        world: Group,
        setup: Callable[[Group], object] | None,
        step: Callable[[Group, Any], bool | None],
        state: dict[Any, Any],
        size: int | None,
    ) -> None:
        self.setup, self.step, self.state = setup, step, state
        info = world._history.rank_info
        self.wanted = (size or info.size) if info and accepts_newcomers(info) else 0
        self.committed = Snapshot(state)
        self.outside: list[Any] = []  # Parameters whose gradients are put back with the state.
        self.has_state = not world.joined
        self.failed_retries = 0
        self._move_to(world)

    def run(self) -> Group:
        while True:
            flags, error = self._attempt()
            # A rank whose step failed goes straight to shrink, which the others count as a no vote.
            outcome = None if error else decide(self.group, "elastic", flags, self.group._timeout)
            if outcome is None or not outcome.flags & Flag.SUCCEEDED:
                self._recover(error)
                continue
            self.committed = Snapshot(self.state)
            if self.is_set_up:
                self.failed_retries = 0
            else:  # `setup` may have made a model or an optimizer.
                self.outside = gradients.outside_of(self.committed.tensors)
            self.committed.keep_grads(self.outside)
            self.is_set_up = True
            self.looks = not outcome.flags & Flag.SKIPS_GROW
            if outcome.absent:
                self._move_to(self.group.shrink())
            if not outcome.flags & Flag.GOES_ON:
                return self.group

    def _attempt(self) -> tuple[Flag, Exception | None]:
        """Run `setup` or one step.

        Returns this rank's flags for the commit, and any lost-peer error.
        """
        flags = Flag.SUCCEEDED | Flag.GOES_ON | Flag.SKIPS_GROW
        try:
            if self.looks or self.group.size < least_size(self.group):
                self._look_for_newcomers()
            if not self.is_set_up:
                self._set_up()
            elif _is_last(self.step(self.group, self.state)):
                flags &= ~Flag.GOES_ON
        except Exception as error:
            if not _is_a_loss(error):
                raise
            logger().info("%r recovers from: %s", self.group, error)
            return flags, error
        is_short = self.group.size < self.wanted
        if is_short and self.group.rank == 0 and time.monotonic() >= self.next_look:
            flags &= ~Flag.SKIPS_GROW
        return flags, None

    def _set_up(self) -> None:
        holders = self.group.all_gather(self.has_state).tolist()
        if not any(holders):
            raise CoterieError(
                "all ranks that held the job's state are lost; only newcomers are left"
            )
        if not all(holders):
            content = self.group.broadcast_object(self.committed.content, root=holders.index(True))
            if not self.has_state:
                self.committed.content, self.has_state = content, True
                self.committed.restore()
        if self.setup is not None:
            self.setup(self.group)

    def _recover(self, error: Exception | None) -> None:
        before = self.group.size
        self._move_to(self.group.shrink())
        self.committed.restore()
        self.failed_retries = self.failed_retries + 1 if self.group.size == before else 0
        if self.failed_retries == _MAX_RETRIES:
            error = error or CoterieError("the step keeps failing on another rank")
            error.add_note(
                f"elastic tried {self.failed_retries} times, and no rank was lost meanwhile."
            )
            raise error

    def _look_for_newcomers(self) -> None:
        if (grown := self.group.grow()) is not self.group:
            return self._move_to(grown)
        self.pause = min(2 * self.pause, _LONGEST_PAUSE)
        self.next_look = time.monotonic() + self.pause

    def _move_to(self, group: Group) -> None:
        self.group, self.is_set_up, self.looks = group, False, False
        self.pause, self.next_look = _SHORTEST_PAUSE, time.monotonic() + _SHORTEST_PAUSE


def _is_last(result: object) -> bool:
    """Strict, since a step that returned its loss would otherwise end the work at once."""
    return result is not None and checks.flag(result, "what step returns")


def _is_a_loss(error: BaseException | None) -> bool:
    """Whether `error` is due to another rank. A library may have wrapped it in its own."""
    while error is not None and not isinstance(error, CoterieError):
        error = error.__cause__
    if isinstance(error, ClosedError):
        return error._by_peer
    # A grow that too few newcomers came to blames no rank.
    return isinstance(error, PeerLostError) or (
        isinstance(error, DeadlineError) and bool(error.ranks)
    )
