"""Holds Ctrl-C back until a reading is between items.

A KeyboardInterrupt that passes through a stream's generators ends them, with all that they hold.
So while anything is being read, SIGINT has a handler that puts off the usual one if the signal
lands inside a `guarded` function. That function calls `deliver` where it is safe. Setting a handler
around each item instead would cost more than the item.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_GRACE_SECONDS = 1.0
"""How long the caller's own function may hold up Ctrl-C. A second Ctrl-C ends that at once."""

pending: list[_Signal] = []
"""The signal that is being held back, if any."""

_guarded: set[CodeType] = set()
_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def guarded(function: F) -> F:
    """Mark a function that calls `deliver` after each sleep and on each way out."""
    _guarded.add(function.__code__)
    return function


def deliver() -> bool:
    """Run the handler that was put off, if that was for the calling frame, and say if so."""
    if not pending or pending[0].frame is not sys._getframe(1):
        return False
    held = pending.pop()
    held.handler(signal.SIGINT, held.frame)
    return True


class Guard:
    """Keeps the handler in place until it is released or dropped."""

    def __init__(self) -> None:
        _guards.add(self)
        usual = signal.getsignal(signal.SIGINT)
        if _on_main_thread() and callable(usual) and not isinstance(usual, _Handler):
            signal.signal(signal.SIGINT, _Handler(usual))

    def release(self) -> None:
        _guards.discard(self)
        if not _guards and not sys.is_finalizing() and _on_main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if isinstance(handler, _Handler):
                signal.signal(signal.SIGINT, handler.usual)

    __del__ = release


class _Signal:
    def __init__(self, handler: Callable[..., Any], frame: FrameType) -> None:
        self.handler, self.frame = handler, frame


class _Handler:
    def __init__(self, usual: Callable[..., Any]) -> None:
        self.usual = usual
        self._repeated = False  # The next signal is ours, and may find the first one delivered.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        repeated, self._repeated = self._repeated, False
        if pending:
            pending.clear()
        elif repeated:
            return
        elif (outermost := _outermost(frame)) is not None:
            pending.append(_Signal(self.usual, outermost))
            # `threading` takes locks that the interrupted code may hold.
            _thread.start_new_thread(self._repeat, (weakref.ref(pending[0]),))
            return
        self.usual(number, frame)

    def _repeat(self, held: weakref.ref[_Signal]) -> None:
        time.sleep(_GRACE_SECONDS)
        if held() in pending:
            self._repeated = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _outermost(frame: FrameType | None) -> FrameType | None:
    """An inner reading's interrupt would pass through the generators of the outer one."""
    found = None
    while frame is not None:
        found = frame if frame.f_code in _guarded else found
        frame = frame.f_back
    return found


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


os.register_at_fork(after_in_child=pending.clear)
