"""Checks of the arguments that are not arrays.

The iterators use them too, whose workers start sooner if nothing imports NumPy.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Set
from typing import Any

from coterie._arrays import meaning


def integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not (isinstance(value, bool) or _is_numpy_bool(value)):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def count(value: object, name: str, least: int = 1) -> int:
    number = integer(value, name)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def flag(value: object, name: str) -> bool:
    if not (isinstance(value, int) or _is_numpy_bool(value)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def rank(value: object, name: str, size: int) -> int:
    number = integer(value, name)
    if not 0 <= number < size:
        raise ValueError(f"{name} is {number}, but this group's ranks are 0 to {size - 1}")
    return number


def ranks(values: Any, name: str, size: int) -> tuple[int, ...]:
    """Distinct ranks, in the order given."""
    numbers = tuple(rank(value, f"an entry of {name}", size) for value in items(values, name))
    if len(set(numbers)) < len(numbers):
        twice = next(number for number in numbers if numbers.count(number) > 1)
        raise ValueError(f"{name} lists rank {twice} more than once")
    return numbers


def integer_of_64_bits(value: object, name: str) -> int:
    number = integer(value, name)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, and {number} does not")
    return number


def tag(value: object) -> int:
    return integer_of_64_bits(value, "tag")


def axes(shape: tuple[int, ...], split_axis: object, concat_axis: object) -> tuple[int, int]:
    """Those of an all_to_all."""
    if not shape:
        raise ValueError("all_to_all cuts an axis, and a scalar has none")
    return axis(split_axis, "split_axis", len(shape)), axis(concat_axis, "concat_axis", len(shape))


def axis(value: object, name: str, ndim: int) -> int:
    number = integer(value, name)
    if not -ndim <= number < ndim:
        raise ValueError(f"{name}={number} is out of range for an array of {ndim} dimensions")
    return number % ndim


def items(values: Any, name: str) -> list[Any]:
    try:
        return list(values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence, not {type(values).__name__}") from None


def by_rank(values: object, name: str, size: int) -> list[Any]:
    """An entry for each rank, in order."""
    if isinstance(values, Mapping | Set):
        raise TypeError(f"{name} must be a sequence in rank order, not {type(values).__name__}")
    if type(values) not in (list, tuple):
        meaning.check_labels(values, name)
    entries = items(values, name)
    if len(entries) != size:
        raise ValueError(f"{name} has {len(entries)} entries, but the group has {size} ranks")
    return entries


def counts(values: object, size: int, length: int | None) -> tuple[int, ...]:
    """How `length` rows are cut into `size` blocks. Without `values`, as np.array_split cuts."""
    if values is None:
        each, extra = divmod(length or 0, size)
        return (each + 1,) * extra + (each,) * (size - extra)
    numbers = tuple(integer(each, "an entry of counts") for each in by_rank(values, "counts", size))
    if min(numbers) < 0:
        raise ValueError(f"counts can't be negative, and one is {min(numbers)}")
    if length is not None and sum(numbers) != length:
        raise ValueError(f"counts add up to {sum(numbers)}, but the axis has length {length}")
    return numbers


def blocks(call: str, values: object, size: int, shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """The `counts` of a call that cuts axis 0. `shape` is None on a rank that passes no array."""
    if shape == ():
        raise ValueError(f"{call} cuts axis 0, and a scalar has none")
    return counts(values, size, None if shape is None else shape[0])


def _is_numpy_bool(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "bool_", ()))
