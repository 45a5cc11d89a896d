"""Single passes over a contiguous array, whose elements are of the dtype named."""

from typing import Any

import numpy as np

def multiply(array: np.ndarray[Any, Any], dtype: str, factor: float, /) -> bool:
    """Multiply in place, and return whether every element was finite before."""

def sum_squares(array: np.ndarray[Any, Any], dtype: str, /) -> float:
    """Summed in float64."""
