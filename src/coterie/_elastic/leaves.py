"""Writes saved values into arrays, tensors and random generators, in place."""

from __future__ import annotations

import array
import copy
import random
import sys
from typing import Any

import numpy as np

from coterie._arrays.tensors import is_tensor


def fill(target: Any, saved: Any) -> bool:
    """Make `target` equal to `saved`. False if that can't be done in place."""
    if type(target) is not type(saved):
        return False
    if isinstance(saved, np.ndarray):
        return _fill_array(target, saved)
    if isinstance(saved, bytearray) or (
        isinstance(saved, array.array) and saved.typecode == target.typecode
    ):
        target[:] = saved
    elif isinstance(saved, random.Random):
        target.setstate(saved.getstate())
    elif isinstance(saved, np.random.RandomState):
        target.set_state(saved.get_state(legacy=False))
    elif isinstance(saved, np.random.Generator):
        return fill(target.bit_generator, saved.bit_generator)
    elif isinstance(saved, np.random.BitGenerator):
        target.state = saved.state
    elif "torch" in sys.modules and isinstance(saved, sys.modules["torch"].Generator):
        target.set_state(saved.get_state())
    else:
        return False
    return True


def fill_tensor(target: Any, saved: Any, requires_grad: bool) -> Any:
    """A tensor with the saved values, which is `target` if that can be."""
    if not is_tensor(target) or target.layout != saved.layout:
        return saved.clone().requires_grad_(requires_grad)
    if _alike(target, saved):
        target.detach().copy_(saved)
    elif requires_grad and target.is_leaf:
        target.data = saved.clone()  # A model and an optimizer refer to this very object.
    else:
        return saved.clone()
    return target


def _fill_array(target: Any, saved: Any) -> bool:
    if not _alike(target, saved) or not target.flags.writeable:
        return False
    np.asarray(target)[...] = np.asarray(copy.deepcopy(saved) if saved.dtype.hasobject else saved)
    if hasattr(saved, "_mask"):
        target.mask = saved.mask
    return True


def _alike(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)
