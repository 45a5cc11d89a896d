"""Environment variables. Templates and scripts often leave one empty, which counts as unset."""

from __future__ import annotations

import math
import os


def get(name: str, default: str = "") -> str:
    """The value without blanks around it, or `default` if that leaves nothing."""
    return os.environ.get(name, "").strip() or default


def default_timeout(otherwise: str = "600") -> float:
    text = get("COTERIE_TIMEOUT", otherwise)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"COTERIE_TIMEOUT must be a number of seconds or 'inf', not {text!r}")
    return seconds
