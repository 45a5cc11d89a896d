"""Collectives of several rounds, in which each round follows from what the last one brought.

Such a call is a generator that yields the request for a round, and is sent its result. To the other
ranks it is one call: it has one number, signature and deadline, and later collectives wait for its
end. If the generator raises, the call fails on all ranks. An error that leaves no rank waiting is
returned instead, and the group stays usable.

It may also yield a `Pause`, and END_OF_TURN, after which it only pauses and later calls go ahead.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar, cast

from coterie import _native
from coterie._calls.recipe import Draft, Planner, Request, cached
from coterie._membership import Membership
from coterie._native.rounds import Turn
from coterie._system.waiting import TICK
from coterie._work import Work, wait_for_calls

T = TypeVar("T")
END_OF_TURN: Final = None

_IDLE = 1.0
_LONGEST_NAP = 0.002


@dataclass(slots=True)
class Pause:
    """A wait for something outside the core. `is_over` keeps the deadline, by raising.

    If it is for a `work`, it ends with the completion of some call, and needs no polling.
    """

    is_over: Callable[[], bool]
    work: Work | None = None
    since: float = field(default_factory=time.monotonic)

    def nap(self) -> float:
        """How long to sleep before the next look: a small part of the wait so far."""
        return TICK if self.work else min((time.monotonic() - self.since) / 8, _LONGEST_NAP)

    def sit_out(self) -> None:
        wait_for_calls(self.is_over, math.inf, [self.work] if self.work else [], self.nap)


Rounds = Generator[Request | Pause | None, Any, T]

Start = Callable[[Any, int, bool], Any]
"""Makes a call, given its group, its timeout in nanoseconds and `async_op`."""


def run_alone(rounds: Rounds[T]) -> T:
    """Run a generator that only pauses."""
    return cast(T, _run(_NO_TURN, rounds))


@cached
def lead_recipe(
    planner: Planner, call: str, arguments: str, agreed: str | None = None
) -> _native.Recipe:
    """A recipe with a call's words and signature, and no plan."""
    return Draft(planner, call, arguments, agreed).build()


@dataclass(slots=True)
class Call:
    """What a native method's function may return instead of a request.

    `lead` comes from `lead_recipe`, and `size` is its input's, in bytes.
    A call with no `lead` only pauses, and has no place in the order. `cancel` may withdraw it.
    """

    lead: _native.Recipe | None
    size: int
    rounds: Rounds[Any]
    cancel: Callable[[], bool] = lambda: False

    def __call__(self, group: Membership, nanos: int, in_background: bool) -> Any:
        turn = _NO_TURN
        if self.lead is not None:
            turn = Turn(group, self.lead, self.size, nanos, not in_background)
        try:
            if in_background:
                call = _Background(group, turn, self.rounds, self.cancel)
                _stepper.add(call)
                return Work(cast(_native.Pending, call))
            outcome = _run(turn, self.rounds)
            turn.end()
        except BaseException as error:
            turn.give_up(_reason(error))
            raise
        return result_of(outcome)


class _NoTurn:
    def end(self) -> None:
        pass

    def give_up(self, why: str) -> None:
        pass


_NO_TURN = cast(Turn, _NoTurn())


def _run(turn: Turn, rounds: Rounds[Any]) -> Any:
    result = None
    try:
        while True:
            step, result = rounds.send(result), None
            if step is END_OF_TURN:
                turn.end()
            elif isinstance(step, Pause):
                step.sit_out()
            else:
                pending = turn.submit(step)
                pending.wait(math.inf)
                result = pending.result()
    except StopIteration as stop:
        return stop.value
    except BaseException as error:
        _break_off(turn, rounds, error)
        raise


def _break_off(turn: Turn, rounds: Rounds[Any], error: BaseException) -> None:
    """The other ranks are told before the generator cleans up."""
    turn.give_up(_reason(error))
    with contextlib.suppress(Exception, type(error)):
        rounds.throw(error)


