"""A queue for a reader that lags: its head is in memory, and the rest in nameless files."""

from __future__ import annotations

import collections
import itertools
import pickle
import sys
import weakref
from typing import IO, Any

from coterie.iter import _pickles

_MEMORY_BYTES = 8 << 20
_SAMPLE = 8


class SpillQueue:
    def __init__(self) -> None:
        self._head: collections.deque[tuple[Any, int]] = collections.deque()
        self._head_bytes = 0
        # One file is read while the other is written, so disk is freed even if the lag lasts.
        self._files: list[IO[bytes]] = []
        self._unread = self._written = 0
        self._kept: collections.deque[Any] = collections.deque()  # What can't go to disk.

    def __len__(self) -> int:
        return len(self._head) + self._unread + self._written

    def push(self, item: object, size: int) -> None:
        if self._head_bytes < _MEMORY_BYTES and not (self._unread or self._written):
            self._head.append((item, size))
            self._head_bytes += size
            return
        if not self._files:
            import tempfile  # It would add a tenth to each worker's start.

            self._files = [tempfile.TemporaryFile(prefix="coterie-spill") for _ in range(2)]  # noqa: SIM115
            for file in self._files:
                weakref.finalize(self, file.close)
            self._pickler = _pickles.ItemPickler(_pickles.known())
        stored = None
        try:
            pickled, buffers, references = self._pickler.snapshot(item)
            if not references:
                stored = pickled, list(map(bytearray, buffers))
        except Exception:
            pass
        if stored is None:
            self._kept.append(item)
        pickle.dump(stored, self._files[1], 5)
        self._written += 1

    def pop(self) -> Any:
        if self._head:
            item, size = self._head.popleft()
            self._head_bytes -= size
            return item
        if not self._unread:
            self._files.reverse()
            for file in self._files:
                file.seek(0)
            self._files[1].truncate()
            self._unread, self._written = self._written, 0
        self._unread -= 1
        stored = pickle.load(self._files[0])
        return self._kept.popleft() if stored is None else _pickles.load(stored[0], stored[1], ())


def footprint(item: Any, depth: int = 3) -> int:
    """Roughly the bytes that `item` holds, from a sample of its parts."""
    size = sys.getsizeof(item) + 64
    if type(nbytes := getattr(item, "nbytes", None)) is int:
        return max(size, nbytes)
    parts = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", None)
    if not depth or not isinstance(parts, list | tuple | dict) or not parts:
        return size
    sample = list(itertools.islice(parts.values() if isinstance(parts, dict) else parts, _SAMPLE))
    return size + sum(footprint(part, depth - 1) for part in sample) * len(parts) // len(sample)
