"""Tables of which only a few rows are given. The modules here are loaded on first use."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

from coterie._system import lazy

if TYPE_CHECKING:
    from coterie._sparse import carrying, lookup, reducing, rows
    from coterie._sparse.rows import SparseRows

__all__ = ["carrying", "is_sparse", "lookup", "reducing", "rows"]


def is_sparse(value: object) -> TypeGuard[SparseRows]:
    return isinstance(value, getattr(sys.modules.get("coterie._sparse.rows"), "SparseRows", ()))


if not TYPE_CHECKING:
    __getattr__ = lazy.modules_of(__name__, __all__)
