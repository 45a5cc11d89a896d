"""The few operations that NumPy and torch spell differently. Indexing and `+=` they share."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from coterie._calls import dtypes, tensors
from coterie._calls.arrays import Input, Spec
from coterie._sparse.rows import SparseRows

HALF_FLOATS = ("float16", "bfloat16")
FLOATS = (*HALF_FLOATS, "float32", "float64", "complex64", "complex128")


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseRows) or (tensors.is_tensor(value) and value.is_sparse)


def plain(array: Any) -> Any:
    """The same memory, out of autograd's sight."""
    return array.detach() if tensors.is_tensor(array) else np.asarray(array)


def copy(array: Any) -> Any:
    return array.detach().clone() if tensors.is_tensor(array) else np.array(array)


def concatenate(arrays: list[Any]) -> Any:
    join = sys.modules["torch"].cat if tensors.is_tensor(arrays[0]) else np.concatenate
    return join(arrays)


def dtype_named(name: str, of_torch: bool) -> Any:
    return getattr(sys.modules["torch"], name) if of_torch else dtypes.named(name)


def zeros(length: int, name: str, of_torch: bool) -> Any:
    dtype = dtype_named(name, of_torch)
    if of_torch:
        return sys.modules["torch"].zeros(length, dtype=dtype, device="cpu")
    return np.zeros(length, dtype)


def converted(array: Any, to_torch: bool) -> Any:
    """As a tensor or as a NumPy array, perhaps on the same memory."""
    if tensors.is_tensor(array) == to_torch:
        return array
    view, spec, _ = Input.of(plain(array))
    if to_torch:
        return tensors.wrap(np.array(view, spec.dtype), spec.name)
    return view.view(dtypes.named(spec.name))


def require_floats(spec: Spec, what: str) -> None:
    if spec.name not in FLOATS:
        raise TypeError(f"{what} has dtype {spec.name}, and must have one of {', '.join(FLOATS)}")
