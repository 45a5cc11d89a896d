"""The "coterie" logger. COTERIE_LOG sets its level and sends it to standard error."""

from __future__ import annotations

import functools
import logging
import os

_LEVELS = ("debug", "info", "warning", "error")


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("coterie")
    if level := os.environ.get("COTERIE_LOG", "").strip().lower():
        if level not in _LEVELS:
            raise ValueError(f"COTERIE_LOG is {level!r}; use one of {', '.join(_LEVELS)}")
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("coterie %(levelname)s: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level.upper())
        log.propagate = False
    return log
