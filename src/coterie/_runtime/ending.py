"""Ends the groups that are still open when their process does."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Protocol

from coterie import _native
from coterie._bootstrap import launcher_socket
from coterie._errors import CoterieError
from coterie._runtime import delivery
from coterie._system.exit import after_exit_handlers, before_child_exits
from coterie._system.log import logger
from coterie._system.wire import valid_text
from coterie._work import finish_callbacks

_LONGEST_REASON = 2000
_CALLBACKS_AFTER_ERROR = 10.0


class Open(Protocol):
    def _close(self, error: str, /) -> None: ...
    def _deliver(self, is_failing: bool, /) -> _native.Undelivered: ...


class _Process:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.groups: dict[weakref.ref[Open], None] = {}  # Oldest first.
        self.timeout: float | None = None  # The longest of any world so far.

    def living(self) -> list[Open]:
        return [group for each in self.groups.copy() if (group := each()) is not None]


_process = _Process()

last_calls: list[Callable[[], object]] = []
"""What a layer still has to do in its groups, when a process ends with no error."""


def add_world(timeout: float) -> None:
    if _process.timeout is None:
        before_child_exits(_flush)
    _process.timeout = max(_process.timeout or 0, timeout)


def enrol(group: Open) -> None:
    groups = _process.groups
    groups[weakref.ref(group, groups.pop)] = None


def open_groups() -> list[Open]:
    return _process.living()


def printable(text: str) -> str:
    return valid_text(text[:_LONGEST_REASON])


def last_words(error: BaseException | None) -> str:
    """What the other ranks are told of the error with which this one leaves."""
    if error is None or isinstance(error, GeneratorExit):
        return ""
    if isinstance(error, SystemExit) and not error.code:
        return ""
    return printable("".join(traceback.format_exception_only(error)).strip())


def close_groups(error: BaseException | None) -> None:
    """Close them all, and see to the callbacks that are due. Raises the first error of that."""
    words, failures = last_words(error), []
    timeout = _process.timeout or 0
    # Callbacks may make calls, but the other ranks must hear of an error at once.
    in_time = bool(words) or finish_callbacks(timeout)
    if not words:
        _make_last_calls()
    for group in reversed(_process.living()):
        try:
            group._close(words)
        except CoterieError as failure:
            failures.append(failure)
    if in_time:
        finish_callbacks(min(timeout, _CALLBACKS_AFTER_ERROR) if words else timeout)
    failures += [delivery.error(*left[:2]) for left in _native.finish_deliveries()]
    if failures:
        raise failures[0]


def _make_last_calls() -> None:
    while last_calls:
        last_calls.pop()()


def _uncaught_error() -> BaseException | None:
    """The exception that is ending the interpreter, if one is."""
    # A prompt keeps old ones there. So does pytest, whose tracebacks stop short of the top.
    trace = getattr(sys, "last_traceback", None)
    if hasattr(sys, "ps1") or trace is None or trace.tb_frame.f_back is not None:
        return None
    return getattr(sys, "last_value", None)


def _flush() -> None:
    """Leaves the groups open, since the child's other threads and its handlers may yet use them."""
    is_failing, timeout = bool(last_words(sys.exception())), _process.timeout or 0
    finish_callbacks(min(timeout, _CALLBACKS_AFTER_ERROR) if is_failing else timeout)
    if not is_failing:
        _make_last_calls()
    left = [group._deliver(is_failing) for group in _process.living()]
    if sum(map(delivery.report, left + _native.finish_deliveries())):
        sys.exit(1)


@after_exit_handlers
def _close_at_exit() -> None:
    try:
        close_groups(_uncaught_error())
    except CoterieError as failure:
        logger().error("%s", failure)
        _native.fail_at_exit()


@atexit.register
def close_if_failing() -> None:
    """A rank that has raised is out of step, and the others must not wait for its handlers."""
    if (error := _uncaught_error()) is None:
        return
    if (link := launcher_socket.current()) is not None:
        link.report(error)
    _close_at_exit()
