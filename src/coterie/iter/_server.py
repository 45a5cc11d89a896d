"""A shard's worker, on either engine: it holds the source, and answers each request once.

Nothing is computed unless a request asks for it, which is what bounds read-ahead. A reply is a
failure or None, a value, and bytes that go with the value.
"""

from __future__ import annotations

import collections
import inspect
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from coterie.iter import _records, _stages
from coterie.iter._batches import Batch, Cursor
from coterie.iter._errors import Failure, Relayed
from coterie.iter._metrics import SharedMetrics
from coterie.iter._parcels import Parcel
from coterie.iter._records import Encoder, Record
from coterie.iter._spill import SpillQueue
from coterie.iter._waiting import blocking

Reply = Callable[[Failure | None, Any, Sequence[bytes]], None]

_WATCH_SECONDS = 0.01  # About how far past its deadline a batch waits for the item in the making.
_FORGOTTEN = Failure("lost its place: its actor was restarted, or its pipeline closed", fatal=True)


class Lane(NamedTuple):
    """One partition's share of a shard."""

    partition: int
    partitions: int
    wanted: frozenset[int]


class Source:
    """An iterable or a function that returns one, and each pipeline's place in it."""

    def __init__(self, given: Any, repeat: bool) -> None:
        self._given, self._repeat = given, repeat
        self._latest: Any = None
        self._unclaimed = [self._begin()]
        self._places: dict[Hashable, Iterable[Any]] = {}

    def items(self, pipeline: Hashable) -> Iterable[Any]:
        if pipeline not in self._places:
            self._places[pipeline] = self._unclaimed.pop() if self._unclaimed else self._begin()
        return self._places[pipeline]

    def forget(self, pipeline: Hashable) -> None:
        self._places.pop(pipeline, None)

    def subject(self) -> Any:
        """What `for_shards` is about: the object that has the state."""
        if callable(self._given) and inspect.isgenerator(self._latest):
            return self._given.__self__ if inspect.ismethod(self._given) else self._given
        return self._latest

    def _make(self) -> Any:
        self._latest = self._given() if callable(self._given) else self._given
        return self._latest

    def _begin(self) -> Any:
        return self._cycle(self._make()) if self._repeat else self._make()

    def _cycle(self, items: Any) -> Iterator[Any]:
        while True:
            if items is self._given and isinstance(items, Iterator):
                raise ValueError(
                    f"repeat=True can't read {items!r} twice. Pass a function that makes it."
                )
            empty = True
            for item in items:
                empty = False
                yield item
            if empty and not callable(self._given):
                return
            items = self._make()


