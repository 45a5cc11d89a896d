"""Values whose receiver learns only from their form whether they are sparse, or from a GPU."""

from __future__ import annotations

from typing import Any

from coterie import _cuda, _gpu, _sparse
from coterie._arrays import descriptors
from coterie._arrays.inputs import NDArray


def unpack(form: bytes, data: NDArray) -> Any:
    """An array or SparseRows, of the sender's kind if this rank can have that."""
    if descriptors.is_sparse(form):
        return _sparse.parcels.unpack(*_cuda.decode(form), data)
    return (
        _cuda.unpack(form, data) if form[0] & descriptors.ON_GPU else descriptors.unpack(form, data)
    )


def take(group: Any, form: bytes, data: NDArray, source: int, out: NDArray | None) -> Any:
    """The same for a message, which may be the offer of an array that is still on its GPU."""
    if descriptors.is_offer(form):
        return _gpu.messages.take_offer(group, form, data, source, out)
    return unpack(form, data)
