"""Values that one rank publishes under a name, and others fetch.

A value travels as a list of byte arrays: an array's descriptor and its data, or the descriptor,
the rows and the values of SparseRows. One more byte after the descriptor says
whether the value is for any reader.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from coterie import _cuda
from coterie._arrays import checks, descriptors
from coterie._arrays.inputs import NDArray
from coterie._native import rma
from coterie._sparse.rows import SparseRows, take_apart

if TYPE_CHECKING:
    from coterie._rma.group import OneSided

_LONGEST_NAME = 4096


class Publication:
    """A value that `Group.publish` has offered. It stays on offer if this is dropped."""

    __module__ = "coterie"
    __slots__ = ("_for_anyone", "_group", "_name", "_native")

    def __init__(
        self, group: OneSided, name: str, native: rma.Publication, for_anyone: bool
    ) -> None:
        self._group, self._name, self._native, self._for_anyone = group, name, native, for_anyone

    def wait(self, timeout: float | None = None) -> None:
        """Return once every reader has the value, or it was withdrawn. The name is then free.

        After an error the value is still on offer to the readers that lack it.
        """
        if self._for_anyone and self._native.is_live():
            raise ValueError(
                f"{self._name!r} was published with readers='any', so there is no last reader to "
                "wait for; withdraw() ends it"
            )
        self._native.wait(self._group, f"the wait for the readers of {self._name!r}", timeout)
        self._group._rma.published.forget(self._native)

    def withdraw(self) -> None:
        """Free the name now. Fetches that don't have all of the value wait for its next one."""
        self._native.withdraw()
        self._group._rma.published.forget(self._native)

    def __repr__(self) -> str:
        state = "live" if self._native.is_live() else "ended"
        return f"<coterie.Publication {self._name!r}, {state}>"


def publish(
    group: OneSided, name: object, value: object, readers: Any, copy: object
) -> Publication:
    text = checked_name(name)
    if readers is None:
        readers = list(range(group._planner.size))
        del readers[group._planner.rank]
    elif isinstance(readers, str):
        if readers != "any":
            raise ValueError(f"readers must be a list of ranks or 'any', not {readers!r}")
        readers = None
    else:
        readers = checks.ranks(readers, "readers", group.size)
    parts, copies = (
        _pack(value, for_anyone=readers is None),
        copy is True or checks.flag(copy, "copy"),
    )
    native = rma.make_publication(group, text, parts, readers, copies)
    handle = Publication(group, text, native, readers is None)
    try:
        group._rma.published.keep(native)
        # Last, since a reader that is waiting may have the value at once.
        if not native.offer(group):
            raise ValueError(
                f"{text!r} is still published by this rank; wait() for its readers, or "
                "withdraw() it"
            )
    except BaseException:
        handle.withdraw()
        raise
    return handle


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r}")
    if (length := len(name.encode())) > _LONGEST_NAME:
        raise ValueError(f"a name can have {_LONGEST_NAME} bytes, and this one has {length}")
    return str(name)


def _pack(value: object, for_anyone: bool) -> list[NDArray | bytes]:
    flag = b"\1" if for_anyone else b"\0"
    if (descriptor := rma.describe_plain(value)) is not None:
        return [descriptor + flag, cast(NDArray, value)]
    if isinstance(value, SparseRows):
        table, kind, given = take_apart(value)
        descriptor = descriptors.encode(table, int(kind), sparse=True)
        return [descriptor + flag, given.rows, given.values]
    source = _cuda.on_host(value, "value")
    descriptor = descriptors.encode(source.spec, int(source.kind))
    return [descriptor + flag, source.dense()]


def is_for_anyone(parts: list[NDArray]) -> bool:
    return bool(parts[0][-1])


def unpack(parts: list[NDArray]) -> Any:
    descriptor = parts[0].tobytes()[:-1]
    if (value := rma.unpack_plain(descriptor, parts[1])) is not None:
        return value
    if descriptors.is_sparse(descriptor):
        table, kind = _cuda.decode(descriptor)
        rows = parts[1].view(np.int64)
        values = np.ndarray((len(rows), *table.shape[1:]), table.dtype, parts[2])
        return SparseRows(rows, _cuda.wrap(values, table.name, kind), table.shape[0])
    return _cuda.unpack(descriptor, parts[1])
