"""Python's numbers in the calls that combine or join those of several ranks.

They have no fixed dtype: an int never wraps, and one rank may have 0 where another has 1.5. They
travel just as an array of them would, so that other ranks may pass arrays. Flags in the headers
tell all ranks whether that gave the right result (native/engine/agreed_flags.hpp). If not, the call
goes on to its *exact part*, in which each rank gets every rank's numbers and works the result out
in Python. If some rank has passed an array, its dtype holds for all, and that part never runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coterie._arrays import dtypes, inputs, lists
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Spec

# As in native/engine/agreed_flags.hpp.
NUMBERS, MIXED, MAY_OVERFLOW = 1, 2, 4

TYPES = (int, float, complex, list, tuple, range)
"""What may be, or hold, Python's numbers. NumPy's float64 is a float."""

DTYPES = ("bool", "int64", "uint64", "float64", "complex128")
"""Those that NumPy gives them, from the narrowest."""

_PLAIN = frozenset({bool, int, float})


class Numbers(NamedTuple):
    """`source` is their array. Unless one `fits` them exactly, it has only their shape."""

    source: Input
    values: Sequence[Any]  # All of them, in order.
    fits: bool = True

    @property
    def flags(self) -> int:
        # A rank that passes an array would take the stand-in for the truth. MIXED stops that.
        return NUMBERS if self.fits else NUMBERS | MIXED

    def spec_in(self, target: Output, result: Spec) -> Spec:
        """`result` in the dtype of `out`, if other ranks' numbers could make it that."""
        wider = DTYPES[DTYPES.index(result.name) if self.values else 0 :]
        return target.spec.shaped(*result.shape) if target.spec.name in wider else result


def read(value: Any, what: str = "x") -> Numbers | Input:
    if not isinstance(value, TYPES):
        return Input.of(value, what)
    if type(value) in (float, bool) or (type(value) is int and abs(value) < 2**63):
        return Numbers(as_input(np.array(value), Kind.PYTHON_SCALAR), [value])
    if type(value) is np.float64:
        return Numbers(as_input(np.array(value), Kind.NUMPY_SCALAR), [float(value)])
    contents = inputs.contents_of(value, what)
    kind = inputs.kind_of_numbers(value)
    if not _are_pythons(contents):
        return Input.of(contents.exact(), what)._replace(kind=kind)
    try:
        return Numbers(as_input(contents.exact(), kind), contents.values())
    except OverflowError:
        values = contents.values()
        dtype = float if any(isinstance(each, float | complex) for each in values) else np.int64
        return Numbers(as_input(np.zeros(contents.array.shape, dtype), kind), values, fits=False)


def as_input(array: NDArray, kind: Kind) -> Input:
    return Input(array, Spec(dtypes.name_of(array.dtype), array.dtype, array.shape), kind)


def fit(result: NDArray, target: Output) -> NDArray:
    """A result in the dtype of `out`, which was chosen before the other ranks' types were known."""
    if result.dtype == target.spec.dtype:
        return result
    least = {"b": bool, "f": float, "c": complex}.get(target.spec.dtype.kind, int)
    converted = lists.to_array(result.ravel().tolist(), result.shape, "the result", least)
    if converted.dtype == target.spec.dtype:
        return converted
    if converted.dtype.kind in "iu" and target.spec.dtype.kind in "iu":
        if (narrowed := converted.astype(target.spec.dtype)).tolist() == converted.tolist():
            return narrowed
        raise OverflowError(f"{target.what} is {target.spec}, which can't hold the result")
    raise ValueError(f"{target.what} is {target.spec}, but the result has dtype {converted.dtype}")


def widest(*values: Sequence[Any]) -> type:
    """The type that arithmetic on all of these would give, but bool if they all are."""
    types = {kind for some in values for kind in set(map(type, some))}
    return next((kind for kind in (complex, float, int) if kind in types), bool if types else float)


def _are_pythons(contents: lists.Contents) -> bool:
    """Beside one of Python's ints, NumPy's numbers count as Python's too."""
    if contents.types <= _PLAIN and not contents.dtypes:
        return True
    if contents.array.dtype.kind != "O" and contents.array.dtype not in DTYPES:
        return False
    if any(issubclass(kind, int) and kind is not bool for kind in contents.types):
        return True
    return not contents.dtypes and all(issubclass(kind, TYPES) for kind in contents.types)
