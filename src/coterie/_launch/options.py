"""The arguments that a launching call checks before anything starts."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

from coterie._arrays import checks
from coterie._bootstrap.network_options import TRANSPORTS, NetworkOptions

START_SECONDS = 600.0
"""For the ranks of `spawn` to load its function. A longer `timeout` extends it."""


def init_options(timeout: object, transport: object, trust_network: object) -> dict[str, Any]:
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
    if trust_network is not None:
        options["trust_network"] = NetworkOptions.chosen(transport, trust_network).is_trusted
    return options


@dataclasses.dataclass
class RestartBudget:
    """How many failures a job may still outlast."""

    restarts: int
    min_ranks: int

    @classmethod
    def of(cls, size: int, max_restarts: Any, min_ranks: Any) -> RestartBudget | None:
        """None if the first failure ends the job."""
        restarts = checks.integer(max_restarts, "max_restarts")
        least = size if min_ranks is None else checks.integer(min_ranks, "min_ranks")
        if restarts < 0:
            raise ValueError(f"max_restarts must be 0 or more, not {restarts}")
        if not 1 <= least <= size:
            raise ValueError(f"min_ranks must be from 1 to the job's {size} ranks, not {least}")
        return cls(restarts, least) if restarts or least < size else None

    def restart(self) -> str:
        """Use one up, and say so."""
        self.restarts -= 1
        return f"Replacing it; restarts left: {self.restarts}."
