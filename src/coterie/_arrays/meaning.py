"""Refuses values whose labels, units or mask would be lost if only their elements travelled.

They are known by their attributes, so that no library need be imported, not even NumPy.
"""

from __future__ import annotations

import sys
from typing import Any

_AS_OBJECT = "or send it whole with a call that ends in _object"


def check(value: Any, what: str) -> None:
    """Raise TypeError unless `value` means no more than its elements, in their order."""
    check_labels(value, what)
    if _is_pandas(value):
        _check_pandas_dtypes(value, what)
    elif _has_mask(value):
        raise TypeError(
            f"{what} is a masked array or has missing values ({type(value).__name__}), and which "
            f"those are would be lost. Fill them first, as with .filled(0), {_AS_OBJECT}"
        )
    elif any(_field(value, name) is not None for name in ("unit", "units")):
        raise TypeError(
            f"{what} is a {type(value).__name__} with units, which would be lost. Convert it to a "
            f"unit that all ranks use and pass the bare numbers, {_AS_OBJECT}"
        )


def check_labels(value: Any, what: str) -> None:
    if _has_labels(value):
        raise TypeError(
            f"{what} is a {type(value).__name__} with labels, which would be ignored. Put them in "
            "one order on all ranks, as with .reindex(), and pass .to_numpy(), column by column "
            f"if the dtypes differ, {_AS_OBJECT}"
        )


def _has_labels(value: Any) -> bool:
    if _is_pandas(value):
        return not all(map(_only_counts, getattr(value, "axes", ())))
    # xarray names its dimensions. HDF5's `dims` is no tuple, and says nothing of the elements.
    dims = _field(value, "dims")
    if isinstance(dims, tuple) and any(isinstance(name, str) for name in dims):
        return True
    return any(_field(value, name) is not None for name in ("index", "columns", "column_names"))


def _only_counts(axis: Any) -> bool:
    """Whether a pandas axis is the default one, whose labels are the positions."""
    plain = sys.modules["pandas"].RangeIndex(len(axis))
    return type(axis) is type(plain) and bool(axis.equals(plain))


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        value, (pandas.Series, pandas.DataFrame, pandas.Index, pandas.api.extensions.ExtensionArray)
    )


def _check_pandas_dtypes(value: Any, what: str) -> None:
    dtypes = set(value.dtypes) if value.ndim == 2 and hasattr(value, "axes") else {value.dtype}
    if len(dtypes) > 1:
        raise TypeError(
            f"{what} is a DataFrame of {' and '.join(sorted(map(str, dtypes)))}, and one dtype for "
            f"all columns could round them. Pass each column's .to_numpy(), {_AS_OBJECT}"
        )
    wraps_numpy = isinstance(value, sys.modules["pandas"].arrays.NumpyExtensionArray)
    for dtype in dtypes:
        if not (wraps_numpy or isinstance(dtype, sys.modules["numpy"].dtype)):
            raise TypeError(
                f"{what} has pandas' dtype {dtype}, whose missing values, categories or time zone "
                f"would be lost. Pass .to_numpy(dtype, na_value=...), {_AS_OBJECT}"
            )


def _has_mask(value: Any) -> bool:
    if any(_field(value, name) is not None for name in ("_mask", "mask")):
        return True
    nulls = getattr(value, "null_count", 0) if hasattr(type(value), "null_count") else 0
    return bool(nulls() if callable(nulls) else nulls)  # Polars has a method, and Arrow a property.


def _field(value: Any, name: str) -> Any:
    """An attribute, unless it is a method, or an element of a named tuple, struct or record."""
    found = getattr(value, name, None)
    if found is None or found is False or callable(found):
        return None
    fields = [*getattr(value, "_fields", ()), *(each[0] for each in getattr(value, "_fields_", ()))]
    if not hasattr(type(value), name):
        fields += getattr(getattr(value, "dtype", None), "names", None) or ()
    return None if name in fields else found
