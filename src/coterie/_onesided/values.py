"""Values that one rank publishes under a name, and others fetch.

A value travels as a list of byte arrays: an array's form and its data, or the form of an object,
a pickle and the buffers that it keeps out of band.
"""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from coterie import _cuda
from coterie._calls import checks, forms
from coterie._calls.arrays import NDArray
from coterie._errors import name_ranks
from coterie._native import onesided
from coterie._onesided.calls import outcome
from coterie._sparse.rows import SparseRows

if TYPE_CHECKING:
    from coterie._onesided.group import OneSided

_LONGEST_NAME = 4096


class Publication:
    """A value that `Group.publish` has offered. It stays on offer if this is dropped."""

    __module__ = "coterie"
    __slots__ = ("_for_anyone", "_group", "_name", "_native")

    def __init__(
        self, group: OneSided, name: str, native: onesided.Publication, for_anyone: bool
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
        self._group._published.forget(self._name)

    def withdraw(self) -> None:
        """Free the name now. Fetches that don't have all of the value wait for its next one."""
        self._native.withdraw()
        self._group._published.forget(self._name)

    def __repr__(self) -> str:
        state = "live" if self._native.is_live() else "ended"
        return f"<coterie.Publication {self._name!r}, {state}>"


def publish(
    group: OneSided, name: object, value: object, readers: Any, copy: object
) -> Publication:
    text = _name(name)
    if readers is None:
        readers = [rank for rank in range(group.size) if rank != group.rank]
    elif isinstance(readers, str):
        if readers != "any":
            raise ValueError(f"readers must be a list of ranks or 'any', not {readers!r}")
        readers = None
    else:
        readers = checks.ranks(readers, "readers", group.size)
    try:
        native = onesided.publish(group, text, _pack(value), readers, checks.flag(copy, "copy"))
    except KeyError:
        raise ValueError(
            f"{text!r} is still published by this rank; wait() for its readers, or withdraw() it"
        ) from None
    group._published.keep(text, native)
    return Publication(group, text, native, readers is None)


def fetch(group: OneSided, requests: object, timeout: float | None, async_op: object) -> Any:
    pairs = [_request(each, group.size) for each in checks.items(requests, "requests")]
    # A second request for a value would wait for its next publication.
    wanted = [
        (rank, name, f"{name!r} from {name_ranks([rank])}") for rank, name in dict.fromkeys(pairs)
    ]
    text = f"fetch of {wanted[0][2]}" if len(wanted) == 1 else f"fetch of {len(wanted)} values"
    in_background = checks.flag(async_op, "async_op")
    call = onesided.fetch(group, wanted, text, timeout, in_background)

    def finish() -> list[Any]:
        arrived = dict(zip(dict.fromkeys(pairs), onesided.take_values(call), strict=True))
        last = {pair: index for index, pair in enumerate(pairs)}
        return [
            _unpack(arrived[pair] if last[pair] == index else list(map(np.copy, arrived[pair])))
            for index, pair in enumerate(pairs)
        ]

    if not in_background:
        call.complete(group)
    return outcome(group, call if in_background else None, finish)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r}")
    if (length := len(name.encode())) > _LONGEST_NAME:
        raise ValueError(f"a name can have {_LONGEST_NAME} bytes, and this one has {length}")
    return str(name)


def _request(request: object, size: int) -> tuple[int, str]:
    if not isinstance(request, tuple | list) or len(request) != 2:
        raise TypeError(f"requests must be a list of (rank, name) pairs, but has {request!r}")
    return checks.rank(request[0], "the rank of a request", size), _name(request[1])


def _pack(value: object) -> list[NDArray]:
    if isinstance(value, SparseRows):
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        parts: list[Any] = [forms.OBJECT, pickled, *(buffer.raw() for buffer in buffers)]
        return [np.frombuffer(part, np.uint8) for part in parts]
    source = _cuda.on_host(value, "value")
    return [np.frombuffer(forms.encode(source.spec, int(source.kind)), np.uint8), source.dense()]


def _unpack(parts: list[NDArray]) -> Any:
    form = parts[0].tobytes()
    if form == forms.OBJECT:
        return pickle.loads(parts[1].data, buffers=parts[2:])
    return _cuda.unpack(form, parts[1])
