"""Tells arrays on GPUs from others, and loads no GPU library to do so."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.
_NEVER = frozenset({np.ndarray, type(None), bool, int, float, complex, list, tuple, dict})


def is_device(value: Any) -> bool:
    if type(value) in _NEVER:
        return False
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        return bool(value.is_cuda) and torch.version.hip is None
    if hasattr(value, "__dlpack_device__"):
        try:
            return value.__dlpack_device__()[0] in _DLPACK_CUDA
        except (BufferError, RuntimeError):
            return False  # The path for host arrays raises a clear error.
    return hasattr(value, "__cuda_array_interface__")


def involves(x: object, out: object) -> bool:
    return is_device(x) or (out is not None and is_device(out))


def among(*collections: Any) -> bool:
    """Whether an argument is a device array, or a list or mapping that has one."""
    for each in collections:
        if isinstance(each, list | tuple):
            # The first tells a list of numbers, which may be long, from one of arrays.
            if each and type(each[0]) not in (int, float) and any(map(is_device, each)):
                return True
        elif is_device(each) or (isinstance(each, Mapping) and any(map(is_device, each.values()))):
            return True
    return False
