"""Tables of which only a few rows are given. The modules here are loaded on first use."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    from coterie._sparse import carrying, lookup, reducing, rows
    from coterie._sparse.rows import SparseRows

__all__ = ["carrying", "is_sparse", "lookup", "reducing", "rows"]


def is_sparse(value: object) -> TypeGuard[SparseRows]:
    return isinstance(value, getattr(sys.modules.get("coterie._sparse.rows"), "SparseRows", ()))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
