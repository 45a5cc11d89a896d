"""The reductions, and which of them mean something for which dtypes."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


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

    @property
    def widens(self) -> bool:
        """Whether partial results are twice as wide as the input."""
        return DTYPES[self.type] in _HALVES


def op_name(op: object) -> str:
    if not isinstance(op, str):
        raise TypeError(f"op must be a string or a coterie.ReduceOp, not {type(op).__name__}")
    if op not in _OPS and op != "avg":
        raise ValueError(f"unknown op {op!r}; use one of {', '.join(ReduceOp)}")
    return str(op)


def reduction(op: str, dtype: str, ranks: int) -> Reduction:
    """The kernel for an op on a dtype, in a group of `ranks`."""
    if advice := _objection(op, dtype):
        raise TypeError(f"op={op!r} is not defined for {dtype}: {advice}")
    if op == "avg":
        return Reduction(DTYPES.index(dtype), _OPS.index("sum"), ranks)
    return Reduction(DTYPES.index(dtype), _OPS.index(op), 1)


def _objection(op: str, dtype: str) -> str | None:
    if dtype not in DTYPES:
        return f"convert it with astype to one of {', '.join(DTYPES)}"
    if dtype == "bool" and op == "sum":
        return "use op='any' for a logical or, or x.astype(int) to count"
    if op == "avg" and (dtype == "bool" or dtype in _INTEGERS):
        return "use x.astype(float) for a fraction, or op='sum' and // to round down"
    if dtype in _COMPLEX and op in ("min", "max"):
        return "complex numbers have no order; reduce abs(x) or x.real"
    if dtype in _COMPLEX and op in ("any", "all"):
        return "reduce x != 0"
    if op in ("band", "bor", "bxor") and dtype != "bool" and dtype not in _INTEGERS:
        return "use x.view with an integer dtype to combine its bits"
    return None
