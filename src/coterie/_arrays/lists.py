"""Numbers and nested lists as arrays. NumPy's own conversion drops masks and rounds integers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from coterie._arrays import meaning

NDArray = np.ndarray[Any, Any]

_PLAIN = frozenset({bool, int, float, complex})
_PLAIN_OR_NUMPYS = _PLAIN | set(np.sctypeDict.values())
_ROWS = (list, tuple, range)
_SCALARS = (np.generic, int, float, complex)
_DEEPEST = 64  # NumPy's limit, which also ends a list that holds itself.
_EXACT_IN_FLOATS = 2**53


class Contents:
    """What a number or a list holds at any depth. `view_of` reads and checks an array in it."""

    def __init__(self, value: Any, what: str, view_of: Callable[[Any, str], NDArray]) -> None:
        self.types: set[type] = set()  # Of the numbers that stand in it by themselves.
        self.dtypes: set[np.dtype[Any]] = set()  # Of the arrays.
        self._what, self._view_of = what, view_of
        self._runs: list[Any] = []  # Arrays and sequences of numbers, in order.
        plain = self._read(value, what, 0)
        try:
            self.array = np.asarray(plain)  # It may be rounded, or hold Python's large integers.
        except ValueError as error:
            raise ValueError(f"{what} is not a rectangular list of numbers: {error}") from error
        if self.array.dtype.kind in "SU" or (
            self.array.dtype.kind == "O" and not self._overflows()
        ):
            raise _not_numbers(what)

    def values(self) -> list[Any]:
        """All elements in order, as Python's own numbers."""
        if self.dtypes or not self.types <= _PLAIN:
            return [_as_python(each) for run in self._runs for each in _flat(run)]
        if len(self._runs) == 1 and type(self._runs[0]) is list:
            return self._runs[0]
        return [each for run in self._runs for each in run]

    def exact(self) -> NDArray:
        """The array, unless that would change an element."""
        array = self.array
        if array.dtype.kind in "mM":
            self._check_times()
        elif array.dtype.kind == "O" or (array.dtype.char in "dD" and self._may_be_rounded()):
            return to_array(self.values(), array.shape, self._what)
        return array

    def _read(self, value: Any, what: str, depth: int) -> Any:
        """`value`, with NumPy's arrays for all others, so that none is converted twice."""
        if type(value) not in _PLAIN_OR_NUMPYS and type(value) not in _ROWS:
            if not isinstance(value, _SCALARS + _ROWS) and not _is_only_a_sequence(value):
                return self._read_array(value, what)
            meaning.check(value, what)
        if isinstance(value, _SCALARS):
            self.types.add(type(value))
            self._runs.append((value,))
            return value
        if depth == _DEEPEST:
            raise ValueError(f"{self._what} is not a rectangular list of numbers: it is too deep")
        types = set(map(type, value))
        if types <= _PLAIN_OR_NUMPYS:
            self.types |= types
            self._runs.append(value)
            return value
        return [self._read(each, f"{what}[{i}]", depth + 1) for i, each in enumerate(value)]

    def _read_array(self, value: Any, what: str) -> NDArray:
        if value is None or isinstance(value, str | bytes):
            raise _not_numbers(self._what)
        view = self._view_of(value, what)
        self.dtypes.add(view.dtype)
        self._runs.append(view)
        return view

    def _overflows(self) -> bool:
        """Whether NumPy fell back on objects only for the size of some integer."""
        kinds = {np.dtype(kind).kind for kind in self.types if issubclass(kind, np.generic)}
        kinds |= {dtype.kind for dtype in self.dtypes}
        return kinds <= set("biufc") and any(issubclass(kind, int) for kind in self.types)

    def _may_be_rounded(self) -> bool:
        """In an array of doubles. NumPy picks a narrower float only if it holds the integers."""
        for kind in (*self.types, *[dtype.type for dtype in self.dtypes]):
            if issubclass(kind, (int, np.integer)):
                return bool((abs(self.array.real) >= _EXACT_IN_FLOATS).any())
        return False

    def _check_times(self) -> None:
        """NumPy takes the finest unit, in which a distant time wraps."""
        for run in self._runs:
            for each in map(np.asarray, [run] if isinstance(run, np.ndarray) else run):
                if each.dtype != self.array.dtype and each.dtype.kind in "mM":
                    back = each.astype(self.array.dtype).astype(each.dtype)
                    if not np.array_equal(back, each, equal_nan=True):
                        raise OverflowError(
                            f"{self._what} has times in {each.dtype} that {self.array.dtype} can't "
                            "hold; pass an array in one unit"
                        )


def to_array(
    values: Sequence[Any], shape: tuple[int, ...], what: str, least: type = bool
) -> NDArray:
    """Python's numbers in the first dtype from `least` on that holds them all, or OverflowError."""
    types = {least, *map(type, values)}
    integers = [each for each in values if type(each) is int]
    dtype: type = next(kind for kind in (complex, float, int, bool) if kind in types)
    if dtype is int:
        low, high = min(integers, default=0), max(integers, default=0)
        if low >= -(2**63) and high < 2**63:
            dtype = np.int64
        elif low >= 0 and high < 2**64:
            dtype = np.uint64
        else:
            raise _too_large(what, low if low < -(2**63) else high, "no array of 64 bits can hold")
    elif dtype is not bool:
        for each in integers:
            if each.bit_length() > 1023 or float(each) != each:
                raise _too_large(what, each, f"would be rounded in {np.dtype(dtype)}")
    return np.array(values, dtype).reshape(shape)


def _too_large(what: str, number: int, fate: str) -> OverflowError:
    shown = number if number.bit_length() <= 256 else f"an integer of {number.bit_length()} bits"
    return OverflowError(
        f"{what} has {shown}, which {fate}. Use float() if it may be rounded. It stays exact in "
        "the reduction of a single number, and in the calls that end in _object"
    )


def _not_numbers(what: str) -> TypeError:
    return TypeError(
        f"{what} must hold only numbers; other values travel by the calls that end in _object"
    )


def _is_only_a_sequence(value: object) -> bool:
    """Such as a deque, which NumPy reads element by element."""
    if not isinstance(value, Sequence) or isinstance(value, str) or hasattr(value, "__array__"):
        return False
    try:
        memoryview(value)  # type: ignore[arg-type]
    except TypeError:
        return True
    return False


def _flat(run: Any) -> Iterable[Any]:
    return run.ravel().tolist() if isinstance(run, np.ndarray) else run


def _as_python(number: Any) -> Any:
    if isinstance(number, np.generic):
        number = number.item()
    if type(number) in _PLAIN:
        return number
    return next((kind for kind in (int, complex) if isinstance(number, kind)), float)(number)
