"""Objects as bytes: a table of lengths, the pickle, and the buffers that it keeps out of band."""

from __future__ import annotations

import itertools
import pickle
import struct
from typing import Any

import numpy as np

from coterie import _pickling
from coterie._calls.arrays import NDArray

# Every part starts at a multiple of this, so arrays can be used where they arrive.
_ALIGNMENT = 64


def pack(value: object, what: str = "obj") -> NDArray:
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = _pickling.dumps(value, buffer_callback=buffers.append)
    except Exception as error:
        raise TypeError(f"{what} can't be pickled: {error}") from error
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    lengths = [part.nbytes for part in parts]
    starts = _starts(lengths)
    packed = np.zeros(starts[-1], np.uint8)
    memory = packed.data
    struct.pack_into(f"<{len(parts) + 1}Q", memory, 0, len(parts), *lengths)
    for start, part in zip(starts, parts, strict=False):
        memory[start : start + part.nbytes] = part
    return packed


def unpack(packed: NDArray) -> Any:
    """The object, whose arrays are views of `packed`. It may be called again on the same."""
    memory = packed.data
    (count,) = struct.unpack_from("<Q", memory)
    lengths = struct.unpack_from(f"<{count}Q", memory, 8)
    parts = [memory[start : start + n] for start, n in zip(_starts(lengths), lengths, strict=False)]
    return _pickling.loads(parts[0], buffers=parts[1:])


def _starts(lengths: list[int] | tuple[int, ...]) -> list[int]:
    """Where each part starts, and where the last ends."""
    sizes = [8 * (len(lengths) + 1), *lengths]
    return list(itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))
