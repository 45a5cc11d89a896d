"""Calls that were made with async_op=True."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NoReturn, Protocol

from coterie import _native
from coterie._errors import ClosedError, DeadlineError
from coterie._system.log import logger
from coterie._system.threads import OnDemandThread
from coterie._system.waiting import TICK, wait_until

_IDLE_TICKS = 20


class Pending(Protocol):
    """What a Work needs of a call that Python makes."""

    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def finishes(self) -> bool:
        """Whether `result` has work to do that should not wait for a caller."""

    def cancel(self) -> bool: ...
    def wait(self, timeout: float, /) -> bool: ...
    def warn(self, warning: _native.WaitWarning, waited: float, /) -> bool: ...
    def result(self) -> Any:
        """It can be asked for again if it was interrupted."""

    def withdraw(self) -> bool:
        """See `_native.Work._withdraw`."""

    def claim(self) -> None:
        """The program knows the outcome. Frees what `withdraw` would need."""


class Work(_native.Work):
    """A call that goes on in the background, whether or not anyone waits for it.

    Leave its input unchanged, and its `out` unread, until it is done. It can be awaited.
    """

    __module__ = "coterie"
    __slots__ = ()

    def add_done_callback(self, callback: Callable[[Work], object]) -> None:
        """Have `callback(work)` called when it is done.

        Callbacks run one at a time on a thread of Coterie's, and may make calls and wait for them.
        """
        if not callable(callback):
            raise TypeError(f"the callback must be callable, not {type(callback).__name__}")
        _watcher.watch(self, callback)

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling it undoes a message's call. A collective goes on, and must be waited for."""
        from coterie._system import awaiting

        late = None
        while not self._is_done():
            try:
                yield from self._future().__await__()
            except BaseException as error:
                if not self._outlasts(error, insists=late is not None):
                    raise
                late = error
        if late is not None:
            awaiting.cancel_at_next_await(late)
        return self.wait()

    # With these three, asyncio makes a task of the Work itself. One that it made of a wrapper could
    # be cancelled before it ever ran, and the call would not hear of that.

    def send(self, _: None, /) -> Any:
        if self._is_done():
            raise StopIteration(self.wait())
        return next(self._future().__await__())

    def throw(self, error: BaseException, /, *_: object) -> Any:
        from coterie._system import awaiting

        if not self._outlasts(error, insists=awaiting.is_cancelled_again()):
            raise error
        return self.send(None)

    def close(self) -> None:
        self._withdraw()

    def __repr__(self) -> str:
        return f"<coterie.Work, {'done' if self._is_done() else 'under way'}>"

    def _wait_for(self, timeout: float) -> None:
        _native.check_timeout(timeout)
        deadline = time.monotonic() + timeout
        # The core's wait is the quicker to see the call finish, but only stops at a tick.
        if timeout > 2 * TICK:
            self._drive(timeout - TICK)
        if _first_done([self], deadline) is None:
            raise DeadlineError(f"the call is still under way after a wait of {timeout:g} s")

    def _future(self) -> Any:
        from coterie._system import awaiting

        self._hurry()
        return awaiting.future_of(self._is_done, LongWait([self]).keep)

    def _outlasts(self, error: BaseException, insists: bool) -> bool:
        """Whether an await goes on after `error`, since its call can no longer be undone."""
        from coterie._system import awaiting

        if self._withdraw() or not awaiting.is_cancellation(error):
            return False
        return self._is_done() or not insists


def wait_all(works: Iterable[Work], timeout: float | None = None) -> list[Any]:
    """The results of `works`, in order, once all have finished.

    If some have failed, it raises the error of the first of those. `timeout` bounds this wait only.
    """
    works = _checked(works, "wait_all")
    if timeout is not None:
        _native.check_timeout(timeout)
        deadline = time.monotonic() + timeout
        for work in works:
            if _first_done([work], deadline) is None:
                left = sum(not each._is_done() for each in works)
                raise DeadlineError(
                    f"{left} of the {len(works)} calls are still under way after {timeout:g} s"
                )
    # All first, so that none still uses its arrays when an error is raised.
    for work in works:
        work._drive(math.inf)
    return [work.wait() for work in works]


def wait_any(works: Iterable[Work], timeout: float | None = None) -> Work:
    """The first of `works` to finish. Of several that have, it is the first listed."""
    works = _checked(works, "wait_any")
    if not works:
        raise ValueError("wait_any needs at least one Work")
    _native.check_timeout(0 if timeout is None else timeout)
    first = _first_done(works, math.inf if timeout is None else time.monotonic() + timeout)
    if first is None:
        raise DeadlineError(f"none of the {len(works)} calls finished in {timeout:g} s")
    return first


def _checked(works: Iterable[Work], call: str) -> list[Work]:
    works = list(works)
    for work in works:
        if not isinstance(work, Work):
            raise TypeError(f"{call} takes the Work objects that calls with async_op=True return")
    return works


