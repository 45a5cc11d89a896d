"""Decides how each class, function and other object that is not plain data travels."""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import pickle
import sys
import weakref
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

from cloudpickle import cloudpickle

from coterie._pickling import definitions, receiving
from coterie._pickling.definitions import Identity

# Functions such as `random.random` are methods of these. A copy would draw the same numbers in
# every process, and ignore the seeds set there.
_GLOBAL_GENERATORS = {
    "Random": ("random", "_inst"),
    "SystemRandom": ("secrets", "_sysrand"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}

_CACHED = type(functools.cache(len))

# A method that mentions a global data set must not make each message carry it, when every rank
# has the class anyway.
_SPARE_BYTES = 256 * 1024

_no_spare: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""Definitions that every rank should have, whose copy failed once and isn't tried again."""


class Reducer:
    """The `reducer_override` of one `Pickler`."""

    def __init__(self, complete: bool, known: Collection[str]) -> None:
        self.sent: dict[str, Any] = {}
        self.ordinary: set[type] = set()  # Types whose instances the standard pickler handles.
        self._complete = complete
        self._known = known
        self.start_over()

    def start_over(self) -> None:
        self._functions: Any = None
        self._library = _Library()
        self._namespaces: dict[int, _Namespace] = {}
        self._spared: set[str] = set()

    def reduce(self, obj: Any, spare: _SparePickler | None = None) -> Any:
        kind = type(obj)
        if kind is FunctionType or issubclass(kind, type):
            return self._reduce_definition(obj, spare)
        if kind is CodeType:
            # cloudpickle would drop the source of a notebook's cell, which tracebacks show.
            cached: tuple[Any, ...] = linecache.cache.get(obj.co_filename, ())
            source = cached if len(cached) > 1 and cached[1] is None else None
            return receiving.load_code, (marshal.dumps(obj), source)
        if kind is _Library:
            return (receiving.Library if spare is None else receiving.current_library), ()
        if kind is _CACHED:
            return self._reduce_cached(obj)
        if place := _GLOBAL_GENERATORS.get(kind.__name__):
            if getattr(sys.modules.get(place[0]), place[1], None) is obj:
                return receiving.load_global, place
        elif reduce := cloudpickle.Pickler._dispatch_table.get(kind):
            return reduce(obj)
        else:
            self.ordinary.add(kind)
        return NotImplemented

    def _reduce_definition(self, obj: Any, spare: _SparePickler | None) -> Any:
        if definitions.importable(obj):
            # The types of None, functions and the like have no name that leads to them.
            return NotImplemented if type(obj) is FunctionType else cloudpickle._class_reduce(obj)
        token = definitions.token_of(obj)
        if token is None:
            return self._by_value(obj)
        if definitions.by_token(token) is obj:
            self.sent[token] = obj
        if token in self._known:
            return definitions.known, (token,)
        identity = definitions.identify(obj, token)
        is_root = spare is not None and spare.root is obj
        if self._complete or is_root or not (identity.fingerprint or definitions.is_copy(obj)):
            make, arguments, state, _, _, set_state = self._by_value(obj)
            parts = self._library, identity, self._complete, make, arguments
            return receiving.define, parts, (set_state, state), None, None, receiving.fill
        if spare is not None:
            spare.needs.append((obj, identity))
            return receiving.resolve, (self._library, identity, {})
        return receiving.resolve, (self._library, identity, self._spares(obj, identity))

    def _reduce_cached(self, obj: Any) -> Any:
        """`functools.cache` pickles by name, which a process without the script can't look up."""
        if definitions.importable(obj) or (
            not self._complete and definitions.in_script(obj.__qualname__) is obj
        ):
            return NotImplemented
        return receiving.cached, (obj.__wrapped__, obj.cache_parameters())

    def _by_value(self, obj: Any) -> tuple[Any, ...]:
        if type(obj) is not FunctionType:
            make, (*arguments, _token, extra), *rest = cloudpickle._dynamic_class_reduce(obj)
            return make, (*arguments, None, extra), *rest  # `receiving.define` keeps the tokens.
        if self._functions is None:
            self._functions = cloudpickle.Pickler(io.BytesIO())
        make, (code, names, *others), *rest = self._functions._dynamic_function_reduce(obj)
        # Functions of one module share their globals, even if they are in different copies.
        if id(names) not in self._namespaces:
            self._namespaces[id(names)] = _Namespace(self._library, len(self._namespaces), names)
        return make, (code, self._namespaces[id(names)], *others), *rest

    def _spares(self, obj: Any, identity: Identity) -> dict[str, bytes | str]:
        """By token, a copy of `obj` and of each definition that it needs, or why there is none."""
        spares: dict[str, bytes | str] = {}
        pending = [(obj, identity)]
        while pending:
            obj, identity = pending.pop()
            if identity.token in self._spared:
                continue
            self._spared.add(identity.token)
            if reason := _no_spare.get(obj):
                spares[identity.token] = reason
                continue
            everywhere = definitions.on_every_rank(obj, identity)
            file = _BoundedFile() if everywhere else io.BytesIO()
            pickler = _SparePickler(file, self, obj)
            try:
                pickler.dump(obj)
            except MemoryError:
                raise
            except Exception as error:
                spares[identity.token] = reason = str(error) or repr(error)
                if everywhere:
                    _no_spare[obj] = reason
            else:
                spares[identity.token] = file.getvalue()
                pending += pickler.needs
        return spares


class _SparePickler(pickle.Pickler):
    """Pickles `root` by value, and lists in `needs` the definitions that it only refers to."""

    def __init__(self, file: io.BytesIO, reducer: Reducer, root: object) -> None:
        super().__init__(file, 5)
        self.root = root
        self.needs: list[tuple[Any, Identity]] = []
        self._reducer = reducer

    def reducer_override(self, obj: object) -> Any:
        return self._reducer.reduce(obj, self)


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _SPARE_BYTES:
            raise pickle.PicklingError(
                f"with the globals that it uses, it has over {_SPARE_BYTES // 1024} KiB"
            )
        return super().write(data)


class _Library:
    """Unpickles as the `receiving.Library` of the whole pickle."""


class _Namespace:
    """Unpickles as the globals of the functions that were copied from one module."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return receiving.namespace, self._parts
