"""Objects as bytes. Most are just their pickle, which the binding reads itself.

One with buffers that it keeps out of band has a zero, their count, a table of lengths, the pickle
and those buffers.
"""

from __future__ import annotations

import io
import itertools
import pickle
import struct
from typing import Any

import numpy as np

from coterie import _pickling
from coterie._arrays.inputs import NDArray

# Every part starts at a multiple of this, so arrays can be used where they arrive.
_ALIGNMENT = 64


def pack(value: object, what: str = "obj") -> bytes | NDArray:
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = _pickling.dumps(value, buffer_callback=buffers.append)
    except Exception as error:
        raise TypeError(f"{what} can't be pickled: {error}") from error
    if not buffers:
        return pickled
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    lengths = [part.nbytes for part in parts]
    starts = _starts(lengths)
    packed = np.zeros(starts[-1], np.uint8)
    memory = packed.data
    struct.pack_into(f"<II{len(parts)}Q", memory, 0, 0, len(parts), *lengths)
    for start, part in zip(starts, parts, strict=False):
        memory[start : start + part.nbytes] = part
    return packed


def unpack(packed: NDArray) -> Any:
    """The object, whose arrays may be views of `packed`. That is left fit to be unpacked again."""
    memory = packed.data
    (count,) = struct.unpack_from("<I", memory, 4)
    lengths = struct.unpack_from(f"<{count}Q", memory, 8)
    parts = [memory[start : start + n] for start, n in zip(_starts(lengths), lengths, strict=False)]
    pickled, *buffers = parts
    try:
        return _OnlyArrays(io.BytesIO(pickled), buffers=buffers).load()
    except _RunsOtherCode:
        pass
    # A __setstate__ may write to the arrays that it is given.
    return _pickling.loads(pickled, buffers=[np.array(buffer) for buffer in buffers])


class _RunsOtherCode(Exception):
    pass


class _OnlyArrays(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("numpy", "ml_dtypes", "builtins", "collections"):
            raise _RunsOtherCode
        return super().find_class(module, name)


def _starts(lengths: list[int] | tuple[int, ...]) -> list[int]:
    """Where each part starts, and where the last ends."""
    sizes = [8 * (len(lengths) + 1), *lengths]
    return list(itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))
