"""Tells what a signal's handler raised from the errors of the code that it broke into."""

from __future__ import annotations

import inspect
import signal
import traceback
from types import FrameType


def is_interruption(error: BaseException) -> bool:
    """Whether `error` is Ctrl-C, or came from a handler, as an alarm's timeout does."""
    if isinstance(error, KeyboardInterrupt):
        return True
    if any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and is_interruption(cause)


def _is_handler(frame: FrameType) -> bool:
    # A handler is given the frame that it broke into. It may have dropped that, or unset itself.
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        given += values[rest]
    if frame.f_back is not None and any(each is frame.f_back for each in given):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)
