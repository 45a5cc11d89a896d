"""Numbers and tensors as plain arrays, so that the native method can use a recipe it knows.

This suits the calls in which the kind of a rank's input matters to that rank alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from coterie._calls import tensors
from coterie._calls.arrays import NDArray

Simplified = tuple[NDArray, NDArray | None, Callable[[NDArray | None], Any]]
"""Stand-ins for `x` and `out`, and what turns the call's result back."""

_NUMBERS = frozenset({bool, int, float, complex})


def simplify(x: Any, out: Any) -> Simplified | None:
    """None sends the call the long way round, as does a stand-in that isn't plain."""
    if type(x) in _NUMBERS:
        return (np.array(x), None, _number) if out is None else None
    if not tensors.is_tensor(x) or not (out is None or tensors.is_tensor(out)):
        return None
    if not tensors.numpy_has(x.dtype) or not (out is None or out.dtype is x.dtype):
        return None
    source, name = tensors.view(x, "x", writing=out is x)
    if out is None:
        return source, None, lambda result: None if result is None else tensors.wrap(result, name)
    target = source if out is x else tensors.view(out, "out", writing=True)[0]
    return source, target, lambda result: None if result is None else out


def _number(result: NDArray | None) -> Any:
    return None if result is None else result.item()
