"""The consumer's end of one reading of one shard, and the two ways to merge several."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from coterie.iter import _parcels, _records
from coterie.iter._errors import Failure, Relayed
from coterie.iter._link import STOPPED, Link
from coterie.iter._metrics import SharedMetrics
from coterie.iter._parcels import Parcel
from coterie.iter._sources import Visit
from coterie.iter._splitter import Lane
from coterie.iter._waiting import Wait, sleep

_MOST_ITEMS = 4096
_MOST_REQUESTS = 32


class Pace(NamedTuple):
    """How far a shard runs ahead: by `items` if that is set, or else by batches."""

    items: int | None = None
    batch_seconds: float = 0.0
    batches: int = 1


class Feed:
    """One thread reads it, but any thread that sleeps on the link may deliver its replies.

    A reply sets `items`, `failure`, `ended` and `_asked` in that order, so look at them in reverse.
    """

    def __init__(self, link: Link, shard: int) -> None:
        self.link, self.shard = link, shard
        self.cursor = os.urandom(8).hex()
        self.items: collections.deque[Any] = collections.deque()
        self.ended = False
        self.failure: Failure | None = None
        self.continues: bool | None = None  # Whether the source is one that can't start again.
        self.released = self.ran_ahead = False
        self.signals = link.signals
        self._relays = False
        self._received = 0
        self._asked: collections.deque[int] = collections.deque()  # Each open request's count.
        self._batches: collections.deque[int] = collections.deque()  # Lengths, within `items`.
        self._most = 1  # It grows, so that a short reading makes few items that no one wants.

    def open(self, pipeline: Hashable, stages: Parcel, visit: Visit) -> Self:
        request = ("open", self.cursor, pipeline, stages, visit, _parcels.known())
        self.link.post(request, self._opened)
        return self

    def join(self, pipeline: Hashable, stages: Parcel, visit: Visit, lane: Lane) -> Self:
        """Open it as a partition's share of the shard."""
        self._relays = True
        request = ("join", self.cursor, pipeline, stages, visit, lane, _parcels.known())
        self.link.post(request, self._opened)
        return self

    @staticmethod
    def openings(feeds: Sequence[Feed]) -> Iterator[Wait]:
        """Waits until all workers have answered, or one has failed."""
        while starting := [feed for feed in feeds if feed.continues is None and not feed.ended]:
            if any(feed.failure for feed in feeds):
                break
            yield Wait(map(_Opening, starting))

    def release(self) -> None:
        """Leave what was fetched ahead to the next reading, in whichever process that is."""
        self.released = True
        if self.link.lent and self.continues is not False and self.failure is not STOPPED:
            self.link.give_back(self.cursor, self.abandon())

    def abandon(self) -> int:
        """Take in no more items, and return how many were taken."""
        with self.link._lock:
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

    def ask(self, pace: Pace) -> None:
        """Keep the worker as far ahead as `pace` allows."""
        if self.ended:
            return
        if pace.items == 0:
            if not self._asked and not self.ended and not self.items:
                self._pull(1, 0.0)
            return
        self.ran_ahead = True
        seconds = pace.batch_seconds or self.link.batch_seconds
        if pace.items is not None:
            self._batches.clear()
            room = pace.items - sum(self._asked) - len(self.items)
            if 2 * room >= pace.items:
                self._pull(room, seconds)
            return
        # A second request keeps the worker busy while the reply to the first is on its way.
        depth = min(max(pace.batches, 2 if self.link.batch_seconds else 1), _MOST_REQUESTS)
        while len(self._asked) + self._whole_batches() < depth and not self.ended:
            self._pull(self._most, seconds)
            if seconds:
                self._most = min(4 * self._most, _MOST_ITEMS)

    def fail(self) -> NoReturn:
        assert self.failure is not None
        if not self._relays:
            raise self.failure.error(self.shard)
        raise Relayed(self.relayed())

    def relayed(self) -> Failure:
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
        verb, link = "take" if self._relays else "pull", self.link
        taken = self._received - len(self.items) if link.leases else 0
        link.post((verb, self.cursor, count, seconds, link.batch_bytes, taken), self._pulled)

    def _opened(self, failure: Failure | None, continues: bool | None, _: Any) -> None:
        if failure is not None:
            self.failure, self.ended = failure, True
        self.continues = continues

    def _pulled(self, failure: Failure | None, value: Any, data: Any) -> None:
        try:
            if not self.ended:
                self._take_in(failure, value, data)
        finally:
            self._asked.popleft()

    def _take_in(self, failure: Failure | None, value: Any, data: Any) -> None:
        ended = True
        if value is not None:
            runs, ended, skip = value
            items: list[Any] = []
            try:
                _records.unpack(runs, data, items)
            except Exception as error:
                failure = Failure.of(error)._replace(
                    words=f"sent an item that can't be unpickled: {error!r}"
                )
            del items[:skip]
            self.items += items
            self._received += len(items)  # After `items`, so that no count of those taken is high.
            if self.ran_ahead and items:
                self._batches.append(len(items))
        self.failure = failure
        self.ended = ended or failure is not None


