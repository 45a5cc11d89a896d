"""The arguments that a launching call hands on to each rank's `init`."""

from __future__ import annotations

import numbers
from typing import Any

_TRANSPORTS = ("auto", "shm", "tcp", "verbs")


def init_options(timeout: object, transport: object) -> dict[str, Any]:
    """Checked here, so that a mistake is raised once and before anything starts."""
    options: dict[str, Any] = {}
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
        if not float(timeout) >= 0:
            raise ValueError(f"timeout must be 0 seconds or more, not {timeout}")
        options["timeout"] = float(timeout)
    if transport is not None:
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, not {transport!r}")
        options["transport"] = transport
    return options
