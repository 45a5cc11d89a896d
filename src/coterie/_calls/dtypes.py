"""Names for dtypes that mean the same in every process and in every array library."""

from __future__ import annotations

import ast
import functools
import importlib
from typing import Any

import numpy as np

DType = np.dtype[Any]


@functools.lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """The same for either byte order, unless the dtype has fields."""
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(
            f"dtype {dtype} holds pointers, which mean nothing to another process; "
            "use the calls that end in _object"
        )
    if dtype.names is not None:
        return repr(np.lib.format.dtype_to_descr(dtype))
    if dtype.kind in "SUV" and dtype.isbuiltin != 2:
        return dtype.str[1:]
    return dtype.name


@functools.lru_cache(maxsize=256)
def named(name: str) -> DType:
    if name.startswith("["):
        dtype: DType = np.lib.format.descr_to_dtype(ast.literal_eval(name))
        return dtype
    try:
        return np.dtype(name)
    except TypeError:
        pass
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise TypeError(f"NumPy needs ml_dtypes for {name}: pip install ml_dtypes") from None


@functools.lru_cache(maxsize=256)
def stand_in(name: str, itemsize: int) -> DType:
    """The dtype that holds a tensor's elements: the real one if NumPy itself has it."""
    known = name.startswith(("int", "uint", "float", "complex", "bool")) and name in np.sctypeDict
    if known and np.dtype(name).isbuiltin == 1:
        return np.dtype(name)
    return np.dtype(f"u{itemsize}")
