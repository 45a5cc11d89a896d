"""A group's calls on arrays on GPUs, by NCCL or staged. The modules are loaded on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coterie._system import lazy

if TYPE_CHECKING:
    from coterie._gpu import messages, moves, reductions

__all__ = ["messages", "moves", "reductions"]

if not TYPE_CHECKING:
    __getattr__ = lazy.modules_of(__name__, __all__)
