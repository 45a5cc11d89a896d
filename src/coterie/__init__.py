"""Fast, checked collectives between the processes of a parallel program.

import numpy as np
import coterie

world = coterie.init()
total = world.all_reduce(np.ones(4))
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from coterie._errors import (
    AuthError,
    ClosedError,
    CoterieError,
    DeadlineError,
    MismatchError,
    PeerLostError,
    RankError,
)

if TYPE_CHECKING:
    from coterie._arrays.shared import shared_arrays
    from coterie._calls.ops import ReduceOp
    from coterie._elastic.loop import elastic
    from coterie._group import Group
    from coterie._launch.actors import join_actors
    from coterie._launch.spawn import spawn
    from coterie._native import Envelope
    from coterie._placement.place import place
    from coterie._rma.batch import Batch
    from coterie._rma.values import Publication
    from coterie._rma.window import Window
    from coterie._sparse.rows import SparseRows
    from coterie._work import Work, wait_all, wait_any
    from coterie._world import init, join, world

    __version__: str

__all__ = [
    "AuthError",
    "Batch",
    "ClosedError",
    "CoterieError",
    "DeadlineError",
    "Envelope",
    "Group",
    "MismatchError",
    "PeerLostError",
    "Publication",
    "RankError",
    "ReduceOp",
    "SparseRows",
    "Window",
    "Work",
    "elastic",
    "init",
    "join",
    "join_actors",
    "place",
    "shared_arrays",
    "spawn",
    "wait_all",
    "wait_any",
    "world",
]

# Loaded on first use, so that a launcher needs no NumPy and a rank no launcher.
_HOMES = {
    "Batch": "_rma.batch",
    "Envelope": "_native",
    "Group": "_group",
    "Publication": "_rma.values",
    "ReduceOp": "_calls.ops",
    "SparseRows": "_sparse.rows",
    "Window": "_rma.window",
    "Work": "_work",
    "elastic": "_elastic.loop",
    "init": "_world",
    "join": "_world",
    "join_actors": "_launch.actors",
    "place": "_placement.place",
    "shared_arrays": "_arrays.shared",
    "spawn": "_launch.spawn",
    "wait_all": "_work",
    "wait_any": "_work",
    "world": "_world",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("iter", "train"):
            return importlib.import_module(f"coterie.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("coterie")
        if name not in _HOMES:
            # Importing torch here would make a mere hasattr take seconds, or raise.
            advice = f": import coterie.{name} first" if name in ("torch", "jax") else ""
            raise AttributeError(f"module 'coterie' has no attribute {name!r}{advice}")
        value = globals()[name] = getattr(importlib.import_module(f"coterie.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])
