"""Values whose receiver learns only from their form whether they are sparse, or from a GPU."""

from __future__ import annotations

from typing import Any

from coterie import _cuda, _gpu_calls, _sparse
from coterie._calls import forms
from coterie._calls.arrays import NDArray


def unpack(form: bytes, data: NDArray) -> Any:
    """An array or SparseRows, of the sender's kind if this rank can have that."""
    if forms.is_sparse(form):
        return _sparse.parcels.unpack(*_cuda.decode(form), data)
    return _cuda.unpack(form, data) if form[0] & forms.ON_GPU else forms.unpack(form, data)


def take(group: Any, form: bytes, data: NDArray, source: int, out: NDArray | None) -> Any:
    """The same for a message, which may be the offer of an array that is still on its GPU."""
    if forms.is_offer(form):
        return _gpu_calls.messages.take_offer(group, form, data, source, out)
    return unpack(form, data)