class Call:
    """A function on its way to a shard's source."""

    def __init__(self, link: Link, shard: int, fn: Parcel) -> None:
        self.signals = link.signals
        self._shard = shard
        self._failure: Failure | None = None
        self._results: list[Any] = []
        link.post(("call", fn, _parcels.known()), self._answered)

    def ready(self) -> bool:
        return bool(self._results) or self._failure is not None

    def result(self) -> Any:
        if self._failure is not None:
            raise self._failure.error(self._shard)
        return self._results[0]

    def _answered(self, failure: Failure | None, runs: Any, data: Any) -> None:
        self._failure = failure
        if failure is None:
            try:
                _records.unpack(runs, data, self._results)
            except Exception as error:
                self._failure = Failure.of(error)


def as_they_arrive(feeds: Sequence[Feed], pace: Pace, shared: SharedMetrics) -> Iterator[Any]:
    """Batches that arrive together are interleaved, so that the shards mix."""
    # Otherwise a short reading would see only the worker that started first.
    yield from Feed.openings(feeds)
    while feeds:
        for feed in feeds:
            feed.ask(pace)
        if not any(feed.ready() for feed in feeds):
            yield Wait(feeds)
        while filled := [feed for feed in feeds if feed.items]:
            for feed in filled:
                item = feed.items.popleft()
                feed.ask(pace)
                shared.metrics.current_actor = feed.link.handle
                yield item
            turns = [(feed.items.popleft, feed.link.handle) for feed in filled if feed.items]
            for _ in range(min((len(feed.items) for feed in filled if feed.items), default=0)):
                for take, handle in turns:
                    shared.metrics.current_actor = handle
                    yield take()
        drained = [feed for feed in feeds if feed.drained()]
        for feed in drained:
            if feed.failure is not None:
                feed.fail()
        if drained:
            feeds = [feed for feed in feeds if feed not in drained]


class _Opening:
    def __init__(self, feed: Feed) -> None:
        self._feed, self.signals = feed, feed.signals

    def ready(self) -> bool:
        return self._feed.continues is not None or self._feed.ended


def in_rounds(
    feeds: Sequence[Feed], pace: Pace, shared: SharedMetrics, *, flat: bool
) -> Iterator[Any]:
    """An item from each shard in turn. In lock step, a round is asked for only when it is due."""
    while feeds:
        for feed in feeds:
            feed.ask(pace)
        # The last to be asked tends to answer last, so one sleep often serves the whole round.
        for feed in reversed(feeds):
            if not feed.items and not feed.ended:
                feed.link.expect()
                if not feed.items:
                    break
        while missing := _missing(feeds, pace):
            yield Wait(missing)
        filled, failed = [], None
        for feed in feeds:
            if feed.items:
                filled.append(feed)
            elif feed.failure is not None:
                failed = feed
                break
        feeds = filled
        items = []
        # An item stays in its feed until its turn, for the next reading if this one is dropped.
        for feed in feeds:
            items.append(feed.items.popleft())
            if pace.items != 0:
                feed.ask(pace)
            if flat:
                shared.metrics.current_actor = feed.link.handle
                yield items.pop()
        if items:
            yield items
        if failed is not None:
            failed.fail()


def _missing(feeds: Sequence[Feed], pace: Pace) -> list[Feed]:
    """The shards that a round still waits for: none after one that failed."""
    missing = []
    for feed in feeds:
        if feed.items:
            continue
        if not feed.ended:
            if feed.ready():
                feed.ask(pace)
            missing.append(feed)
        elif feed.failure is not None and not feed.items:
            return [] if feed.failure.fatal else missing
    return missing
