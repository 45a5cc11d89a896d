"""Complex numbers as plain arrays, so that the native method can use a recipe it knows.

This suits the calls in which the kind of a rank's input matters to that rank alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from coterie._arrays.inputs import NDArray


def simplify(x: Any) -> tuple[NDArray, Callable[[NDArray | None], Any]] | None:
    """A stand-in for `x`, and what turns the call's result back.

    None sends the call the long way round, as does a stand-in that isn't plain.
    """
    return (np.array(x), _number) if type(x) is complex else None


def _number(result: NDArray | None) -> Any:
    return None if result is None else result.item()
