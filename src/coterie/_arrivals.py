"""Values whose receiver learns only from their form whether they are sparse, or from a GPU."""

from __future__ import annotations

from typing import Any

from coterie import _cuda, _sparse
from coterie._calls import forms
from coterie._calls.arrays import NDArray


def unpack(form: bytes, data: NDArray) -> Any:
    """An array or SparseRows, of the sender's kind if this rank can have that."""
    if forms.is_sparse(form):
        return _sparse.parcels.unpack(*_cuda.decode(form), data)
    return _cuda.unpack(form, data) if form[0] & forms.ON_GPU else forms.unpack(form, data)
