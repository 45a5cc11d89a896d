"""Copies of items, for whoever holds one while its maker may refill or reuse it."""

from __future__ import annotations

import enum
import io
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from coterie.iter._pickles import is_ray_reference
from coterie.iter._waiting import Wait

_CONSTANTS = frozenset([int, float, bool, complex, str, bytes, range, type(None), object, Wait])
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum)
_DEEPEST = 8  # Beyond this a container may hold itself, which only a pickler notices.


class _HandleError(Exception):
    """The item has a part that stands for something else, as a future or an open file does."""


def private(stream: Iterable[Any], *, local: bool) -> Iterator[Any]:
    """The stream's items, each copied unless nothing else can reach its memory."""
    references = sys.getrefcount
    for item in stream:
        if type(item) in _CONSTANTS:
            yield item
        else:
            alone = references(item) <= _AS_ITEM
            yield snapshot(item, local=local, alone=alone)


def snapshot(item: Any, *, local: bool = False, alone: bool = False) -> Any:
    """A copy of `item` that later changes to it don't reach. What can't be copied stays itself.

    `local` is for the reading process, whose objects have an identity that the caller can see.
    There an item stays whole if it has a handle, such as a future that will fill an array beside
    it. `alone` says that only the caller refers to `item`.
    """
    try:
        return _copy(item, local, alone, _DEEPEST)
    except _HandleError:
        return item
    except RecursionError:
        return _copy_object(item, False)


def _copy(item: Any, local: bool, alone: bool, depth: int) -> Any:
    kind: Any = type(item)
    if kind in _CONSTANTS:
        return item
    if (numpy := sys.modules.get("numpy")) is not None:
        if kind is numpy.ndarray and not item.dtype.hasobject:
            return item if alone and item.flags.owndata else item.copy("K")
        if isinstance(item, numpy.generic) and not isinstance(item, numpy.void):
            return item
    if kind is list or kind is tuple or kind is dict:
        if not depth:
            raise RecursionError
        references, parts = sys.getrefcount, []
        for part in item.values() if kind is dict else item:
            if type(part) in _CONSTANTS:
                parts.append(part)
            else:
                sole = alone and references(part) <= _AS_ITEM + 1
                parts.append(_copy(part, local, sole, depth - 1))
        return dict(zip(item, parts, strict=True)) if kind is dict else kind(parts)
    if _is_tensor(item):
        return _copy_tensor(item, alone)
    if _is_fixed(item):
        return item
    if local and kind.__eq__ is object.__eq__ and not _has_array(item):
        raise _HandleError
    return _copy_object(item, local)


def _is_fixed(obj: Any) -> bool:
    kind = type(obj)
    return (
        kind is object
        or isinstance(obj, _NAMED)
        or is_ray_reference(obj)
        or kind.__module__.startswith("jaxlib.")  # Its arrays are immutable.
    )


def _is_tensor(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))


def _has_array(obj: Any) -> bool:
    slots = [getattr(obj, name, None) for name in getattr(obj, "__slots__", ())]
    values = [*getattr(obj, "__dict__", {}).values(), *slots]
    return any(hasattr(type(value), "__array__") or type(value) is bytearray for value in values)


def _copy_tensor(tensor: Any, alone: bool) -> Any:
    if tensor.requires_grad:  # Its gradient would go to the wrong tensor.
        return tensor
    # A tensor on the host may borrow an array's memory without showing it.
    if alone and tensor._base is None and (not tensor.is_cpu or tensor.is_pinned()):
        return tensor
    return tensor.clone()  # Pickling a view would copy all of its storage.


def _copy_object(obj: Any, local: bool) -> Any:
    if type(obj) is memoryview:
        copy: Any = memoryview(bytearray(obj))
        return copy if obj.format == "B" and obj.ndim == 1 else copy.cast(obj.format, obj.shape)
    kept: list[Any] = []
    try:
        _Copier(file := io.BytesIO(), kept).dump(obj)
        return _Restorer(io.BytesIO(file.getvalue()), kept).load()
    except MemoryError:
        raise
    except Exception:
        if local:
            raise _HandleError from None
        return obj


class _Copier(pickle.Pickler):
    """Unlike `copy.deepcopy`, it lets tensors and Ray's references inside objects be set aside."""

    def __init__(self, file: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(file, 5)
        self._kept = kept

    def persistent_id(self, obj: Any) -> int | None:
        if _is_tensor(obj):
            self._kept.append(_copy_tensor(obj, False))
        elif _is_fixed(obj):
            self._kept.append(obj)
        else:
            return None
        return len(self._kept) - 1


class _Restorer(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, index: int) -> Any:
        return self._kept[index]


def _count_for_loop_variable() -> int:
    """What `getrefcount` gives for an object that only a loop's variable holds. Versions differ."""
    for item in map(bytearray, [1]):
        count = sys.getrefcount(item)
    return count


_AS_ITEM = _count_for_loop_variable()
