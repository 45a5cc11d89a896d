"""Digests that are equal for the definitions that two processes made from the same source.

A name alone is not enough: two scripts, or two branches of one, may use it for different things.
Positions in the file don't count, so two scripts can share a class by repeating its text.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, bytes)

_sources: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class _MutableError(Exception):
    """A class holds something whose value may differ between processes without showing it."""


def of_source(definition: Any) -> bytes:
    """Covers code and field names. Attributes and globals are each process's own affair."""
    if (digest := _sources.get(definition)) is None:
        if isinstance(definition, type):
            body = f"{definition.__qualname__}."
            methods = [
                _code(function.__code__)
                for _, attribute in sorted(vars(definition).items())
                for function in _functions(attribute)
                if function.__code__.co_qualname.startswith(body)
            ]
            digest = _digest((_outline(definition), methods))
        else:
            digest = _digest([_code(function.__code__) for function in _functions(definition)])
        _sources[definition] = digest
    return digest


def of_content(cls: type) -> bytes | None:
    """Also covers attributes and closures, in which the classes from one factory differ.

    None unless all of those are constants, modules, functions or classes.
    """
    try:
        return _digest(_content(cls, []))
    except (_MutableError, ValueError, RecursionError):  # An empty cell raises ValueError.
        return None


def _digest(description: object) -> bytes:
    return hashlib.blake2b(ascii(description).encode(), digest_size=16).digest()


def _outline(cls: type) -> object:
    attributes = vars(cls)
    members = cls.__members__.items() if isinstance(cls, enum.EnumMeta) else ()  # type: ignore[var-annotated]
    return (
        [base.__qualname__ for base in cls.__mro__],
        list(getattr(cls, "__annotations__", ()) if "__annotations__" in attributes else ()),
        attributes.get("_fields") if issubclass(cls, tuple) else None,
        [(name, each.value if type(each.value) in _CONSTANTS else ...) for name, each in members],
    )


def _functions(attribute: Any) -> Iterator[FunctionType]:
    """The Python functions behind a method, a property or a decorated function."""
    if isinstance(attribute, property):
        inner = [attribute.fget, attribute.fset, attribute.fdel]
    elif isinstance(attribute, functools.cached_property):
        inner = [attribute.func]
    elif isinstance(attribute, staticmethod | classmethod):
        inner = [attribute.__func__]
    elif isinstance(attribute, FunctionType):
        yield attribute
        inner = [vars(attribute).get("__wrapped__")]
    else:
        inner = []
    for each in inner:
        yield from _functions(each)


def _code(code: CodeType) -> object:
    constants = [_constant(each) for each in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _constant(value: Any) -> object:
    if isinstance(value, CodeType):
        return _code(value)
    if isinstance(value, frozenset):  # The order of strings in it differs between processes.
        return sorted(map(ascii, value))
    return value


def _content(value: Any, seen: list[Any]) -> object:
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if kind is tuple:
        return [_content(each, seen) for each in value]
    if kind is ModuleType:
        return "module", value.__name__
    if isinstance(value, enum.Enum):
        return _content(kind, seen), value.name, _content(value.value, seen)
    if isinstance(value, type | FunctionType):
        if _has_name(value) or any(value is each for each in seen):
            return value.__qualname__
        seen.append(value)
        if isinstance(value, type):
            return _class_content(value, seen)
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return _code(value.__code__), _content((cells, defaults), seen)
    raise _MutableError


def _class_content(cls: type, seen: list[Any]) -> object:
    parts = [_outline(cls), _content(cls.__bases__, seen)]
    for name, attribute in sorted(vars(cls).items()):
        if functions := list(_functions(attribute)):
            parts += [(name, _content(each, seen)) for each in functions if not _generated(each)]
        elif not _bookkeeping(name, attribute):
            parts.append((name, _content(attribute, seen)))
    return parts


def _has_name(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__)
    return getattr(module, definition.__qualname__, None) is definition


def _generated(function: FunctionType) -> bool:
    """Whether `dataclass`, `namedtuple` or the like made it, from what the outline covers."""
    module = str(function.__globals__.get("__name__")).partition(".")[0]
    return (
        function.__code__.co_qualname.startswith("__create_fn__")
        or module.startswith("namedtuple_")
        or (module != "__main__" and module in sys.stdlib_module_names)
    )


def _bookkeeping(name: str, attribute: object) -> bool:
    """Whether Python, `enum`, `abc` or `namedtuple` keeps this attribute for itself."""
    return (
        (name.startswith("_") and name.endswith("_"))
        or name in ("_abc_impl", "_field_defaults")
        or type(attribute).__name__ in ("member_descriptor", "_tuplegetter")
    )