class Server:
    """One thread calls `handle`. With `watch`, a second sends batches that a slow item holds up."""

    def __init__(self, source: Callable[[], Source], *, watch: bool, subject: Any = None) -> None:
        self._load, self._watch, self._subject = source, watch, subject
        self._source: Source | Failure | None = None
        self._cursors: dict[Hashable, Cursor] = {}
        self._splitters: dict[Hashable, _Splitter] = {}
        self._watched: tuple[Batch, Reply] | None = None
        if watch:
            _records.keep_freed_memory()
            self._lock, self._filling = threading.Lock(), threading.Event()
            threading.Thread(target=self._send_stalled, name="coterie-batches", daemon=True).start()

    def handle(self, request: tuple[Any, ...], reply: Reply) -> None:
        if request[0] == "pull":
            self._pull(reply, *request[1:])
            return
        try:
            value, parts = getattr(self, f"_{request[0]}")(*request[1:])
        except BaseException as error:
            reply(Failure.of(error, request[-1]), None, ())
        else:
            reply(None, value, parts)

    def _loaded(self) -> Source:
        if self._source is None:
            try:
                self._source = self._load()
            except BaseException as error:
                self._source = Failure.of(error)
        if isinstance(self._source, Failure):
            raise Relayed(self._source)
        return self._source

    def _open(
        self, cursor: str, pipeline: Hashable, stages: Parcel, lane: Lane | None, known: list[str]
    ) -> tuple[bool, Sequence[bytes]]:
        """Returns whether the next reading would continue this one."""
        items = self._loaded().items(pipeline)
        encoder = Encoder(known)

        def outputs() -> Iterator[Any]:
            stream, shared = iter(items), SharedMetrics()
            for stage in stages.unwrap():
                stream = _stages.apply(stage, stream, shared)
                if stage[0] is _stages.for_each and stage[2] != 1:  # No other stage waits.
                    stream = blocking(stream)
            return stream

        if lane is None:
            stream = outputs()
            self._cursors[cursor] = Cursor(encoder, map(encoder.record, stream), stream)
        else:
            if pipeline not in self._splitters:
                records = map(encoder.record, outputs())
                self._splitters[pipeline] = _Splitter(records, lane, known)
            self._splitters[pipeline].cursors.append(cursor)
            self._cursors[cursor] = Cursor(encoder, self._splitters[pipeline].read(lane))
        return isinstance(items, Iterator), ()

    def _close(self, cursors: list[str], pipeline: Hashable, _: Any) -> tuple[None, tuple[()]]:
        if (splitter := self._splitters.pop(pipeline, None)) is not None:
            cursors = cursors + splitter.cursors
        for cursor in cursors:
            self._cursors.pop(cursor, None)
        if pipeline is not None:
            self._loaded().forget(pipeline)
        return None, ()

    def _call(self, fn: Parcel, known: list[str]) -> tuple[Any, Sequence[bytes]]:
        subject = self._loaded().subject() if self._subject is None else self._subject
        return _records.pack([Encoder(known).record(fn.unwrap()(subject))])

    def _pull(self, reply: Reply, name: str, count: int, seconds: float, room: int) -> None:
        """Reply with the items made within `seconds`: at least one, and at most `count`."""
        if (cursor := self._cursors.get(name)) is None:
            reply(_FORGOTTEN, None, ())
            return
        if cursor.late or cursor.ended:
            runs, parts = _records.pack(cursor.late)
            cursor.late = []
        elif count == 1:
            runs, parts = _records.pack(cursor.one())
        else:
            batch = Batch(cursor, seconds)
            if not self._fill(batch, reply, count, room):
                cursor.late = batch.rest()
                return
            runs, parts = batch.pack()
        reply(cursor.failure, (runs, cursor.ended), parts)

    def _fill(self, batch: Batch, reply: Reply, count: int, room: int) -> bool:
        """False means that the other thread has replied meanwhile."""
        if not self._watch:
            batch.fill(count, room)
            return True
        self._replied = False
        self._watched = batch, reply
        if not self._filling.is_set():
            self._filling.set()
        batch.fill(count, room)
        with self._lock:
            self._watched = None
            return not self._replied

    def _send_stalled(self) -> None:
        # It naps through a run of quick batches, since a wake-up for each would slow them.
        while self._filling.wait():
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if (watched := self._watched) is None:
                    self._filling.clear()
                    if self._watched is not None:
                        self._filling.set()
                elif time.monotonic() > watched[0].deadline:
                    # Past the deadline a batch ends at its next item, so one look is enough.
                    self._watched = None
                    runs, parts = watched[0].pack()
                    if runs:
                        watched[1](None, (runs, False), parts)
                        self._replied = True


class _Splitter:
    """Deals a shard's records to partitions. Those of a partition that lags wait in its queue."""

    def __init__(self, records: Iterator[Record], lane: Lane, known: Sequence[str]) -> None:
        self.cursors: list[str] = []
        self._records, self._known = records, known
        self._queues = {partition: SpillQueue() for partition in lane.wanted}
        self._turns = collections.deque(range(lane.partitions))
        self._failure: Failure | None = None

    def read(self, lane: Lane) -> Iterator[Record]:
        queue = self._queues[lane.partition]
        while True:
            if queue:
                yield queue.pop()
            elif not self._deal():
                return

    def _deal(self) -> bool:
        if self._failure is not None:
            raise Relayed(self._failure)
        try:
            if (record := next(self._records, None)) is None:
                return False
            if (queue := self._queues.get(self._turns[0])) is not None:
                queue.push(record, record[2])
            self._turns.rotate(-1)
        except BaseException as error:
            self._failure = Failure.of(error, self._known)
        return True
