"""What a pickle calls while it is loaded, to find or build its classes and functions."""

from __future__ import annotations

import contextvars
import functools
import importlib
import linecache
import marshal
import pickle
from collections.abc import Callable
from typing import Any

from coterie._pickling import definitions
from coterie._pickling.definitions import Identity


class LoadState:
    """The classes and functions of one pickle, while it is being loaded."""

    def __init__(self) -> None:
        # By token: a pickled copy, or why there is none.
        self.fallbacks: dict[str, bytes | str] = {}
        self.defined: dict[str, Any] = {}  # By token. Some may still be unfilled.
        self.namespaces: dict[int, dict[str, Any]] = {}


_loading: contextvars.ContextVar[LoadState] = contextvars.ContextVar("loading")


def current_loading() -> LoadState:
    """The state of the pickle whose fallback copy is being loaded."""
    return _loading.get()


def resolve(loading: LoadState, identity: Identity, fallbacks: dict[str, bytes | str]) -> Any:
    """This process's own definition, or else the sender's copy."""
    loading.fallbacks |= fallbacks
    found = loading.defined.get(identity.token)
    if found is None:
        found = definitions.find(identity)
    if found is not None:
        return found
    fallback = loading.fallbacks[identity.token]
    if isinstance(fallback, str):
        raise pickle.UnpicklingError(
            f"this process has no {identity.qualname} like the sender's, which could not be "
            f"sent along: {fallback}. Define it here too before receiving it, or move it to a "
            "module that both can import."
        )
    context = contextvars.copy_context()
    context.run(_loading.set, loading)
    return context.run(pickle.loads, fallback)


def define(
    loading: LoadState,
    identity: Identity,
    complete: bool,
    make: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> Any:
    """This process's own definition, or else an empty one for `fill`."""
    found = loading.defined.get(identity.token)
    if found is None:
        found = definitions.find(identity, fresh=complete)
    if found is None:
        found = definitions.adopt(make(*arguments), identity, complete)
    loading.defined[identity.token] = found
    return found


def fill(definition: Any, parts: tuple[Callable[[Any, Any], object], Any]) -> None:
    if definition in definitions.unfilled:
        set_state, state = parts
        set_state(definition, state)
        definitions.unfilled.discard(definition)


def namespace(loading: LoadState, number: int, names: dict[str, Any]) -> dict[str, Any]:
    return loading.namespaces.setdefault(number, names)


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def load_code(marshalled: bytes, source: Any) -> Any:
    code = marshal.loads(marshalled)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


def load_global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
