"""Filling one batch from a reading, until it is big enough or its time is up."""

from __future__ import annotations

import itertools
import mmap
import time
from collections.abc import Iterator
from typing import Any

from coterie.iter import _records
from coterie.iter._errors import WorkerFailure
from coterie.iter._records import Encoder, Record


class Cursor:
    """A worker's position in one reading of its shard."""

    def __init__(self, encoder: Encoder, items: Iterator[Any]) -> None:
        self.encoder, self.records, self.items = encoder, map(encoder.record, items), items
        self.late: list[Record] = []  # Made after their batch had gone.
        self.ended = False
        self.failure: WorkerFailure | None = None
        self.block: mmap.mmap | None = None

    def one(self) -> list[Record]:
        try:
            for record in self.records:
                return [record]
        except BaseException as error:
            self.failure = WorkerFailure.of(error, self.encoder.known)
        self.ended = True
        return []


class ReplyBatch:
    """The items of one reply.

    Leading small arrays of one shape are stored as rows of a block, which costs less than a record
    each.

    The rows come before the records. Another thread may `pack` while one thread is in `fill`.
    """

    def __init__(self, cursor: Cursor, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._cursor = cursor
        self._records: list[Record] = []
        self._rows = 0
        self._packed = 0, 0

    def fill(self, count: int, room: int) -> None:
        """Take up to `count` items or `room` bytes, until the deadline.

        Takes at least one, if any.
        """
        cursor, clock, deadline = self._cursor, time.monotonic, self.deadline
        try:
            records: Iterator[Record] = cursor.records
            if (first := next(records, None)) is not None:
                if type(first[0]) is tuple and 4 * first[2] < room:
                    first = self._fill_block(first, cursor.items, count, room)
                    if first is None:
                        return
                    count, room = count - self._rows, room - self._rows * self._row_bytes
                records = itertools.chain([first], records)
            for record in records:
                self._records.append(record)
                count -= 1
                room -= record[2]
                if not count or room <= 0 or clock() > deadline:
                    return
        except BaseException as error:
            cursor.failure = WorkerFailure.of(error, cursor.encoder.known)
        cursor.ended = True

    def pack(self) -> tuple[list[Any], list[Any]]:
        """What there is so far, as `_records.pack` gives it."""
        records = self._records[:]  # First, since there are records only once the rows are final.
        rows = self._rows
        self._packed = rows, len(records)
        runs, parts = _records.pack(records)
        if rows:
            shape, dtype = self._layout
            runs.insert(0, ((rows, *shape), dtype.str))
            parts.insert(0, memoryview(self._block)[: rows * self._row_bytes])
        return runs, parts

    def rest(self) -> list[Record]:
        """What came after the last `pack`."""
        rows, records = self._packed
        late: list[Record] = []
        for row in range(rows, self._rows):
            size = self._row_bytes
            late.append((self._layout, self._block[row * size : (row + 1) * size], size))
        return late + self._records[records:]

    def _fill_block(
        self, first: Record, items: Iterator[Any], count: int, room: int
    ) -> Record | None:
        """Returns the record of an item that is no row, if that is what ended the block."""
        cursor, clock, deadline = self._cursor, time.monotonic, self.deadline
        if cursor.block is None or len(cursor.block) < room:
            cursor.block = mmap.mmap(-1, room, mmap.MAP_PRIVATE)
        self._block, self._row_bytes = cursor.block, len(first[1])
        shape, dtype = self._layout = first[0]
        array, write = cursor.encoder.array, self._block.write
        most = min(count, room // self._row_bytes)
        self._block.seek(0)
        write(first[1])
        self._rows = rows = 1
        if rows == most or clock() > deadline:
            return None
        for item in items:
            if type(item) is not array or item.shape != shape or item.dtype != dtype:
                return cursor.encoder.record(item)
            try:
                write(item)
            except ValueError:  # It isn't contiguous.
                return cursor.encoder.record(item)
            self._rows = rows = rows + 1
            if rows == most or clock() > deadline:
                return None
        cursor.ended = True
        return None
