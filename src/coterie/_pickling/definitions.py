"""Tells which class or function of this process is the one that another process means.

A definition is a class or function that can't be imported. Its token is a random name, which its
copies have too. Its fingerprint finds the one that another process made from the same source.
"""

from __future__ import annotations

import ast
import functools
import itertools
import os
import pickle
import sys
import weakref
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from cloudpickle import cloudpickle

from coterie._pickling import fingerprints

# A process that multiprocessing started has the script under the second name.
_SCRIPT = ("__main__", "__mp_main__")


class Identity(NamedTuple):
    token: str
    qualname: str
    fingerprint: bytes | None  # None for a local class that only its token can find.
    # No name leads to a local class, but `__subclasses__` does, from an importable ancestor.
    ancestor: type | None = None
    descent: tuple[str, ...] = ()  # The names of the classes on the way, ending with this one's.


class _Origin(NamedTuple):
    identity: Identity
    complete: bool  # It came with a worker's task, and so the other workers have it too.


unfilled: weakref.WeakSet[Any] = weakref.WeakSet()
"""Copies that have no attributes yet. Ctrl-C may leave one here, for the next loading to fill."""

_copies: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()
_function_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_functions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# Classes have cloudpickle's tokens, so that those which it has brought here are recognized too.
_classes = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID


def importable(obj: Any) -> bool:
    if obj.__module__ in _SCRIPT:
        return False
    if not isinstance(obj, type | FunctionType):
        return cloudpickle._lookup_module_and_qualname(obj) is not None
    return obj in cloudpickle._BUILTIN_TYPE_NAMES or cloudpickle._should_pickle_by_reference(obj)


def is_copy(obj: Any) -> bool:
    return obj in _copies


def token_of(obj: Any) -> str | None:
    """None for a lambda or a local function, which is copied each time with its present state."""
    if type(obj) is not FunctionType:
        return str(cloudpickle._get_or_create_tracker_id(obj))
    if obj not in _function_tokens and in_script(obj.__qualname__) is obj:
        _functions[_function_tokens.setdefault(obj, os.urandom(16).hex())] = obj
    return _function_tokens.get(obj)


def identify(obj: Any, token: str) -> Identity:
    if origin := _copies.get(obj):
        return origin.identity
    name = obj.__qualname__
    if type(obj) is FunctionType or in_script(name) is obj:
        return Identity(token, name, fingerprints.of_source(obj))
    ancestor = obj
    descent: list[str] = []
    while not importable(ancestor):
        descent.insert(0, ancestor.__qualname__)
        ancestor = ancestor.__base__
    identity = Identity(token, name, fingerprints.of_content(obj), ancestor, tuple(descent))
    return identity if _own(identity) is obj else Identity(token, name, None)


def find(identity: Identity, *, fresh: bool = False) -> Any:
    """The definition that this process has, or None. With `fresh`, no copy of a function."""
    found = by_token(identity.token)
    if found is not None and found not in _copies and found not in unfilled:
        return found
    if (own := _own(identity)) is not None:
        return own
    if found is None or found in unfilled or (fresh and type(found) is FunctionType):
        return None
    return found


def known(token: str) -> Any:
    """The definition that the sender knew this process to have."""
    if (found := by_token(token)) is None:
        raise pickle.UnpicklingError(
            "this object's class or function was left out, since the pickle was meant for the "
            "process that defined it. This is another process, or the definition is gone."
        )
    return found


def adopt(empty: Any, identity: Identity, complete: bool) -> Any:
    """Take `empty` as the copy of a definition. Returns it, or the class that was there first."""
    unfilled.add(empty)
    _copies[empty] = _Origin(identity, complete)
    if type(empty) is not FunctionType:
        return cloudpickle._lookup_class_or_track(identity.token, empty)
    _function_tokens[empty] = identity.token
    # One that came in a message isn't used again: the next may come with other globals.
    if complete:
        _functions[identity.token] = empty
    return empty


def on_every_rank(obj: Any, identity: Identity) -> bool:
    """Whether the other ranks should have `obj`, as part of the program that they all run."""
    if origin := _copies.get(obj):
        return origin.complete
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return identity.ancestor is None and identity.qualname.partition(".")[0] in _always_defined(
        path
    )


def by_token(token: str) -> Any:
    found = _classes.get(token)
    return _functions.get(token) if found is None else found


def in_script(qualname: str) -> Any:
    found: Any = sys.modules.get("__main__")
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def _own(identity: Identity) -> Any:
    """What this process last defined from the same source, or None."""
    if identity.fingerprint is None:
        return None
    if identity.ancestor is None:
        named = in_script(identity.qualname)
        if not isinstance(named, type | FunctionType):
            return None
        return named if fingerprints.of_source(named) == identity.fingerprint else None
    classes = [identity.ancestor]
    for name in identity.descent:
        below: list[type] = list(itertools.chain(*map(type.__subclasses__, classes)))
        classes = [cls for cls in below if cls.__qualname__ == name]
    for cls in reversed(classes):
        if cls not in _copies and fingerprints.of_content(cls) == identity.fingerprint:
            return cls
    return None


@functools.cache
def _always_defined(script: str | None) -> frozenset[str]:
    """The names that the script defines under no condition but the main guard."""
    try:
        body = ast.parse(Path(script or "").read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    for statement in body.copy():
        if (
            isinstance(statement, ast.If)
            and ast.unparse(statement.test) == "__name__ == '__main__'"
        ):
            body += statement.body
    kinds = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    return frozenset(statement.name for statement in body if isinstance(statement, kinds))
