"""The consumer's reader of one shard, and the two ways to merge several readers."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from coterie.iter import _pickles, _records
from coterie.iter._connection import STOPPED, WorkerConnection
from coterie.iter._errors import Relayed, WorkerFailure
from coterie.iter._metrics import SharedMetrics
from coterie.iter._pickles import Pickled
from coterie.iter._sources import ReadOptions
from coterie.iter._splitter import PartitionInfo
from coterie.iter._waiting import Wait, sleep

_MOST_ITEMS = 4096
_MOST_REQUESTS = 32


class Prefetch(NamedTuple):
    """How far a shard prefetches: by `items` if that is set, or else by batches."""

    items: int | None = None
    batch_seconds: float = 0.0
    batches: int = 1


class Reader:
    """Requests and buffers one shard's items.

    One thread reads it, but any thread that sleeps on the connection may deliver its replies.

    A reply sets `items`, `failure`, `ended` and `_asked` in that order, so look at them in reverse.
    """

    def __init__(self, conn: WorkerConnection, shard: int) -> None:
        self.conn, self.shard = conn, shard
        self.cursor = os.urandom(8).hex()
        self.items: collections.deque[Any] = collections.deque()
        self.ended = False
        self.failure: WorkerFailure | None = None
        self.continues: bool | None = None  # Whether the source is one that can't start again.
        self.released = self.ran_ahead = False
        self.signals = conn.signals
        self._relays = False
        self._received = 0
        self._asked: collections.deque[int] = collections.deque()  # Each open request's count.
        self._batches: collections.deque[int] = collections.deque()  # Lengths, within `items`.
        self._most = 1  # It grows, so that a short reading makes few items that no one wants.

    def open(self, pipeline: Hashable, stages: Pickled, options: ReadOptions) -> Self:
        request = ("open", self.cursor, pipeline, stages, options, _pickles.known())
        self.conn.post(request, self._opened)
        return self

    def join(
        self, pipeline: Hashable, stages: Pickled, options: ReadOptions, share: PartitionInfo
    ) -> Self:
        """Open it as a partition's share of the shard."""
        self._relays = True
        request = ("join", self.cursor, pipeline, stages, options, share, _pickles.known())
        self.conn.post(request, self._opened)
        return self

    @staticmethod
    def openings(readers: Sequence[Reader]) -> Iterator[Wait]:
        """Waits until all workers have answered, or one has failed."""
        while starting := [
            reader for reader in readers if reader.continues is None and not reader.ended
        ]:
            if any(reader.failure for reader in readers):
                break
            yield Wait(map(_Opening, starting))

    def release(self) -> None:
        """Leave what was fetched ahead to the next reading, in whichever process that is."""
        self.released = True
        if self.conn.lent and self.continues is not False and self.failure is not STOPPED:
            self.conn.give_back(self.cursor, self.abandon())

    def abandon(self) -> int:
        """Take in no more items, and return how many were taken."""
        with self.conn._lock:
            self.failure, self.ended = STOPPED, True
            return self._received - len(self.items)

    def is_starved(self) -> bool:
        """Whether only an exchange between ranks can bring more items."""
        return False

    def ready(self) -> bool:
        """Whether there is an item, the end, or room to ask again."""
        return not self._asked or self.ended or bool(self.items)

    def drained(self) -> bool:
        return self.ended and not self.items

    def resumable(self) -> bool:
        """Whether the next reading should take over this one, since more is on its way."""
        while self.continues is None and not self.ended:
            sleep([self])
        coming = (self._asked or self.ran_ahead) and not self.ended
        return bool(self.continues and (coming or self.failure or (self.ended and self.items)))

    def ask(self, prefetch: Prefetch) -> None:
        """Keep the worker as far ahead as `prefetch` allows."""
        if self.ended:
            return
        if prefetch.items == 0:
            if not self._asked and not self.ended and not self.items:
                self._pull(1, 0.0)
            return
        self.ran_ahead = True
        seconds = prefetch.batch_seconds or self.conn.batch_seconds
        if prefetch.items is not None:
            self._batches.clear()
            room = prefetch.items - sum(self._asked) - len(self.items)
            if 2 * room >= prefetch.items:
                self._pull(room, seconds)
            return
        # A second request keeps the worker busy while the reply to the first is on its way.
        depth = min(max(prefetch.batches, 2 if self.conn.batch_seconds else 1), _MOST_REQUESTS)
        while len(self._asked) + self._whole_batches() < depth and not self.ended:
            self._pull(self._most, seconds)
            if seconds:
                self._most = min(4 * self._most, _MOST_ITEMS)

    def fail(self) -> NoReturn:
        assert self.failure is not None
        if not self._relays:
            raise self.failure.error(self.shard)
        raise Relayed(self.relayed())

    def relayed(self) -> WorkerFailure:
        """The failure, as a partition passes it on."""
        assert self.failure is not None
        origin = self.shard if self.failure.origin is None else self.failure.origin
        return self.failure._replace(origin=origin)

    def _whole_batches(self) -> int:
        """How many batches have arrived and are untouched."""
        while sum(self._batches) > len(self.items):
            self._batches.popleft()
        return len(self._batches)

    def _pull(self, count: int, seconds: float) -> None:
        self._asked.append(count)
        verb, conn = "take" if self._relays else "pull", self.conn
        taken = self._received - len(self.items) if conn.leases else 0
        conn.post((verb, self.cursor, count, seconds, conn.batch_bytes, taken), self._pulled)

    def _opened(self, failure: WorkerFailure | None, continues: bool | None, _: Any) -> None:
        if failure is not None:
            self.failure, self.ended = failure, True
        self.continues = continues

    def _pulled(self, failure: WorkerFailure | None, value: Any, data: Any) -> None:
        try:
            if not self.ended:
                self._take_in(failure, value, data)
        finally:
            self._asked.popleft()

    def _take_in(self, failure: WorkerFailure | None, value: Any, data: Any) -> None:
        ended = True
        if value is not None:
            runs, ended, skip = value
            items: list[Any] = []
            try:
                _records.unpack(runs, data, items)
            except Exception as error:
                failure = WorkerFailure.of(error)._replace(
                    words=f"sent an item that can't be unpickled: {error!r}"
                )
            del items[:skip]
            self.items += items
            self._received += len(items)  # After `items`, so that no count of those taken is high.
            if self.ran_ahead and items:
                self._batches.append(len(items))
        self.failure = failure
        self.ended = ended or failure is not None


