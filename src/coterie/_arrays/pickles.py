"""Objects as bytes. Most are just their pickle, or marshalled, which the binding reads itself.

One with buffers that it keeps out of band has a zero, their count, a table of lengths, the pickle
and those buffers. Where it may cross a network in the clear, an HMAC of all that follows.
"""

from __future__ import annotations

import hmac
import io
import itertools
import pickle
import struct
from typing import Any

import numpy as np

from coterie import _pickling
from coterie._arrays.inputs import NDArray
from coterie._errors import AuthError

# Every part starts at a multiple of this, so arrays can be used where they arrive.
_ALIGNMENT = 64
_SIGNATURE_BYTES = 32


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


def pack_signed(value: object, what: str, key: bytes) -> bytes:
    packed = pack(value, what)
    body = packed if isinstance(packed, bytes) else packed.data
    return b"".join([body, hmac.digest(key, body, "sha256")])


def unpack_signed(signed: NDArray, key: bytes) -> Any:
    packed = signed[:-_SIGNATURE_BYTES]
    expected = hmac.digest(key, packed.data, "sha256")
    if not hmac.compare_digest(signed[-_SIGNATURE_BYTES:].tobytes(), expected):
        raise AuthError(
            "an object that arrived was altered on the way, or comes from no rank of this job, so "
            "it was not unpickled. The job was told to trust its network, and should not."
        )
    return unpack(packed) if packed[0] == 0 else _pickling.loads(packed.data)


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
