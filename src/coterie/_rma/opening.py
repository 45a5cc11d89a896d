"""The collective that makes a window."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coterie import _cuda, _native
from coterie._arrays import checks, dtypes
from coterie._arrays.inputs import NUMBERS, Input, Kind, NDArray, Output
from coterie._errors import CoterieError
from coterie._native import rma
from coterie._rma.elements import Elements
from coterie._runtime import failures
from coterie._system.wire import digest

if TYPE_CHECKING:
    from coterie._rma.group import OneSided

_DEEPEST = 1 << 20


class Opened(NamedTuple):
    native: rma.Window
    elements: Elements
    view: NDArray
    writable: tuple[bool, ...]
    transports: list[str]


def open_window(group: OneSided, array: Any, queue_depth: object, timeout: float | None) -> Opened:
    native = None
    try:
        identity = digest(f"{group._identity}/window#{group._next_serial('window')}")
        source, depth = _own_part(array), checks.integer(queue_depth, "queue_depth")
        if not 1 <= depth <= _DEEPEST:
            raise ValueError(f"queue_depth must be from 1 to {_DEEPEST}, not {depth}")
        _native.check_timeout(0 if timeout is None else timeout)
        elements, view = Elements(source.spec), source.view
        native = rma.make_window(group, identity, view, elements.name, depth)
        own = elements.name, view.size, view.flags.writeable
        parts = group.all_to_all_object([(*own, k) for k in native.open(group)], timeout=timeout)
        names, lengths, writable, their_keys = zip(*parts, strict=True)
        if len(set(names)) > 1:
            calls = {rank: f"window(array of {name})" for rank, name in enumerate(names)}
            raise failures.mismatch(f"a window of group {group._name!r}", calls)
        transports = native.connect(group, lengths, writable, their_keys)
        refused = group.all_to_all(np.array(native.refusals(group)), timeout=timeout)
        for rank in np.flatnonzero(refused).tolist():
            native.disconnect(group, rank)
            transports[rank] = "served"
    except BaseException as error:
        if native is not None:
            native.close(False)
        # The other ranks don't know of it, and would take this rank's next call for a part of this.
        if not isinstance(error, CoterieError):
            group._refuse_for("window", error)
        raise
    return Opened(native, elements, view, writable, transports)


def _own_part(array: Any) -> Input:
    if isinstance(array, NUMBERS):
        raise TypeError(f"a window needs an array to lie in, not {type(array).__name__}")
    if _cuda.is_device(array):
        raise TypeError(
            "a window lies in host memory, and this array is on a GPU. Open the window over a host "
            "array; its put and get take arrays on a GPU"
        )
    source = Input.of(array, "array")
    view = source.view
    if source.kind is Kind.SWAPPED or not view.flags.aligned:
        raise ValueError("a window's array must be aligned, and in the machine's byte order")
    if not view.itemsize or dtypes.has_gaps(view.dtype):
        raise TypeError(f"a window can't hold {view.dtype}, which is empty or has gaps")
    if view.flags.writeable:
        Output(array, "array")  # Refuses views that can't be written element by element.
    return source
