"""Runs Coterie's own clean-up after the program's exit handlers, whenever those were registered."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable

_last: list[Callable[[], object]] = []


def after_exit_handlers(function: Callable[[], object]) -> Callable[[], object]:
    """As `atexit.register`. These run in the order in which they were registered."""
    _last.append(function)
    return function


def before_child_exits(function: Callable[[], object]) -> None:
    """For a child of multiprocessing, which if it was forked ends without any exit handlers."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, function, exitpriority=-1000)  # After its own, so that this may exit.


class _Last:
    """atexit lets go of its handlers once all have run, while the interpreter is still whole."""

    _is_exit = False

    def __call__(self) -> None:
        self._is_exit = True

    def __del__(self) -> None:
        for function in _last if self._is_exit else ():
            function()


atexit.register(_Last())