class ShardCall:
    """A pending call of `for_shards`'s function on one shard's source."""

    def __init__(self, conn: WorkerConnection, shard: int, fn: Pickled) -> None:
        self.signals = conn.signals
        self._shard = shard
        self._failure: WorkerFailure | None = None
        self._results: list[Any] = []
        conn.post(("call", fn, _pickles.known()), self._answered)

    def ready(self) -> bool:
        return bool(self._results) or self._failure is not None

    def result(self) -> Any:
        if self._failure is not None:
            raise self._failure.error(self._shard)
        return self._results[0]

    def _answered(self, failure: WorkerFailure | None, runs: Any, data: Any) -> None:
        self._failure = failure
        if failure is None:
            try:
                _records.unpack(runs, data, self._results)
            except Exception as error:
                self._failure = WorkerFailure.of(error)


def as_they_arrive(
    readers: Sequence[Reader], prefetch: Prefetch, shared: SharedMetrics
) -> Iterator[Any]:
    """Items in order of arrival. Batches that arrive together are interleaved, to mix shards."""
    # Otherwise a short reading would see only the worker that started first.
    yield from Reader.openings(readers)
    while readers:
        for reader in readers:
            reader.ask(prefetch)
        if not any(reader.ready() for reader in readers):
            yield Wait(readers)
        while filled := [reader for reader in readers if reader.items]:
            for reader in filled:
                item = reader.items.popleft()
                reader.ask(prefetch)
                shared.metrics.current_actor = reader.conn.handle
                yield item
            turns = [
                (reader.items.popleft, reader.conn.handle) for reader in filled if reader.items
            ]
            for _ in range(
                min((len(reader.items) for reader in filled if reader.items), default=0)
            ):
                for take, handle in turns:
                    shared.metrics.current_actor = handle
                    yield take()
        drained = [reader for reader in readers if reader.drained()]
        for reader in drained:
            if reader.failure is not None:
                reader.fail()
        if drained:
            readers = [reader for reader in readers if reader not in drained]


class _Opening:
    def __init__(self, reader: Reader) -> None:
        self._feed, self.signals = reader, reader.signals

    def ready(self) -> bool:
        return self._feed.continues is not None or self._feed.ended


def in_rounds(
    readers: Sequence[Reader], prefetch: Prefetch, shared: SharedMetrics, *, flat: bool
) -> Iterator[Any]:
    """An item from each shard in turn. In lock step, a round is asked for only when it is due."""
    while readers:
        for reader in readers:
            reader.ask(prefetch)
        # The last to be asked tends to answer last, so one sleep often serves the whole round.
        for reader in reversed(readers):
            if not reader.items and not reader.ended:
                reader.conn.expect()
                if not reader.items:
                    break
        while missing := _missing(readers, prefetch):
            yield Wait(missing)
        filled, failed = [], None
        for reader in readers:
            if reader.items:
                filled.append(reader)
            elif reader.failure is not None:
                failed = reader
                break
        readers = filled
        items = []
        # An item stays in its reader until its turn, for the next reading if this one is dropped.
        for reader in readers:
            items.append(reader.items.popleft())
            if prefetch.items != 0:
                reader.ask(prefetch)
            if flat:
                shared.metrics.current_actor = reader.conn.handle
                yield items.pop()
        if items:
            yield items
        if failed is not None:
            failed.fail()


def _missing(readers: Sequence[Reader], prefetch: Prefetch) -> list[Reader]:
    """The shards that a round still waits for: none after one that failed."""
    missing = []
    for reader in readers:
        if reader.items:
            continue
        if not reader.ended:
            if reader.ready():
                reader.ask(prefetch)
            missing.append(reader)
        elif reader.failure is not None and not reader.items:
            return [] if reader.failure.fatal else missing
    return missing
