"""Items as records, and lists of records as one message.

An item becomes a record the moment it is made, because its maker may change it afterwards, as a
generator that refills one buffer does. Neighbouring arrays of one shape and dtype travel as a
block, with no pickling.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from coterie.iter import _parcels

Record = tuple[Any, Any, int]
"""Its form (one of the two below, or an array's shape and dtype), its data, and its size."""

_PLAIN, _PICKLED = "plain", "pickled"
_NUMBERS = frozenset([int, float, bool, complex, type(None)])
_OVERHEAD = 128  # About what a record takes beyond its data.
_form = operator.itemgetter(0)


def encode(items: Iterable[Any], known: Iterable[str]) -> Iterator[Record]:
    pickler = _parcels.ItemPickler(known)
    array: Any = None  # NumPy's class, once one is seen. Workers that need no NumPy start sooner.
    for item in items:
        kind = type(item)
        if kind is not array:
            if kind in _NUMBERS:
                yield _PLAIN, item, _OVERHEAD
                continue
            if kind is str or kind is bytes:
                yield _PLAIN, item, _OVERHEAD + len(item)
                continue
            if kind.__name__ == "ndarray" and kind.__module__ == "numpy":
                array = kind
        if kind is array and (shape := item.shape) and item.flags.c_contiguous:
            dtype = item.dtype
            if dtype.kind in "fiubc":
                data = item.tobytes()
                yield (shape, dtype), data, _OVERHEAD + len(data)
                continue
        try:
            pickled, buffers, _ = snapshot = pickler.snapshot(item)
        except Exception as error:
            raise TypeError(f"can't pickle an item, a {kind.__qualname__}: {error}") from error
        yield _PICKLED, snapshot, _OVERHEAD + len(pickled) + sum(map(len, buffers))


def pack(records: list[Record]) -> tuple[list[Any], list[bytes]]:
    """A description of the records, and the bytes that go with it."""
    runs: list[Any] = []
    parts: list[bytes] = []
    for form, run in itertools.groupby(records, _form):
        values = [record[1] for record in run]
        if form == _PLAIN:
            runs.append((form, values))
        elif form == _PICKLED:
            runs.append((form, [(p, list(map(len, b)), r) for p, b, r in values]))
            parts += [buffer for _, buffers, _ in values for buffer in buffers]
        else:
            shape, dtype = form
            runs.append(((len(values), *shape), dtype.str))
            parts += values
    return runs, parts


def unpack(runs: list[Any], data: Any, items: list[Any]) -> None:
    """Append to `items`. Each gets memory of its own, so holding one never pins its batch."""
    start = 0
    for form, values in runs:
        if form == _PLAIN:
            items += values
        elif form == _PICKLED:
            for pickled, lengths, references in values:
                buffers = []
                for length in lengths:
                    buffers.append(bytearray(data[start : start + length]))
                    start += length
                items.append(_parcels.load(pickled, buffers, references))
        else:
            import numpy as np

            block = np.ndarray(form, values, data, start)
            items += map(np.ndarray.copy, block)
            start += block.nbytes


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the kernel, only to fault it in again.

    It raises its threshold for that to twice the largest block it has unmapped.
    """
    bytes(16 << 20)
