"""The arguments that a launching call checks before anything starts."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from typing import Any

from coterie._bootstrap import TRANSPORTS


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
        if transport not in TRANSPORTS:
            raise ValueError(f"transport must be one of {TRANSPORTS}, not {transport!r}")
        options["transport"] = transport
    return options


@dataclasses.dataclass
class Allowance:
    """How many failures a job may still outlast."""

    restarts: int
    min_ranks: int

    @classmethod
    def of(cls, size: int, max_restarts: Any, min_ranks: Any) -> Allowance | None:
        """None if the first failure ends the job."""
        least = size if min_ranks is None else min_ranks
        for name, value in {"max_restarts": max_restarts, "min_ranks": least}.items():
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise TypeError(f"{name} must be a whole number, not {value!r}")
        if max_restarts < 0:
            raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}")
        if not 1 <= least <= size:
            raise ValueError(f"min_ranks must be from 1 to the job's {size} ranks, not {least}")
        allowance = cls(operator.index(max_restarts), operator.index(least))
        return allowance if allowance.restarts or least < size else None

    def restart(self) -> str:
        """Use one up, and say so."""
        self.restarts -= 1
        return f"Replacing it; restarts left: {self.restarts}."
