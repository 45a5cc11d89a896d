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


class Library:
    """The definitions of one pickle, during one loading of it."""

    def __init__(self) -> None:
        self.spares: dict[str, bytes | str] = {}  # By token: a pickled copy, or why there is none.
        self.defined: dict[str, Any] = {}  # By token. Some may still be unfilled.
        self.namespaces: dict[int, dict[str, Any]] = {}


_library: contextvars.ContextVar[Library] = contextvars.ContextVar("library")


def current_library() -> Library:
    """The library of the pickle whose spare copy is being loaded."""
    return _library.get()


def resolve(library: Library, identity: Identity, spares: dict[str, bytes | str]) -> Any:
    """This process's own definition, or else the sender's copy."""
    library.spares |= spares
    found = library.defined.get(identity.token)
    if found is None:
        found = definitions.find(identity)
    if found is not None:
        return found
    spare = library.spares[identity.token]
    if isinstance(spare, str):
        raise pickle.UnpicklingError(
            f"this process has no {identity.qualname} like the sender's, which could not be "
            f"sent along: {spare}. Define it here too before receiving it, or move it to a module "
            "that both can import."
        )
    context = contextvars.copy_context()
    context.run(_library.set, library)
    return context.run(pickle.loads, spare)


def define(
    library: Library,
    identity: Identity,
    complete: bool,
    make: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> Any:
    """This process's own definition, or else an empty one for `fill`."""
    found = library.defined.get(identity.token)
    if found is None:
        found = definitions.find(identity, fresh=complete)
    if found is None:
        found = definitions.adopt(make(*arguments), identity, complete)
    library.defined[identity.token] = found
    return found


def fill(definition: Any, parts: tuple[Callable[[Any, Any], object], Any]) -> None:
    if definition in definitions.unfilled:
        set_state, state = parts
        set_state(definition, state)
        definitions.unfilled.discard(definition)


def namespace(library: Library, number: int, names: dict[str, Any]) -> dict[str, Any]:
    return library.namespaces.setdefault(number, names)


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def load_code(marshalled: bytes, source: Any) -> Any:
    code = marshal.loads(marshalled)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


def load_global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
