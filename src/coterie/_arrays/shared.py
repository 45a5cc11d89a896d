"""Arrays in memory that the other ranks on the host can reach."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from coterie import _native
from coterie._arrays import checks, dtypes, tensors
from coterie._native import allocator


def zeros(shape: Any, dtype: Any) -> Any:
    lengths = shape if np.iterable(shape) else [shape]
    dimensions = tuple(checks.integer(length, "a length in shape") for length in lengths)
    if any(length < 0 for length in dimensions):
        raise ValueError(f"shape {dimensions} has a negative length")
    if tensors.is_dtype(dtype):
        name, stand_in = tensors.describe_dtype(dtype)
        return tensors.wrap(zeros(dimensions, stand_in), name)
    element = (
        dtypes.named(dtype) if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    )
    dtypes.name_of(element)  # Refuses those that hold pointers.
    size = math.prod(dimensions) * element.itemsize
    try:
        memory = _native.shared_bytes(min(size, 2**62))
    except (MemoryError, OSError) as error:
        raise MemoryError(f"can't reserve {size:,} bytes of shared memory") from error
    return np.ndarray(dimensions, element, memory)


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
