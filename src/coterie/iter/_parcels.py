"""Pickling that keeps classes and Ray's references intact.

A class from a script travels by value. If it came back that way, each item would carry the whole
class, and cloudpickle would overwrite the methods of the original. So it gets a token on the way
out, and comes back as that token.

Ray counts references to its objects and actors only where it pickles them itself, so those stay
beside the pickle.
"""

from __future__ import annotations

import contextvars
import io
import linecache
import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from coterie._launch.task import Recorder

classes: dict[str, type] = {}
"""By token, the classes that this process has sent or received by value."""

lending = contextvars.ContextVar("lending", default=False)
"""Whether the iterator being pickled goes to a Ray task, and so may share its actors."""

unwrapping = contextvars.ContextVar("unwrapping", default=False)
"""Whether this thread is loading a parcel, and so importing what it needs."""

_tokens: dict[int, str] = {}
_APART_BYTES = 4096  # A smaller buffer is cheaper to leave in the pickle.


class Parcel(NamedTuple):
    pickled: bytes
    references: Sequence[Any]
    tokens: Sequence[str]

    def unwrap(self) -> Any:
        outer = unwrapping.set(True)
        try:
            value, sent, sources = load(self.pickled, (), self.references)
        finally:
            unwrapping.reset(outer)
        linecache.cache.update(sources)
        for token, cls in zip(self.tokens, sent, strict=False):
            classes[token] = cls
            _tokens.setdefault(id(cls), token)
        return value


def wrap(value: object, what: str) -> Parcel:
    """A snapshot of `value` for a worker, or a TypeError that names `what`."""
    sent: list[type] = []
    wrapper = _Wrapper(file := io.BytesIO(), sent)
    wrapper.references = []
    try:
        wrapper.dump((value, sent, wrapper.sources))  # The last two fill during the first.
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"can't pickle {what}: {error}") from error
    for cls in sent:
        classes[_tokens.setdefault(id(cls), os.urandom(8).hex())] = cls
    return Parcel(file.getvalue(), wrapper.references, [_tokens[id(cls)] for cls in sent])


def wrap_iterator(value: object, what: str, lend: bool) -> Parcel:
    """Lets plain `pickle` take an iterator that has lambdas in it."""
    token = lending.set(lend)
    try:
        return wrap(value, what)
    finally:
        lending.reset(token)


class ItemPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes snapshots of many objects for a reader that has the classes of the `known` tokens."""

    def __init__(self, known: Iterable[str]) -> None:
        self._file = io.BytesIO()
        self._buffers: list[bytes] = []
        self._known = {id(classes[token]): token for token in known if token in classes}
        self.references: list[Any] = []
        super().__init__(self._file, 5, self._set_apart)

    def snapshot(self, item: object) -> tuple[bytes, list[bytes], list[Any]]:
        """The arguments for `load`."""
        self._buffers, self.references = [], []
        try:
            self.dump(item)
            return self._file.getvalue(), self._buffers, self.references
        finally:
            self.clear_memo()
            self._file.seek(0)
            self._file.truncate()

    def reducer_override(self, obj: object) -> Any:
        kind = type(obj)
        if kind.__module__ == "numpy" and (reduced := _reduce_numbers(obj)):
            return reduced
        if kind is type and obj.__module__ == "numpy":  # Cloudpickle is slow to find it importable.
            return NotImplemented
        if id(obj) in self._known:
            return _known_class, (self._known[id(obj)],)
        return _set_aside(obj, self.references) or super().reducer_override(obj)

    def _set_apart(self, buffer: pickle.PickleBuffer) -> bool:
        with buffer.raw() as memory:
            if memory.nbytes < _APART_BYTES:
                return True
            self._buffers.append(bytes(memory))
        return False


def load(pickled: bytes, buffers: Iterable[Any], references: Sequence[Any]) -> Any:
    if not references:
        return pickle.loads(pickled, buffers=buffers)

    class Loader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return references.__getitem__ if found is _reference else found

    return Loader(io.BytesIO(pickled), buffers=buffers).load()


class _Wrapper(Recorder):
    references: list[Any]

    def reducer_override(self, obj: object) -> Any:
        return _set_aside(obj, self.references) or super().reducer_override(obj)


def _reduce_numbers(obj: Any) -> Any:
    """A plain array or scalar, three times as fast as by NumPy's way, which pickles the dtype."""
    numpy, kind = sys.modules["numpy"], type(obj)
    if kind is numpy.ndarray:
        dtype, flags = obj.dtype, obj.flags
        if dtype.kind in "fiubc" and dtype.isnative and flags.c_contiguous and obj.size:
            memory = pickle.PickleBuffer(obj if flags.writeable else obj.copy())
            return kind, (obj.shape, dtype.str, memory)
    elif isinstance(obj, numpy.generic) and obj.dtype.kind in "fiub" and obj.itemsize <= 8:
        return kind, (obj.item(),)
    return None


def _set_aside(obj: object, references: list[Any]) -> Any:
    if type(obj).__name__ in ("ObjectRef", "ActorHandle") and (ray := sys.modules.get("ray")):  # noqa: SIM102
        if isinstance(obj, ray.ObjectRef | ray.actor.ActorHandle):
            references.append(obj)
            return _reference, (len(references) - 1,)
    return None


def _known_class(token: str) -> type:
    return classes[token]


def _reference(index: int) -> Any:
    raise pickle.UnpicklingError("the Ray references that came with this pickle are missing")
