"""The few operations that NumPy and torch spell differently. Indexing and `+=` they share."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie._arrays import dtypes, tensors
from coterie._arrays.inputs import Input, NDArray, Spec
from coterie._sparse.rows import SparseRows

HALF_FLOATS = ("float16", "bfloat16")
FLOATS = (*HALF_FLOATS, "float32", "float64", "complex64", "complex128")


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseRows) or (tensors.is_tensor(value) and value.is_sparse)


def plain(array: Any, what: str = "an array") -> Any:
    """The same memory, out of autograd's sight. An array that would lose its mask is refused."""
    if tensors.is_tensor(array):
        return array.detach()
    return array if type(array) is np.ndarray else Input.of(array, what).view


def as_bytes(array: Any) -> NDArray:
    """Its elements in order, only for reading: it may be a copy."""
    return Input.of(plain(array)).dense().reshape(-1).view(np.uint8)


def as_numpy(array: Any) -> Any:
    """Its values, only for reading. torch's narrow floats, which NumPy lacks, are widened."""
    if not tensors.is_tensor(array):
        return array
    is_narrow = array.is_floating_point() and array.itemsize < 4
    return Input.of((array.float() if is_narrow else array).detach()).view


def stepped_as(name: str) -> str:
    """The dtype in which an optimizer sees a parameter of this one."""
    return "float32" if name in HALF_FLOATS else name


def overlapping(views: Sequence[NDArray]) -> tuple[int, int] | None:
    """The positions of two arrays that have some memory in common, if any do."""
    bounds = sorted((*_bounds(view), i) for i, view in enumerate(views) if view.size)
    reaching: list[tuple[int, int]] = []
    for start, end, index in bounds:
        reaching = [(stop, other) for stop, other in reaching if stop > start]
        for _, other in reaching:
            if np.shares_memory(views[other], views[index]):
                return min(other, index), max(other, index)
        reaching.append((end, index))
    return None


def _bounds(view: NDArray) -> tuple[int, int]:
    first = view.__array_interface__["data"][0]
    if view.flags.c_contiguous:
        return first, first + view.nbytes
    reaches = [step * (length - 1) for step, length in zip(view.strides, view.shape, strict=True)]
    below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return first + below, first + above + view.itemsize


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
