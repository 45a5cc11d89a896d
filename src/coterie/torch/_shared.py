"""What both the backend and the differentiable calls need."""

from __future__ import annotations

from typing import Any


def has_fractions(x: Any) -> bool:
    """Whether a tensor is of floats, real or complex."""
    return bool(x.is_floating_point() or x.is_complex())
