"""Collectives of several rounds, in which each round follows from what the last one brought.

Such a call is a generator that yields each round, prepared, and is sent its result. To the other
ranks it is one call: it has one number, signature and deadline, and later collectives wait for its
end. If the generator raises, the call fails on all ranks. An error that leaves no rank waiting is
returned instead, and the group stays usable.

It may also yield a `Pause`, and END_OF_TURN, after which it only pauses and later calls go ahead.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar, cast

from coterie import _native
from coterie._calls.prepared import Prepared, Words
from coterie._native.rounds import Turn
from coterie._system.stepper import stepper
from coterie._system.waiting import TICK
from coterie._work import Work, wait_for_calls

T = TypeVar("T")
END_OF_TURN: Final = None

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

    def __post_init__(self) -> None:
        if self.work is not None:
            self.work._hurry()

    def sit_out(self) -> None:
        wait_for_calls(self.is_over, math.inf, [self.work] if self.work else [], self.nap)


Rounds = Generator[Prepared | Pause | None, Any, T]

Start = Callable[[Any, int, bool], Any]
"""Makes a call, given its group, its timeout in nanoseconds and `async_op`."""


def run_alone(rounds: Rounds[T]) -> T:
    """Run a generator that only pauses."""
    return cast(T, _run(_NO_TURN, rounds))


@dataclass(slots=True)
class Call:
    """What a native method's function may return instead of a prepared call.

    `size` is its input's, in bytes.
    A call with no `words` only pauses, and has no place in the order. It is a message, which
    `cancel` and `withdraw` may undo as those of a Pending do.
    """

    words: Words | None
    size: int
    rounds: Rounds[Any]
    cancel: Callable[[], bool] = lambda: False
    withdraw: Callable[[], bool] = lambda: False

    def __call__(self, group: _native.Group, nanos: int, in_background: bool) -> Any:
        turn = _NO_TURN
        if self.words is not None:
            turn = Turn(group, self.words, self.size, nanos, not in_background)
        try:
            if in_background:
                call = _Background(group, turn, self)
                stepper.add(call)
                return Work(call)
            outcome = _run(turn, self.rounds)
            turn.end()
        except BaseException as error:
            turn.give_up(reason_for(error))
            self.withdraw()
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
                result = turn.run(step)
    except StopIteration as stop:
        return stop.value
    except BaseException as error:
        _break_off(turn, rounds, error)
        raise


def _break_off(turn: Turn, rounds: Rounds[Any], error: BaseException) -> None:
    """The other ranks are told before the generator cleans up."""
    turn.give_up(reason_for(error))
    with contextlib.suppress(Exception, type(error)):
        rounds.throw(error)


def result_of(outcome: Any) -> Any:
    """Raise an error that a generator has returned."""
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def reason_for(error: BaseException) -> str:
    return ascii(error)[:300] if isinstance(error, Exception) else "it was interrupted"


class _Background:
    """A call made with async_op=True, as a `Pending`.

    Only the stepper runs its generator, so an interrupted wait leaves it unharmed.
    """

    def __init__(self, group: _native.Group, turn: Turn, call: Call) -> None:
        self._call = call
        self._cancelled = self._unclaimed = False
        self.pause: Pause | None = None
        self._group = group
        self._turn = turn
        self._rounds = call.rounds
        self._round: _native.Work | None = None
        self._outcome: Any = None
        self._done = False

    def step(self) -> float | None:
        try:
            while self._round is None or self._round._is_done():
                if self.pause is not None and not self.pause.is_over():
                    break
                result = None if self._round is None else self._round.wait()
                # Nothing here may hold the call's arrays once a waiting thread sees it done.
                self._round = self.pause = step = None
                step = self._rounds.send(result)
                if step is END_OF_TURN:
                    self._turn.end()
                elif isinstance(step, Pause):
                    self.pause = step
                else:
                    self._round = self._turn.start(step)
                    _native.add_completion()  # A thread that waits can now move this round along.
            return self.pause.nap() if self.pause else TICK
        except StopIteration as stop:
            self._outcome, self._done = stop.value, True  # First, so that calls finish in order.
            self._turn.end()
        except BaseException as error:
            _break_off(self._turn, self._rounds, error)
            self._outcome, self._done = error, True
        self._rounds.close()
        _native.add_completion()
        return None

    def disown(self) -> None:
        self._outcome, self._done = self._group._closed_error(forked=True), True

    def done(self) -> bool:
        return self._done

    def wait(self, timeout: float) -> bool:
        began, warning = time.monotonic(), _native.WaitWarning()
        deadline = began + timeout
        while True:
            seen, current = _native.completions(), self._round
            if self._done or (left := deadline - time.monotonic()) <= 0:
                return self._done
            if current is not None and not current._is_done():
                current._drive(left)
            else:
                _native.await_completion(seen, min(left, TICK))
                if self.pause is not None:  # In a round, the core's wait warns.
                    self.warn(warning, time.monotonic() - began)

    def warn(self, warning: _native.WaitWarning, waited: float) -> bool:
        pause = self.pause
        awaited = pause.work if pause and pause.work else self._round
        return awaited is not None and awaited._warn(warning, waited)

    def result(self) -> Any:
        return result_of(self._outcome)

    def cancel(self) -> bool:
        self._cancelled = self._cancelled or self._call.cancel()
        _native.add_completion()
        return self._cancelled

    def cancelled(self) -> bool:
        return self._cancelled

    def finishes(self) -> bool:
        return False

    def withdraw(self) -> bool:
        if self._call.words is None:
            self._cancelled = self._cancelled or self._call.withdraw()
            _native.add_completion()
            return self._cancelled
        if not self._unclaimed:
            self._unclaimed = True
            self._group._count_unclaimed(1)
        return True

    def claim(self) -> None:
        if self._unclaimed:
            self._unclaimed = False
            self._group._count_unclaimed(-1)
