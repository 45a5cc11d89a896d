"""Items as records, and lists of records as one message.

An item becomes a record the moment it is made, because its maker may change it afterwards, as a
generator that refills one buffer does. Neighbouring arrays of one shape and dtype travel as a
block, with no pickling.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from coterie.iter import _pickles

Record = tuple[Any, Any, int]
"""Its layout (one of the two below, or an array's shape and dtype), its data, and its size."""

_PLAIN, _PICKLED = "plain", "pickled"
_NUMBERS = frozenset([int, float, bool, complex, type(None)])
_OVERHEAD = 128  # About what a record takes beyond its data.
_PINNED_BYTES = 64 << 10
_layout = operator.itemgetter(0)


class Encoder:
    """Makes records for a reader that has the classes of the `known` tokens."""

    def __init__(self, known: Sequence[str]) -> None:
        self.known = known
        self.array: Any = None  # NumPy's class, once seen. A worker without NumPy starts sooner.
        self._pickler = _pickles.ItemPickler(known)

    def record(self, item: Any) -> Record:
        kind = type(item)
        if kind is not self.array:
            if kind in _NUMBERS:
                return _PLAIN, item, _OVERHEAD
            if kind is str or kind is bytes:
                return _PLAIN, item, _OVERHEAD + len(item)
            if kind.__name__ == "ndarray" and kind.__module__ == "numpy":
                self.array = kind
        if kind is self.array and (shape := item.shape) and item.flags.c_contiguous:
            dtype = item.dtype
            if dtype.kind in "fiubc" and (data := item.tobytes()):
                return (shape, dtype), data, _OVERHEAD + len(data)
        try:
            pickled, buffers, _ = snapshot = self._pickler.snapshot(item)
        except Exception as error:
            raise TypeError(f"can't pickle an item, a {kind.__qualname__}: {error}") from error
        return _PICKLED, snapshot, _OVERHEAD + len(pickled) + sum(map(len, buffers))


def pack(records: list[Record]) -> tuple[list[Any], list[Any]]:
    """A description of the records, and the bytes that go with it."""
    if len(records) == 1 and type(layout := records[0][0]) is tuple:  # Each lock step of arrays.
        return [((1, *layout[0]), layout[1].str)], [records[0][1]]
    runs: list[Any] = []
    parts: list[bytes] = []
    for layout, run in itertools.groupby(records, _layout):
        values = [record[1] for record in run]
        if layout == _PLAIN:
            runs.append((layout, values))
        elif layout == _PICKLED:
            runs.append((layout, [(p, list(map(len, b)), r) for p, b, r in values]))
            parts += [buffer for _, buffers, _ in values for buffer in buffers]
        else:
            shape, dtype = layout
            runs.append(((len(values), *shape), dtype.str))
            parts += values
    return runs, parts


def length(runs: list[Any]) -> int:
    """How many items `unpack` would give."""
    return sum(len(values) if type(layout) is str else layout[0] for layout, values in runs)


def unpack(runs: list[Any], data: Any, items: list[Any]) -> None:
    """Append to `items`. They are copied out of `data`, so they last as long as they are held."""
    start = 0
    for layout, values in runs:
        if layout == _PLAIN:
            items += values
        elif layout == _PICKLED:
            for pickled, lengths, references in values:
                buffers = []
                for length in lengths:
                    buffers.append(bytearray(data[start : start + length]))
                    start += length
                items.append(_pickles.load(pickled, buffers, references))
        else:
            import numpy as np

            if layout[0] == 1:
                items.append(np.ndarray(layout[1:], values, data, start).copy())
                start += items[-1].nbytes
                continue
            block = np.ndarray(layout, values, data, start)
            start += block.nbytes
            # Small arrays share an allocation with a few neighbours, never with the whole batch.
            step = _PINNED_BYTES * layout[0] // block.nbytes or 1
            for first in range(0, layout[0], step):
                items.extend(block[first : first + step].copy())


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the kernel, only to fault it in again.

    It raises its threshold for that to twice the largest block it has unmapped.
    """
    bytes(16 << 20)
