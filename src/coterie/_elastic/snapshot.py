"""A copy of a program's state that can be put back in place, here or in another process."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np

from coterie._calls.tensors import is_tensor

_ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})


class _Place(NamedTuple):
    """An object that is to be filled again, and for a container what it held."""

    original: Any
    parts: dict[Any, _Place]


class _StateDict(NamedTuple):
    content: Any


class Snapshot:
    """`content` can be pickled, and be replaced by that of another rank's snapshot."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self._place = _place_of(state)
        self.content = _copy_of(dict(state), {})

    def restore(self) -> None:
        _fill(self._place, self.content, {})


def _place_of(value: Any) -> _Place:
    parts: Any = ()
    if isinstance(value, dict):
        parts = value.items()
    elif type(value) in (list, tuple):
        parts = enumerate(value)
    return _Place(value, {key: _place_of(part) for key, part in parts if type(part) not in _ATOMS})


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """An object that is met twice has one copy."""
    if type(value) in _ATOMS:
        return value
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is dict:
        result: Any = {key: _copy_of(part, copies) for key, part in value.items()}
    elif type(value) in (list, tuple):
        result = type(value)(_copy_of(part, copies) for part in value)
    elif is_tensor(value):
        result = value.detach().clone()
    elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        result = _StateDict(copy.deepcopy(value.state_dict()))
    else:
        result = copy.deepcopy(value)
    copies[id(value)] = result
    return result


def _fill(place: _Place | None, saved: Any, filled: dict[int, Any]) -> Any:
    """A value that equals `saved`, and is the place's own object where that can be."""
    if type(saved) in _ATOMS:
        return saved
    target: Any = place and place.original
    parts = place.parts if place else {}
    if isinstance(saved, _StateDict):
        if not hasattr(target, "load_state_dict"):
            raise TypeError(
                "the job's state has an object with a state_dict where this rank's has "
                f"{type(target).__name__}. Every rank must build the same state before elastic."
            )
        target.load_state_dict(copy.deepcopy(saved.content))
        return target
    # Two entries that are one object here may differ in another rank's state.
    if filled.setdefault(id(target), saved) is not saved:
        target = None
    if type(saved) is dict:
        entries = {key: _fill(parts.get(key), part, filled) for key, part in saved.items()}
        if not isinstance(target, dict):
            return entries
        target.clear()
        target.update(entries)
    elif type(saved) in (list, tuple):
        items = type(saved)(_fill(parts.get(i), part, filled) for i, part in enumerate(saved))
        if type(saved) is tuple or type(target) is not list:
            return items
        target[:] = items
    elif is_tensor(saved) and is_tensor(target) and _alike(saved, target):
        target.detach().copy_(saved)
    elif type(saved) is type(target) is np.ndarray and _alike(saved, target):
        if not target.flags.writeable:
            return copy.deepcopy(saved)
        target[...] = copy.deepcopy(saved) if saved.dtype.hasobject else saved
    else:
        return copy.deepcopy(saved)
    return target


def _alike(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)
