"""Inputs whose reduction is exact in any order, and what NumPy makes of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Values repeat, to keep large sizes quick. The period is prime, so a misplaced block still shows.
PERIOD = 4093

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


def find_dtype(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise ValueError(f"{name!r} is not one of {', '.join(_DTYPES)}")
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ValueError("bfloat16 needs ml_dtypes: pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


class Values:
    """Every rank's input, known to every rank."""

    def __init__(self, dtype: np.dtype[Any], op: str, ranks: int) -> None:
        self.dtype, self.op = dtype, op
        self._periods = _draw(dtype, op, ranks).astype(dtype)

    def of(self, rank: int, count: int, start: int = 0) -> Array:
        return _repeat(self._periods[rank], count, start)

    def reduced(self, ranks: int, count: int, start: int = 0) -> Array:
        """Return the reduction over the first `ranks` ranks."""
        inputs = self._periods[:ranks]
        if self.dtype.name in ("float16", "bfloat16"):
            inputs = inputs.astype(np.float32)
        result = _UFUNCS[self.op].reduce(inputs)
        if self.op == "avg":
            # Part by part: NumPy's complex division multiplies by a rounded reciprocal.
            result.view(result.real.dtype)[:] /= len(self._periods)
        return _repeat(result.astype(self.dtype), count, start)


def _repeat(period: Array, count: int, start: int) -> Array:
    return np.tile(np.roll(period, -start), -(-count // PERIOD))[:count]


def _draw(dtype: np.dtype[Any], op: str, ranks: int) -> Array:
    random, shape = np.random.default_rng(0), (ranks, PERIOD)
    # The odds at which "on every rank" holds half the time, however many ranks there are.
    odds = 0.5 ** (1 / ranks)
    odds = {"all": odds, "band": odds, "any": 1 - odds, "bor": 1 - odds}.get(op, 0.5)
    if dtype.kind == "b" or op in ("any", "all"):
        truths: Array = random.random(shape) < odds
        return truths
    if dtype.kind in "iu":
        bits = random.random((ranks, PERIOD * 8 * dtype.itemsize)) < odds
        integers: Array = np.packbits(bits, axis=1).view(dtype)
        # Even factors would soon wrap a product to zero.
        return integers | 1 if op == "prod" else integers
    if op == "prod":
        factors = [1, -1, 2, -2, 0.5, -0.5, *([1j, -1j] if dtype.kind == "c" else [])]
        chosen: Array = random.choice(np.array(factors), shape)
        return chosen
    real, imaginary = random.integers(-128, 128, (2, *shape)).astype(np.float32)
    numbers: Array = real + 1j * imaginary if dtype.kind == "c" else real
    return numbers
