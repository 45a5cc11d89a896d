"""The backend's errors are Coterie's own, and torch's DistBackendError too."""

from __future__ import annotations

import functools
from typing import Any

from torch.distributed import DistBackendError

from coterie._errors import CoterieError

_ADVICE = {
    "raise timeout= or COTERIE_TIMEOUT.": "give init_process_group or new_group a longer timeout "
    "than this."
}


def for_torch(error: BaseException) -> BaseException:
    """A copy of both kinds. Any other error, such as a signal's, stays as it is."""
    is_ours = isinstance(error, CoterieError) or type(error) in (TypeError, ValueError)
    if not is_ours or issubclass(type(error), DistBackendError):
        return error
    message = str(error)
    for ours, torchs in _ADVICE.items():
        message = message.replace(ours, torchs)
    copy = _make(type(error), message, vars(error))
    copy.__cause__, copy.__suppress_context__ = error.__cause__, error.__suppress_context__
    return copy.with_traceback(error.__traceback__)


def recipe(error: BaseException) -> tuple[type[BaseException], tuple[Any, ...], str]:
    """The class and the arguments that make an error as `for_torch` does, and its words."""
    made = for_torch(error)
    return type(made), made.args if made is error else (str(made), vars(made)), str(made)


def _make(kind: Any, message: str, attributes: dict[str, Any]) -> Exception:
    return _also_torchs(kind)(message, attributes)


@functools.cache
def _also_torchs(kind: type[Exception]) -> type[Exception]:
    def initialise(error: Exception, message: str = "", attributes: Any = ()) -> None:
        kind.__init__(error, message)
        error.args = (message,)
        vars(error).update(attributes)

    def reduce(error: Exception) -> tuple[Any, ...]:
        return _make, (kind, str(error), vars(error))

    members = {"__module__": kind.__module__, "__init__": initialise, "__reduce__": reduce}
    return type(kind.__name__, (kind, DistBackendError), members)
