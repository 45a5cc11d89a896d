"""Pickling, as `coterie._pickling` does it, for pipelines and their items.

A reader tells its workers which classes it has, so that no item carries a copy of one.

Ray counts references to its objects and actors only where it pickles them itself, so those stay
beside the pickle.
"""

from __future__ import annotations

import contextvars
import io
import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from coterie._pickling import Pickler

classes: dict[str, type] = {}
"""By token, the classes that this process has sent or received by value."""

lending = contextvars.ContextVar("lending", default=False)
"""Whether the iterator being pickled goes to a Ray task, and so may share its actors."""

loading = contextvars.ContextVar("loading", default=False)
"""Whether this thread is loading a pickle, and so importing what it needs."""

_APART_BYTES = 4096  # A smaller buffer is cheaper to leave in the pickle.


class Pickled(NamedTuple):
    """A pickle, the Ray references kept beside it, and the tokens of the classes in it."""

    pickled: bytes
    references: Sequence[Any]
    tokens: Sequence[str]

    def load(self) -> Any:
        outer = loading.set(True)
        try:
            value = load(self.pickled, (), self.references)
        finally:
            loading.reset(outer)
        if self.tokens:
            from coterie._pickling.definitions import by_token  # It imports cloudpickle.

            found = {token: by_token(token) for token in self.tokens}
            classes.update({token: cls for token, cls in found.items() if cls is not None})
        return value


def dumps(value: object, what: str) -> Pickled:
    """A snapshot of `value` for a worker, or a TypeError that names `what`."""
    pickler = _PipelinePickler(file := io.BytesIO(), complete=True)
    pickler.references = []
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"can't pickle {what}: {error}") from error
    sent = {token: each for token, each in pickler.sent.items() if isinstance(each, type)}
    classes.update(sent)
    return Pickled(file.getvalue(), pickler.references, list(sent))


def known() -> list[str]:
    """The tokens of the classes that need not come along with items for this process."""
    return list(classes)


def classes_of(tokens: Iterable[str]) -> list[type]:
    return [classes[token] for token in tokens if token in classes]


def dump_iterator(value: object, what: str, lend: bool) -> Pickled:
    """Lets plain `pickle` take an iterator that has lambdas in it."""
    token = lending.set(lend)
    try:
        return dumps(value, what)
    finally:
        lending.reset(token)


class ItemPickler(Pickler):
    """Takes snapshots of many objects for a reader that has the classes of the `known` tokens."""

    def __init__(self, known: Iterable[str]) -> None:
        self._file = io.BytesIO()
        self._buffers: list[bytes] = []
        self.references: list[Any] = []
        super().__init__(self._file, buffer_callback=self._set_apart, known=frozenset(known))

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
        if kind is type and obj.__module__ == "numpy":  # It is slow to be found importable.
            return NotImplemented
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


class _PipelinePickler(Pickler):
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


def is_ray_reference(obj: object) -> bool:
    # The names come first, since this is asked of every object that is pickled.
    name = type(obj).__name__
    if name not in ("ObjectRef", "ActorHandle") or (ray := sys.modules.get("ray")) is None:
        return False
    return isinstance(obj, ray.ObjectRef | ray.actor.ActorHandle)


def _set_aside(obj: object, references: list[Any]) -> Any:
    if not is_ray_reference(obj):
        return None
    references.append(obj)
    return _reference, (len(references) - 1,)


def _reference(index: int) -> Any:
    raise pickle.UnpicklingError("the Ray references that came with this pickle are missing")
