"""Takes containers and plain objects apart, and fills them again.

A subclass is read and written through its built-in base, and its attributes with it. Its own
methods might refuse a write, or count it as a new one.
"""

from __future__ import annotations

import collections
import functools
import operator
import types
from typing import Any, NamedTuple

_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_BASES = (*_MAPPINGS, list, tuple, collections.deque, set, types.SimpleNamespace, types.MethodType)
# A class that has one of these knows better than its attributes what it consists of.
_OWN_COPYING = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class statement sets.


class Outline(NamedTuple):
    """What is needed to make an empty container of the same kind."""

    cls: type
    base: Any
    is_frozen: bool  # It is a value, which others may share, and must not change.
    setting: Any = None  # A defaultdict's factory, or a deque's greatest length.


def outline(value: Any) -> Outline | None:
    """None for a value that has to be copied whole."""
    cls: Any = type(value)
    found = _outline_of_class(cls)
    if found and found.base is collections.defaultdict:
        return found._replace(setting=value.default_factory)
    if found and found.base is collections.deque:
        return found._replace(setting=value.maxlen)
    return found


def fits(value: Any, wanted: Outline) -> bool:
    """Whether `value` can be refilled as `wanted`.

    Classes are compared by name, since one that was pickled by value is not the receiver's own.
    """
    own = outline(value)
    if own is None or (own.base, own.cls.__qualname__) != (wanted.base, wanted.cls.__qualname__):
        return False
    return own.base is not collections.deque or own.setting == wanted.setting


def items_of(value: Any, outline: Outline) -> Any:
    """A new dict or list."""
    base = outline.base
    if base in _MAPPINGS:
        return dict(base.items(value))
    if base is types.MethodType:
        return [value.__func__, value.__self__]
    return [] if base in (object, types.SimpleNamespace) else list(base.__iter__(value))


def attributes_of(value: Any) -> dict[str, Any]:
    if type(value) in (dict, list, tuple, types.MethodType):
        return {}
    found = dict(_namespace(value))
    for name, slot in _slots(value).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def blank(outline: Outline) -> Any:
    value = outline.base.__new__(outline.cls)
    if outline.base is collections.deque:
        collections.deque.__init__(value, (), outline.setting)
    elif outline.base is collections.defaultdict:
        collections.defaultdict.__init__(value, outline.setting)
    return value


def refill(value: Any, outline: Outline, items: Any, attributes: dict[str, Any]) -> None:
    _set_attributes(value, attributes)
    if outline.base in _MAPPINGS:
        base: Any = collections.OrderedDict if isinstance(value, _MAPPINGS[0]) else dict
        base.clear(value)
        for key, item in items.items():
            base.__setitem__(value, key, item)
    elif outline.base not in (object, types.SimpleNamespace):
        outline.base.clear(value)
        (set.update if outline.base is set else outline.base.extend)(value, items)


def frozen(original: Any, outline: Outline, items: list[Any], attributes: dict[str, Any]) -> Any:
    """`original` if it has just these parts, and otherwise a new one that has."""
    if original is not None:
        own = attributes_of(original)
        parts, wanted = (
            [*items_of(original, outline), *own.values()],
            [*items, *attributes.values()],
        )
        is_alike = len(parts) == len(wanted) and list(own) == list(attributes)
        if is_alike and all(map(operator.is_, parts, wanted)):
            return original
    cls = outline.cls if original is None else type(original)
    if outline.base is types.MethodType:
        return types.MethodType(*items)
    if outline.base is not tuple:
        value = blank(outline._replace(cls=cls))
        refill(value, outline, items, attributes)
        return value
    is_compiled = any(map(_allocates, cls.__mro__[: cls.__mro__.index(tuple)]))
    value = cls(items) if is_compiled else tuple.__new__(cls, items)
    _set_attributes(value, attributes)
    return value


@functools.lru_cache(maxsize=1024)
def _outline_of_class(cls: Any) -> Outline | None:
    base = next((base for base in _BASES if issubclass(cls, base)), object)
    if base is not object:
        return Outline(cls, base, base in (tuple, types.MethodType))
    own_classes = cls.__mro__[:-1]
    if not own_classes or any(map(_allocates, own_classes)) or not cls.__flags__ & _IN_PYTHON:
        return None
    # A frozen dataclass with slots is given the last two, which do nothing special.
    special = _OWN_COPYING[:-2] if hasattr(cls, "__dataclass_fields__") else _OWN_COPYING
    if any(name in vars(each) for each in own_classes for name in (*special, "__del__")):
        return None
    return Outline(cls, object, cls.__hash__ not in (None, object.__hash__))


def _allocates(cls: type) -> bool:
    """Whether `cls` is an extension type, which may have state that no attribute shows."""
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _slots(value: Any) -> dict[str, Any]:
    return {
        name: member
        for each in type(value).__mro__
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _namespace(value: Any) -> dict[str, Any]:
    """Empty also for a dict that is its own namespace, whose items say it all."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return {} if namespace is value else namespace


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    namespace, slots = _namespace(value), _slots(value)
    for name in attributes_of(value).keys() & slots.keys():
        slots[name].__delete__(value)
    namespace.clear()
    for name, part in attributes.items():
        if name in slots:
            slots[name].__set__(value, part)
        else:
            namespace[name] = part
