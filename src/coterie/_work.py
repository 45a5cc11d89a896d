"""Calls that were made with async_op=True."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol

from coterie import _native
from coterie._errors import ClosedError, DeadlineError
from coterie._log import logger
from coterie._system.signals import is_interruption
from coterie._system.waiting import TICK, Bell, wait_until

_IDLE_TICKS = 20


class Pending(Protocol):
    """What a Work needs of a call. `_native.Pending` says what each method does."""

    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def finishes(self) -> bool: ...
    def sends(self) -> bool: ...
    def cancel(self) -> bool: ...
    def wait(self, timeout: float, /) -> bool: ...
    def warn(self, warning: _native.WaitWarning, waited: float, /) -> bool: ...
    def result(self) -> Any: ...
    def withdraw(self) -> bool: ...
    def claim(self) -> None: ...


class Work:
    """A call that goes on in the background, whether or not anyone waits for it.

    Leave its input unchanged, and its `out` unread, until it is done. It can be awaited.
    """

    __module__ = "coterie"
    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_claimed",
        "_failure",
        "_lock",
        "_pending",
        "_result",
        "_settled",
    )

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self._lock = threading.RLock()
        self._settled = False
        self._claimed = False  # The program has seen that it is done, so it can't be withdrawn.
        self._result: Any = None
        self._failure: Failure | None = None
        self._callbacks: list[Callable[[Work], object]] = []
        _watcher.watch(self, promptly=pending.finishes())

    def wait(self, timeout: float | None = None) -> Any:
        """The call's result, or its error, every time that it is asked for.

        `timeout` bounds this wait only: the call goes on until its own deadline.
        """
        if timeout is not None:
            self._wait_for(timeout)
        elif not self._settled:
            self._pending.wait(math.inf)
        self._settle(claims=True)
        return self._peek()

    def done(self) -> bool:
        """Whether the call has finished, failed or been cancelled."""
        if not self._pending.done():
            return False
        self._settle(claims=True)
        return True

    def cancel(self) -> bool:
        """Withdraw a receive or probe that has matched no message. Returns whether it did.

        `wait` then raises concurrent.futures.CancelledError.
        """
        return self._pending.cancelled() or (not self._pending.done() and self._pending.cancel())

    def add_done_callback(self, callback: Callable[[Work], object]) -> None:
        """Have `callback(work)` called when it is done.

        Callbacks run one at a time on a thread of Coterie's, and may make calls and wait for them.
        """
        if not callable(callback):
            raise TypeError(f"the callback must be callable, not {type(callback).__name__}")
        self._callbacks.append(callback)
        _watcher.watch(self, promptly=True)

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling it undoes a message's call. A collective goes on, and must be waited for."""
        from coterie import _awaiting

        late = None
        while not self._pending.done():
            try:
                yield from self._future().__await__()
            except BaseException as error:
                if not self._outlasts(error, insists=late is not None):
                    raise
                late = error
        if late is not None:
            _awaiting.cancel_at_next_await(late)
        return self.wait()

    # With these three, asyncio makes a task of the Work itself. One that it made of a wrapper could
    # be cancelled before it ever ran, and the call would not hear of that.

    def send(self, _: None, /) -> Any:
        if self._pending.done():
            raise StopIteration(self.wait())
        return next(self._future().__await__())

    def throw(self, error: BaseException, /, *_: object) -> Any:
        from coterie import _awaiting

        if not self._outlasts(error, insists=_awaiting.is_cancelled_again()):
            raise error
        return self.send(None)

    def close(self) -> None:
        self._withdraw()

    def __repr__(self) -> str:
        return f"<coterie.Work, {'done' if self._pending.done() else 'under way'}>"

    def _wait_for(self, timeout: float) -> None:
        _native.check_timeout(timeout)
        deadline = time.monotonic() + timeout
        # The core's wait is the quicker to see the call finish, but only stops at a tick.
        if timeout > 2 * TICK and not self._settled:
            self._pending.wait(timeout - TICK)
        if _first_done([self], deadline) is None:
            raise DeadlineError(f"the call is still under way after a wait of {timeout:g} s")

    def _future(self) -> Any:
        from coterie import _awaiting

        return _awaiting.future_of(self._pending.done, WaitWarning([self]).keep)

    def _outlasts(self, error: BaseException, insists: bool) -> bool:
        """Whether an await goes on after `error`, since its call can no longer be undone."""
        from coterie import _awaiting

        if self._withdraw() or not _awaiting.is_cancellation(error):
            return False
        return self._pending.done() or not insists

    def _withdraw(self) -> bool:
        """For when the waiter goes away. Returns False if the call has to be seen to its end."""
        with self._lock:
            if self._claimed:
                return self._pending.cancelled()
            if not self._pending.withdraw():
                return False
            if self._settled and self._pending.cancelled():
                if self._failure is not None:
                    self._failure.raised = True
                self._result, self._failure = None, _cancelled()
            return True

    def _poll(self) -> bool:
        """As `done`, for Coterie's own threads."""
        if done := self._pending.done():
            self._settle(claims=False)
        return done

    def _peek(self) -> Any:
        """The outcome, once it is settled."""
        if self._failure is not None:
            self._failure.raised = True
            raise self._failure.error
        return self._result

    def _settle(self, claims: bool) -> None:
        with self._lock:
            if not self._settled:
                try:
                    if self._pending.cancelled():
                        self._failure = _cancelled()
                    else:
                        self._result = self._pending.result()
                except BaseException as error:
                    on_main = threading.current_thread() is threading.main_thread()
                    if on_main and is_interruption(error):
                        raise  # The result can be asked for again.
                    self._failure = Failure(error, self._pending.sends())
                self._settled = True
            if claims:
                self._claimed = True
                self._pending.claim()
        _watcher.release(self)


