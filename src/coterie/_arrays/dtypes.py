"""Names for dtypes that mean the same in every process and in every array library."""

from __future__ import annotations

import ast
import copy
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
        return repr(_layout(dtype))
    if dtype.kind in "SUV" and dtype.isbuiltin != 2:
        return dtype.str[1:]
    return dtype.name


def describe(dtype: DType) -> tuple[str, bool, DType]:
    """For the binding: its name, whether it has gaps, and a copy that nothing will change."""
    own = dtype if dtype.names is None else copy.deepcopy(dtype)
    return name_of(own), has_gaps(own), own


@functools.lru_cache(maxsize=256)
def named(name: str) -> DType:
    description = ast.literal_eval(name) if name.startswith(("[", "{")) else name
    try:
        return np.dtype(description)
    except TypeError:
        pass
    try:
        importlib.import_module("ml_dtypes")  # It teaches NumPy its names.
        return np.dtype(description)
    except (ImportError, TypeError):
        raise TypeError(f"NumPy needs ml_dtypes for {name}: pip install ml_dtypes") from None


@functools.lru_cache(maxsize=256)
def stand_in(name: str, itemsize: int) -> DType:
    """The dtype that holds a tensor's elements: the real one if NumPy itself has it."""
    known = name.startswith(("int", "uint", "float", "complex", "bool")) and name in np.sctypeDict
    if known and np.dtype(name).isbuiltin == 1:
        return np.dtype(name)
    return np.dtype(f"u{itemsize}")


@functools.lru_cache(maxsize=256)
def has_gaps(dtype: DType) -> bool:
    """Whether a record may have bytes outside its fields. In a view, those are other fields."""
    record = dtype.base
    if record.names is None:
        return False
    return not _is_packed(record) or any(has_gaps(field[0]) for field in _fields(record))


def _fields(record: DType) -> list[tuple[Any, ...]]:
    """Each field's dtype, its offset, and its title if it has one."""
    return [record.fields[name] for name in record.names] if record.names and record.fields else []


def _is_packed(record: DType) -> bool:
    end = 0
    for field, offset, *_ in _fields(record):
        if offset != end:
            return False
        end += field.itemsize
    return end == record.itemsize


def _layout(dtype: DType) -> object:
    """Literals for np.dtype. Its own `descr` can't hold reordered fields, or ml_dtypes'."""
    if dtype.subdtype is not None:
        return _layout(dtype.base), dtype.shape
    if dtype.names is None:
        return dtype.name if dtype.isbuiltin == 2 else dtype.str
    names, fields = [str(name) for name in dtype.names], _fields(dtype)
    formats = [_layout(field[0]) for field in fields]
    titles = [str(field[2]) if len(field) > 2 else None for field in fields]
    if _is_packed(dtype) and not any(titles):
        return list(zip(names, formats, strict=True))
    offsets = [field[1] for field in fields]
    layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    return layout | {"titles": titles} if any(titles) else layout
