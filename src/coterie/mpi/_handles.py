"""What MPI's objects have in common: a null, copies that refer to one thing, and attributes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar

from coterie.mpi import _constants as c
from coterie.mpi._errors import FOR_C, MpiError, refusal, unsupported

H = TypeVar("H", bound="Handle")

PREDEFINED: dict[str, Any] = {}
"""By their names in the module MPI."""
_names: dict[int, list[str]] = {}  # By the ids of their states, which live for ever.


class Null:
    """The state of a null handle. Any use of it raises."""

    def __init__(self, name: str, code: int) -> None:
        self._name, self._code = name, code

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise MpiError(self._code, f"this is {self._name}, or it has been freed")


class _NoHandleError(NotImplementedError, AttributeError):
    """`hasattr` and debuggers, which read every attribute, pass over this one."""


class Handle:
    """A reference to a `_state`. `Class(handle)` makes another, and `Class()` a null one."""

    __slots__ = ("_state",)  # For the shortcuts.

    _null: ClassVar[Null]
    _state: Any

    def __new__(cls, other: Any = None, /, *_: object, **named: Any) -> Self:
        other = next(iter(named.values()), None) if other is None else other
        if other is not None and getattr(other, "_null", None) is not cls._null:
            raise TypeError(f"a {cls.__name__} can't be made from {type(other).__name__}")
        handle = object.__new__(cls)
        handle._state = cls._null if other is None else other._state
        return handle

    @classmethod
    def _of(cls, state: object) -> Self:
        handle = cls.__new__(cls)
        handle._state = state
        return handle

    def _identity(self) -> object:
        return self._state

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle) or other._null is not self._null:
            return NotImplemented
        return self._identity() is other._identity()

    def __bool__(self) -> bool:
        return self._identity() is not self._null

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := self._predefined_name()) is None:
            raise ValueError(f"cannot serialize a {type(self).__name__} that is not predefined")
        return _restore, (name, None if PREDEFINED[name] is self else type(self))

    def _predefined_name(self) -> str | None:
        names = _names.get(id(self._identity()), [])
        return next((name for name in names if PREDEFINED[name] is self), next(iter(names), None))

    def Free(self) -> None:
        if not self or self._predefined_name():
            raise MpiError(self._null._code, "a null or predefined object can't be freed")
        self._state = self._null

    def free(self) -> None:
        """As `Free`, but it leaves a null or predefined object alone."""
        if self and not self._predefined_name():
            self.Free()

    @property
    def handle(self) -> NoReturn:
        raise _NoHandleError(*unsupported(f"MPI.{type(self).__name__}.handle", FOR_C).args)


for _name in ("py2f", "f2py", "toint", "fromint", "fromhandle"):
    setattr(Handle, _name, refusal(f"{_name}, nor any handle for C", FOR_C))


def predefine(name: str, handle: H) -> H:
    PREDEFINED[name] = handle
    _names.setdefault(id(handle._identity()), []).append(name)
    return handle


def _restore(name: str, cls: type | None) -> Any:
    return PREDEFINED[name] if cls is None else cls(PREDEFINED[name])


class _Keyval(NamedTuple):
    copy: Callable[[Any, int, Any], Any] | bool | None
    delete: Callable[[Any, int, Any], Any] | None


_keyvals: dict[int, _Keyval] = {}
_next_keyval = itertools.count(c.WIN_MODEL + 1)


class Named(Handle):
    """A handle whose state has a `name`, and a dict of `attributes`."""

    def Get_name(self) -> str:
        return str(self._state.name if self else self._null._name)

    def Set_name(self, name: str) -> None:
        self._state.attributes  # noqa: B018  # It raises for a null.
        self._state.name = name

    name = property(Get_name, Set_name)

    @classmethod
    def Create_keyval(
        cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
    ) -> int:
        keyval = next(_next_keyval)
        _keyvals[keyval] = _Keyval(copy_fn, delete_fn)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        """Its callbacks stay, for the attributes that are still set."""
        _keyval(keyval)
        return c.KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        attributes = self._state.attributes
        if 0 <= keyval <= c.WIN_MODEL:
            return self._predefined_attributes().get(keyval)
        _keyval(keyval)
        return attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self.Delete_attr(keyval)
        self._state.attributes[keyval] = attrval

    def Delete_attr(self, keyval: int) -> None:
        delete, attributes = _keyval(keyval).delete, self._state.attributes
        if keyval in attributes:
            if delete is not None:
                delete(self, keyval, attributes[keyval])
            attributes.pop(keyval, None)

    def _predefined_attributes(self) -> dict[int, Any]:
        return {}

    def _copy_attributes(self, to: Named) -> None:
        for keyval, value in list(self._state.attributes.items()):
            if copy := _keyvals[keyval].copy:
                copied = value if copy is True else copy(self, keyval, value)
                if copied is not NotImplemented:
                    to._state.attributes[keyval] = copied

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._state.attributes)):
            self.Delete_attr(keyval)


def _keyval(keyval: int) -> _Keyval:
    if keyval not in _keyvals:
        raise MpiError(c.ERR_KEYVAL, f"{keyval} is not from Create_keyval")
    return _keyvals[keyval]
