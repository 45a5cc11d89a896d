"""coterie.shared_arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from coterie._native import allocator


@contextlib.contextmanager
def shared_arrays() -> Iterator[None]:
    """A block in which NumPy makes arrays of 32 KiB or more as `Group.empty` does.

    So code that knows nothing of Coterie gets collectives without a staging copy. It holds for
    this thread or asyncio task, and the arrays stay valid after it.
    """
    before = allocator.install(allocator.SHARED)
    try:
        yield
    finally:
        allocator.install(before)
