"""The reductions, and which of them mean something for which dtypes."""

from __future__ import annotations

import functools
from enum import StrEnum
from typing import NamedTuple

from coterie import _native


class ReduceOp(StrEnum):
    """How values are combined. Each member's name in lower case, as a string, does as well."""

    __module__ = "coterie"

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    ANY = "any"
    ALL = "all"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


# In the order of the native enumerations.
_OPS = ("sum", "prod", "min", "max", "any", "all", "band", "bor", "bxor")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_HALVES = ("float16", "bfloat16")
_COMPLEX = ("complex64", "complex128")
DTYPES = ("bool", *_INTEGERS, *_HALVES, "float32", "float64", *_COMPLEX)


class Reduction(NamedTuple):
    type: int
    op: int
    divisor: int


def op_name(op: object) -> str:
    if not isinstance(op, str):
        raise TypeError(f"op must be a string or a coterie.ReduceOp, not {type(op).__name__}")
    if op not in _OPS and op != "avg":
        raise ValueError(f"unknown op {op!r}; use one of {', '.join(ReduceOp)}")
    return str(op)


@functools.lru_cache(maxsize=256)
def reduction(op: str, dtype: str, ranks: int) -> Reduction:
    """The kernel for an op on a dtype, in a group of `ranks`."""
    _native.check_op(op, dtype)
    if op == "avg":
        return Reduction(DTYPES.index(dtype), _OPS.index("sum"), ranks)
    return Reduction(DTYPES.index(dtype), _OPS.index(op), 1)