def _first_done(works: list[Work], deadline: float) -> Work | None:
    def first() -> Work | None:
        return next((work for work in works if work.done()), None)

    if (work := first()) is None and wait_for_calls(first, deadline, works):
        return first()
    return work


def wait_for_calls(
    condition: Callable[[], object],
    deadline: float,
    works: Sequence[Work],
    nap: Callable[[], float] = lambda: TICK,
) -> bool:
    """As `wait_until`, woken by any call that finishes. A long wait warns of one of `works`."""
    seen, warning = _native.completions(), LongWait(works)

    def sleep(seconds: float) -> None:
        nonlocal seen
        _native.await_completion(seen, min(seconds, nap()))
        seen = _native.completions()
        warning.keep()

    return wait_until(condition, sleep, deadline)


class LongWait:
    """Has a wait in Python log the one warning that the core's own does when it grows long."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._works, self._since, self._state = works, time.monotonic(), _native.WaitWarning()

    def keep(self) -> None:
        """For each tick. The warning is of the first call that has a deadline."""
        if (waited := time.monotonic() - self._since) < TICK:
            return
        for work in self._works:
            if not work._is_done() and work._warn(self._state, waited):
                return


class Failure:
    """A call's error, which is logged if the Work goes away without having raised it."""

    def __init__(self, error: BaseException, of_send: bool = False, is_quiet: bool = False) -> None:
        self.error = error
        self.raised = is_quiet
        self._of_send = of_send

    def throw(self) -> NoReturn:
        self.raised = True
        raise self.error

    def __del__(self) -> None:
        # Closing and cancelling are how a program says that it wants no more of a call. But one
        # that ends with a send under way has more likely forgotten to wait for it.
        if self.raised or isinstance(self.error, CancelledError):
            return
        if self._of_send and isinstance(self.error, ClosedError):
            logger().warning("a send that nobody waited for was not delivered: %s", self.error)
        elif not isinstance(self.error, ClosedError):
            logger().warning("a call that nobody waited for failed: %s", self.error)


def cancellation() -> Failure:
    return Failure(CancelledError("the call was cancelled"))


class _Watcher:
    """Settles the calls that nobody waits for, which frees their arrays, and runs the callbacks.

    Its thread wakes for every completion only while some Work needs that, and ends when idle.
    """

    def __init__(self) -> None:
        self._thread = OnDemandThread("coterie-callbacks", self._step)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        _native.forget_works()
        self._lock = threading.RLock()  # Finalizers and signal handlers may make calls.
        self._prompt: dict[Work, list[Callable[[Work], object]]] = {}  # With their callbacks.
        self._idle_ticks, self._swept_at = 0, 0.0
        self._calling = False
        self._is_ending = False

    def watch(self, work: Work | None, *callbacks: Callable[[Work], object]) -> None:
        """Have the thread run. It sees promptly to `work`, and to the others once a tick."""
        self._thread.wake()  # First too, so that a callback is never added that no thread will run.
        if work is None:
            return
        with self._lock:
            self._prompt.setdefault(work, []).extend(callbacks)
        if callbacks:
            work._hurry()
        self._thread.wake()
        _native.add_completion()

    def finish(self, timeout: float) -> bool:
        def is_quiet() -> bool:
            due = any(some and work._is_done() for work, some in list(self._prompt.items()))
            return not due and not self._calling

        self._is_ending = True
        if not wait_until(is_quiet, lambda s: time.sleep(s / 50), time.monotonic() + timeout):
            logger().warning("a callback of a Work is still running after %g s, at exit", timeout)
            return False
        self._sweep()  # So that failures are logged.
        return True

    def _step(self) -> float | None:
        seen = _native.completions()
        self._call_back()
        if time.monotonic() >= self._swept_at + TICK:
            self._sweep()
            self._swept_at = time.monotonic()
        self._idle_ticks = 0 if _native.has_had_work() else self._idle_ticks + 1
        if self._prompt:
            _native.await_completion(seen, TICK)
            return 0
        if self._idle_ticks <= _IDLE_TICKS or not _native.stop_watching():
            return TICK
        self._idle_ticks = 0
        return None

    def _sweep(self) -> None:
        for work in _native.unsettled_works():
            work._poll()

    def _call_back(self) -> None:
        # Looked at from the newest, a call that is done shows all before it in its group as done.
        for work in reversed([work for work in reversed(list(self._prompt)) if work._poll()]):
            self._calling = True
            while (callback := self._next_callback(work)) is not None:
                try:
                    callback(work)
                except BaseException as error:
                    if not (self._is_ending and isinstance(error, ClosedError)):
                        logger().exception("a callback of a Work raised")
            self._calling = False

    def _next_callback(self, work: Work) -> Callable[[Work], object] | None:
        with self._lock:
            if callbacks := self._prompt[work]:
                return callbacks.pop(0)
            del self._prompt[work]
            return None


_watcher = _Watcher()
watch = _watcher.watch


def finish_callbacks(timeout: float) -> bool:
    """For the end of the process: wait for those that are due, and return whether they have run."""
    return _watcher.finish(timeout)