def _cancelled() -> Failure:
    return Failure(CancelledError("the call was cancelled"))


def wait_any(works: Iterable[Work], timeout: float | None = None) -> Work:
    """The first of `works` to finish. Of several that have, it is the first listed."""
    works = list(works)
    if not all(isinstance(work, Work) for work in works):
        raise TypeError("wait_any takes the Work objects that calls with async_op=True return")
    if not works:
        raise ValueError("wait_any needs at least one Work")
    _native.check_timeout(0 if timeout is None else timeout)
    first = _first_done(works, math.inf if timeout is None else time.monotonic() + timeout)
    if first is None:
        raise DeadlineError(f"none of the {len(works)} calls finished in {timeout:g} s")
    return first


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
    seen, warning = _native.completions(), WaitWarning(works)

    def sleep(seconds: float) -> None:
        nonlocal seen
        _native.await_completion(seen, min(seconds, nap()))
        seen = _native.completions()
        warning.keep()

    return wait_until(condition, sleep, deadline)


class WaitWarning:
    """Has a wait in Python log the one warning that the core's own does when it grows long."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._works, self._since, self._state = works, time.monotonic(), _native.WaitWarning()

    def keep(self) -> None:
        """For each tick. The warning is of the first call that has a deadline."""
        if (waited := time.monotonic() - self._since) < TICK:
            return
        for work in self._works:
            if not work._pending.done() and work._pending.warn(self._state, waited):
                return


class Failure:
    """A call's error, which is logged if the Work goes away without having raised it."""

    def __init__(self, error: BaseException, of_send: bool = False) -> None:
        self.error = error
        self.raised = False
        self._of_send = of_send

    def __del__(self) -> None:
        # Closing and cancelling are how a program says that it wants no more of a call. But one
        # that ends with a send under way has more likely forgotten to wait for it.
        if self.raised or isinstance(self.error, CancelledError):
            return
        if self._of_send and isinstance(self.error, ClosedError):
            logger().warning("a send that nobody waited for was not delivered: %s", self.error)
        elif not isinstance(self.error, ClosedError):
            logger().warning("a call that nobody waited for failed: %s", self.error)


class _Watcher:
    """Keeps each Work, and so its arrays, alive until it is done, and runs the callbacks.

    Its thread wakes for every completion only while some Work needs that, and ends when idle.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # Finalizers and signal handlers may make calls.
        self._works: dict[Work, None] = {}
        self._prompt: dict[Work, None] = {}
        self._bell = Bell()
        self._thread: threading.Thread | None = None
        self._calling = False
        self._is_ending = False

    def watch(self, work: Work, promptly: bool) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="coterie-callbacks", daemon=True)
                thread.start()
                self._thread = thread
            (self._prompt if promptly else self._works)[work] = None
        if promptly:
            self._bell.ring()
            _native.add_completion()

    def finish(self, timeout: float) -> bool:
        def is_quiet() -> bool:
            due = any(work._callbacks and work._pending.done() for work in list(self._prompt))
            return not due and not self._calling

        self._is_ending = True
        if not wait_until(is_quiet, lambda s: time.sleep(s / 50), time.monotonic() + timeout):
            logger().warning("a callback of a Work is still running after %g s, at exit", timeout)
            return False
        self._sweep()  # So that failures are logged.
        return True

    def release(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)
            if not work._callbacks:
                self._prompt.pop(work, None)

    def _run(self) -> None:
        idle, swept = 0, 0.0
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():
                    return  # Ctrl-C came as it was started, and the next call starts another.
            seen = _native.completions()
            self._call_back()
            if time.monotonic() >= swept + TICK:
                self._sweep()
                swept = time.monotonic()
            with self._lock:
                idle = 0 if self._works or self._prompt else idle + 1
                if idle > _IDLE_TICKS:
                    self._thread = None
                    return
            if self._prompt:
                _native.await_completion(seen, TICK)
            else:
                self._bell.wait(TICK)

    def _sweep(self) -> None:
        for work in list(self._works):
            work._poll()

    def _call_back(self) -> None:
        # Looked at from the newest, a call that is done shows all before it in its group as done.
        for work in reversed([work for work in reversed(list(self._prompt)) if work._poll()]):
            self._calling = True
            while work._callbacks:
                try:
                    work._callbacks.pop(0)(work)
                except BaseException as error:
                    if not (self._is_ending and isinstance(error, ClosedError)):
                        logger().exception("a callback of a Work raised")
            self._calling = False
            self.release(work)


_watcher = _Watcher()


def finish_callbacks(timeout: float) -> bool:
    """For the end of the process: wait for those that are due, and return whether they have run."""
    return _watcher.finish(timeout)
