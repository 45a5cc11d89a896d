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
_FALLBACK_BYTES = 256 * 1024

_no_fallback: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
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
        self._loading = _LoadState()
        self._namespaces: dict[int, _Namespace] = {}
        self._has_fallback: set[str] = set()

    def reduce(self, obj: Any, fallback: _FallbackPickler | None = None) -> Any:
        kind = type(obj)
        if kind is FunctionType or issubclass(kind, type):
            return self._reduce_definition(obj, fallback)
        if kind is CodeType:
            # cloudpickle would drop the source of a notebook's cell, which tracebacks show.
            cached: tuple[Any, ...] = linecache.cache.get(obj.co_filename, ())
            source = cached if len(cached) > 1 and cached[1] is None else None
            return receiving.load_code, (marshal.dumps(obj), source)
        if kind is _LoadState:
            return (receiving.LoadState if fallback is None else receiving.current_loading), ()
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

    def _reduce_definition(self, obj: Any, fallback: _FallbackPickler | None) -> Any:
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
        is_root = fallback is not None and fallback.root is obj
        if self._complete or is_root or not (identity.fingerprint or definitions.is_copy(obj)):
            make, arguments, state, _, _, set_state = self._by_value(obj)
            parts = self._loading, identity, self._complete, make, arguments
            return receiving.define, parts, (set_state, state), None, None, receiving.fill
        if fallback is not None:
            fallback.needs.append((obj, identity))
            return receiving.resolve, (self._loading, identity, {})
        return receiving.resolve, (self._loading, identity, self._fallbacks(obj, identity))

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
            self._namespaces[id(names)] = _Namespace(self._loading, len(self._namespaces), names)
        return make, (code, self._namespaces[id(names)], *others), *rest

    def _fallbacks(self, obj: Any, identity: Identity) -> dict[str, bytes | str]:
        """By token, a copy of `obj` and of each definition that it needs, or why there is none."""
        fallbacks: dict[str, bytes | str] = {}
        pending = [(obj, identity)]
        while pending:
            obj, identity = pending.pop()
            if identity.token in self._has_fallback:
                continue
            self._has_fallback.add(identity.token)
            if reason := _no_fallback.get(obj):
                fallbacks[identity.token] = reason
                continue
            everywhere = definitions.on_every_rank(obj, identity)
            file = _BoundedFile() if everywhere else io.BytesIO()
            pickler = _FallbackPickler(file, self, obj)
            try:
                pickler.dump(obj)
            except MemoryError:
                raise
            except Exception as error:
                fallbacks[identity.token] = reason = str(error) or repr(error)
                if everywhere:
                    _no_fallback[obj] = reason
            else:
                fallbacks[identity.token] = file.getvalue()
                pending += pickler.needs
        return fallbacks


class _FallbackPickler(pickle.Pickler):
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
        if self.tell() + memoryview(data).nbytes > _FALLBACK_BYTES:
            raise pickle.PicklingError(
                f"with the globals that it uses, it has over {_FALLBACK_BYTES // 1024} KiB"
            )
        return super().write(data)


class _LoadState:
    """Unpickles as the `receiving.LoadState` of the whole pickle."""


class _Namespace:
    """Unpickles as the globals of the functions that were copied from one module."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return receiving.namespace, self._parts