def result_of(outcome: Any) -> Any:
    """Raise an error that a generator has returned."""
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _reason(error: BaseException) -> str:
    return ascii(error)[:300] if isinstance(error, Exception) else "it was interrupted"


class _Background:
    """A call made with async_op=True, in the shape of a `_native.Pending`.

    Only the stepper runs its generator, so an interrupted wait leaves it unharmed.
    """

    def __init__(
        self, group: Membership, turn: Turn, rounds: Rounds[Any], cancel: Callable[[], bool]
    ) -> None:
        self._cancel, self._cancelled = cancel, False
        self.pause: Pause | None = None
        self._group = group
        self._turn = turn
        self._rounds = rounds
        self._round: _native.Pending | None = None
        self._outcome: Any = None
        self._done = False

    def step(self) -> None:
        """Go as far as is possible without waiting."""
        try:
            while self._round is None or self._round.done():
                if self.pause is not None and not self.pause.is_over():
                    break
                result = None if self._round is None else self._round.result()
                self._round = self.pause = None
                step = self._rounds.send(result)
                if step is END_OF_TURN:
                    self._turn.end()
                elif isinstance(step, Pause):
                    self.pause = step
                else:
                    self._round = self._turn.submit(step)
                    _native.add_completion()  # A thread that waits can now move this round along.
            return
        except StopIteration as stop:
            self._outcome, self._done = stop.value, True  # First, so that calls finish in order.
            self._turn.end()
        except BaseException as error:
            _break_off(self._turn, self._rounds, error)
            self._outcome, self._done = error, True
        self._rounds.close()
        _native.add_completion()

    def disown(self) -> None:
        """For a forked child, which has no stepper."""
        self._outcome, self._done = self._group._closed_error(forked=True), True

    def done(self) -> bool:
        return self._done

    def wait(self, timeout: float) -> bool:
        began, vigil = time.monotonic(), _native.Vigil()
        deadline = began + timeout
        while True:
            seen, current = _native.completions(), self._round
            if self._done or (left := deadline - time.monotonic()) <= 0:
                return self._done
            if current is not None and not current.done():
                current.wait(left)
            else:
                _native.await_completion(seen, min(left, TICK))
                if self.pause is not None:  # In a round, the core's wait warns.
                    self.warn(vigil, time.monotonic() - began)

    def warn(self, vigil: _native.Vigil, waited: float) -> bool:
        pause = self.pause
        awaited = pause.work._pending if pause and pause.work else self._round
        return awaited is not None and awaited.warn(vigil, waited)

    def result(self) -> Any:
        outcome, self._outcome = self._outcome, None
        return result_of(outcome)

    def cancel(self) -> bool:
        self._cancelled = self._cancelled or self._cancel()
        _native.add_completion()
        return self._cancelled

    def cancelled(self) -> bool:
        return self._cancelled

    def finishes(self) -> bool:
        return False


class _Stepper:
    """The thread that starts each round of the calls in the background. It ends when idle.

    It never waits for one call, so calls of different groups can't hold each other up. Nor is it
    the callbacks' thread, since a callback may wait for such a call.
    """

    def __init__(self) -> None:
        self._calls: list[_Background] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        for call in self._calls:
            call.disown()
        self._calls = []
        self._changed = threading.Condition()
        self._running = False

    def add(self, call: _Background) -> None:
        with self._changed:
            if not self._running:
                threading.Thread(target=self._run, name="coterie-rounds", daemon=True).start()
                self._running = True
            self._calls.append(call)
            self._changed.notify()
        _native.add_completion()

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._calls, _IDLE):
                    self._running = False
                    return
            seen = _native.completions()
            self._step_all()
            if calls := list(self._calls):
                _native.await_completion(
                    seen, min(c.pause.nap() if c.pause else TICK for c in calls)
                )

    def _step_all(self) -> None:
        for call in list(self._calls):
            call.step()
            if call.done():
                self._calls.remove(call)


_stepper = _Stepper()
