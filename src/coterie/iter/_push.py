"""In a partition's worker under `for_rank`: runs the stages on the items that the rank pushes."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator
from typing import Any

from coterie.iter import _records, _stages
from coterie.iter._errors import Relayed, WorkerFailure
from coterie.iter._metrics import SharedMetrics
from coterie.iter._pickles import Pickled
from coterie.iter._records import Encoder, Record

_SECONDS = 0.02  # How long a reply waits for more items, once it has one.
_ROOM = 1 << 20


class PushedStages:
    """Runs stages on pushed items. They need a thread, since a `transform` blocks for input."""

    def __init__(self, stages: Pickled, known: list[str]) -> None:
        self._inputs: collections.deque[Any] = collections.deque()
        self._end: WorkerFailure | bool = False
        self._records: list[Record] = []
        self._bytes = 0
        self._failure: WorkerFailure | None = None
        self._hungry = self._ended = self._closed = False
        self._changed = threading.Condition(threading.Lock())
        threading.Thread(
            target=self._work, args=(stages, known), name="coterie-stages", daemon=True
        ).start()

    def push(self, items: list[Any], end: WorkerFailure | bool) -> tuple[Any, list[Any]]:
        """Add inputs, of which `end` says whether they are the last, and take the outputs."""
        with self._changed:
            self._inputs += items
            self._end = end
            self._hungry = self._hungry and not items and not end
            self._changed.notify()
            self._changed.wait_for(lambda: self._records or self._idle())
            self._changed.wait_for(self._idle, _SECONDS)
            runs, parts = _records.pack(self._records)
            self._records, self._bytes = [], 0
            self._changed.notify()
            return (self._failure, self._hungry, (runs, self._ended, 0)), parts

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _idle(self) -> bool:
        return self._hungry or self._ended or self._bytes >= _ROOM

    def _items(self) -> Iterator[Any]:
        while True:
            while self._inputs:
                yield self._inputs.popleft()
            with self._changed:
                while not (self._inputs or self._end or self._closed):
                    self._hungry = True
                    self._changed.notify()
                    self._changed.wait()
                if self._closed:  # A plain end would have the stages work through what they hold.
                    raise Relayed(WorkerFailure("was closed"))
                if not self._inputs:
                    if isinstance(self._end, WorkerFailure):
                        raise Relayed(self._end)
                    return

    def _work(self, stages: Pickled, known: list[str]) -> None:
        failure = None
        try:
            stream, _ = _stages.in_worker(stages.load(), self._items(), SharedMetrics(), True)
            for record in map(Encoder(known).record, stream):
                with self._changed:
                    self._records.append(record)
                    self._bytes += record[2]
                    if len(self._records) == 1 or self._bytes >= _ROOM:
                        self._changed.notify()
                    while self._bytes >= _ROOM and not self._closed:
                        self._changed.wait()
                    if self._closed:
                        return
        except BaseException as error:
            failure = WorkerFailure.of(error, known)
        with self._changed:
            self._failure, self._ended = failure, True
            self._changed.notify()
