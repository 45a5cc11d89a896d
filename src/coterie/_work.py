"""Calls that were made with async_op=True."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from coterie import _native
from coterie._errors import ClosedError, DeadlineError
from coterie._log import logger
from coterie._system.waiting import TICK, wait_until

_IDLE_TICKS = 20


class Work:
    """A call that goes on in the background, whether or not anyone waits for it.

    Leave its input unchanged, and its `out` unread, until it is done. It can be awaited.
    """

    __module__ = "coterie"
    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_failure",
        "_lock",
        "_pending",
        "_result",
        "_settled",
        "_vigil",
    )

    def __init__(self, pending: _native.Pending) -> None:
        self._pending = pending
        self._lock = threading.RLock()
        self._settled = False
        self._result: Any = None
        self._failure: Failure | None = None
        self._callbacks: list[Callable[[Work], object]] = []
        self._vigil: Vigil | None = None  # While it is awaited.
        _watcher.watch(self, promptly=pending.finishes())

    def wait(self, timeout: float | None = None) -> Any:
        """The call's result, or its error, every time that it is asked for.

        `timeout` bounds this wait only: the call goes on until its own deadline.
        """
        if timeout is not None:
            self._wait_for(timeout)
        elif not self._settled:
            self._pending.wait(math.inf)
        self._settle()
        if self._failure is not None:
            self._failure.raised = True
            raise self._failure.error
        return self._result

    def done(self) -> bool:
        """Whether the call has finished, failed or been cancelled."""
        if not self._pending.done():
            return False
        self._settle()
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
        import asyncio

        if not self.done():
            loop, finished = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: Work) -> None:
                with contextlib.suppress(RuntimeError):  # The loop may be closed by now.
                    loop.call_soon_threadsafe(finished.set)

            self._vigil = Vigil([self])
            self.add_done_callback(wake)
            try:
                yield from finished.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()  # Otherwise a receive would swallow a message that nobody reads.
                raise
            finally:
                self._vigil = None
        return self.wait()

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

    def _settle(self) -> None:
        with self._lock:
            if self._settled:
                return
            try:
                if self._pending.cancelled():
                    raise CancelledError("the receive was cancelled")
                self._result = self._pending.result()
            except BaseException as error:
                self._failure = Failure(error)
            self._settled = True
        _watcher.release(self)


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
    seen, vigil = _native.completions(), Vigil(works)

    def sleep(seconds: float) -> None:
        nonlocal seen
        _native.await_completion(seen, min(seconds, nap()))
        seen = _native.completions()
        vigil.keep()

    return wait_until(condition, sleep, deadline)


class Vigil:
    """Has a wait in Python log the one warning that the core's own does when it grows long."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._works, self._since, self._state = works, time.monotonic(), _native.Vigil()

    def keep(self) -> None:
        """For each tick. The warning is of the first call that has a deadline."""
        if (waited := time.monotonic() - self._since) < TICK:
            return
        for work in self._works:
            if not work._pending.done() and work._pending.warn(self._state, waited):
                return


class Failure:
    """A call's error, which is logged if the Work goes away without having raised it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.raised = False

    def __del__(self) -> None:
        # Closing and cancelling are how a program says that it wants no more of a call.
        if not self.raised and not isinstance(self.error, ClosedError | CancelledError):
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
        self._stirred = threading.Event()
        self._running = False

    def watch(self, work: Work, promptly: bool) -> None:
        with self._lock:
            (self._prompt if promptly else self._works)[work] = None
            if not self._running:
                threading.Thread(target=self._run, name="coterie-callbacks", daemon=True).start()
                self._running = True
        if promptly:
            self._stirred.set()
            _native.add_completion()

    def release(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)
            if not work._callbacks:
                self._prompt.pop(work, None)

    def _run(self) -> None:
        idle, swept = 0, 0.0
        while True:
            self._stirred.clear()
            seen = _native.completions()
            self._call_back()
            if time.monotonic() >= swept + TICK:
                self._sweep()
                swept = time.monotonic()
            with self._lock:
                idle = 0 if self._works or self._prompt else idle + 1
                if idle > _IDLE_TICKS:
                    self._running = False
                    return
            if self._prompt:
                _native.await_completion(seen, TICK)
            else:
                self._stirred.wait(TICK)

    def _sweep(self) -> None:
        for work in list(self._works):
            work.done()
        for work in list(self._prompt):
            if (vigil := work._vigil) is not None:
                vigil.keep()

    def _call_back(self) -> None:
        # Looked at from the newest, a call that is done shows all before it in its group as done.
        for work in reversed([work for work in reversed(list(self._prompt)) if work.done()]):
            while work._callbacks:
                try:
                    work._callbacks.pop(0)(work)
                except BaseException:
                    logger().exception("a callback of a Work raised")
            self.release(work)


_watcher = _Watcher()
