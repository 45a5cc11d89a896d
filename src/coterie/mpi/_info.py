"""Info. Its entries are hints, which MPI may ignore, and this layer does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from coterie.mpi import _constants as c
from coterie.mpi._errors import MpiError
from coterie.mpi._handles import Handle, Null, predefine


class Info(Handle):
    """A dict of strings. A null one reads as empty."""

    _null = Null("MPI_INFO_NULL", c.ERR_INFO)

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        info = cls._of({})
        info.update(items or ())
        return info

    @classmethod
    def Create_env(cls, args: object = None) -> Self:
        return cls.Create()

    def Dup(self) -> Self:
        return self._of(self._state.copy())

    def Get(self, key: str) -> str | None:
        value: str | None = self._state.get(key)
        return value

    def Set(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError("the keys and values of an Info are strings")
        self._state.update({key: value})

    def Delete(self, key: str) -> None:
        if self._state.pop(key, None) is None:
            raise MpiError(c.ERR_INFO_NOKEY, f"there is no key {key!r}")

    def Get_nkeys(self) -> int:
        return len(self._state.keys())

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < self.Get_nkeys():
            raise MpiError(c.ERR_ARG, f"there is no key number {n}")
        return self.keys()[n]

    def _entries(self) -> dict[str, str]:
        return self._state if self else {}

    def __len__(self) -> int:
        return len(self._entries())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self._entries()

    def __getitem__(self, key: str) -> str:
        return self._entries()[key]

    def __setitem__(self, key: str, value: str) -> None:
        if not self:
            raise KeyError(key)
        self.Set(key, value)

    def __delitem__(self, key: str) -> None:
        del self._entries()[key]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self._entries().get(key, default)

    def keys(self) -> list[str]:
        return list(self._entries())

    def values(self) -> list[str]:
        return list(self._entries().values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._entries().items())

    def update(self, items: Any = (), **kwds: str) -> None:
        for key, value in dict(items, **kwds).items():
            self[key] = value

    def pop(self, key: str, *default: str) -> str:
        return self._entries().pop(key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._entries().popitem()

    def copy(self) -> Self:
        return self.Dup() if self else type(self)()

    def clear(self) -> None:
        self._entries().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self._predefined_name() else (self.Create, (self.items(),))


INFO_NULL = predefine("INFO_NULL", Info())
INFO_ENV = predefine("INFO_ENV", Info.Create())
