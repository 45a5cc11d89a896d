"""What both the backend and the differentiable calls need."""

from __future__ import annotations

from typing import Any

from coterie._group import Group
from coterie._wire import valid_text

_LONGEST_REASON = 300


def has_fractions(x: Any) -> bool:
    """Whether a tensor is of floats, real or complex."""
    return bool(x.is_floating_point() or x.is_complex())


def refuse(group: Group, name: str, error: BaseException) -> None:
    """Use up a refused call's place in the order, or this rank's next would be taken for it."""
    if not group._is_closed():
        reason = valid_text(str(error)[:_LONGEST_REASON])
        group._refuse(f"{name}(...), refused with {type(error).__name__}: {reason}")
