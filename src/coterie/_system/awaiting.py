"""What asyncio needs in order to await a call."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from coterie._system.stepper import stepper
from coterie._system.waiting import TICK


class _Waker:
    def __init__(self, is_done: Callable[[], bool], each_look: Callable[[], None]) -> None:
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._is_done, self._each_look = is_done, each_look

    def step(self) -> float | None:
        loop = self.future.get_loop()
        if self.future.cancelled() or loop.is_closed():
            return None
        if not self._is_done():
            self._each_look()
            return TICK
        with contextlib.suppress(RuntimeError):  # The loop may be closed by now.
            loop.call_soon_threadsafe(self._wake)
        return None

    def disown(self) -> None:
        pass

    def _wake(self) -> None:
        if not self.future.cancelled():
            self.future.set_result(None)


def future_of(is_done: Callable[[], bool], each_look: Callable[[], None]) -> asyncio.Future[None]:
    """A future of the running loop, which is done when the call is."""
    waker = _Waker(is_done, each_look)
    stepper.add(waker)
    return waker.future


def is_cancellation(error: BaseException) -> bool:
    return isinstance(error, asyncio.CancelledError)


def is_cancelled_again() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 1


def cancel_at_next_await(cancellation: BaseException) -> None:
    """For a cancellation that came too late for a call. It lapses if it is taken back first.

    `asyncio.timeout` does that when its block ends, which then was just in time.
    """
    task = asyncio.current_task()
    assert task is not None
    requests = task.cancelling()

    def cancel() -> None:
        if not task.done() and task.cancelling() == requests:
            task.uncancel()
            task.cancel(*cancellation.args[:1])

    task.get_loop().call_soon(cancel)
