"""The consumer's end of one reading of one shard, and the two ways to merge several."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from coterie.iter import _parcels, _records
from coterie.iter._errors import Failure, Relayed
from coterie.iter._link import Link
from coterie.iter._metrics import SharedMetrics
from coterie.iter._parcels import Parcel
from coterie.iter._server import Lane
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

    def __init__(
        self, link: Link, shard: int, pipeline: Hashable, stages: Parcel, lane: Lane | None = None
    ) -> None:
        self.link, self.shard = link, shard
        self.cursor = os.urandom(8).hex()
        self.items: collections.deque[Any] = collections.deque()
        self.ended = False
        self.failure: Failure | None = None
        self.continues: bool | None = None  # Whether the source is one that can't start again.
        self.released = self.ran_ahead = False
        self.signals = link.signals
        self._relays = lane is not None
        self._asked: collections.deque[int] = collections.deque()  # Each open request's count.
        self._batches: collections.deque[int] = collections.deque()  # Lengths, within `items`.
        self._most = 1  # It grows, so that a short reading makes few items that no one wants.
        request = ("open", self.cursor, pipeline, stages, lane, list(_parcels.classes))
        link.post(request, self._opened)

    def ready(self) -> bool:
        """Whether there is an item, the end, or room to ask again."""
        return not self._asked or self.ended or bool(self.items)

    def drained(self) -> bool:
        return self.ended and not self.items

    def resumable(self) -> bool:
        """Whether the next reading should take over this one, so that no item is lost."""
        while self.continues is None and not self.ended:
            sleep([self])
        coming = (self._asked or self.ran_ahead) and not self.ended
        return bool(self.continues and (coming or self.failure or self.items))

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
        origin = self.shard if self.failure.origin is None else self.failure.origin
        raise Relayed(self.failure._replace(origin=origin))

    def _whole_batches(self) -> int:
        """How many batches have arrived and are untouched."""
        while sum(self._batches) > len(self.items):
            self._batches.popleft()
        return len(self._batches)

    def _pull(self, count: int, seconds: float) -> None:
        self._asked.append(count)
        self.link.post(("pull", self.cursor, count, seconds, self.link.batch_bytes), self._pulled)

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
            runs, ended = value
            items: list[Any] = []
            try:
                _records.unpack(runs, data, items)
            except Exception as error:
                failure = Failure.of(error)._replace(
                    words=f"sent an item that can't be unpickled: {error!r}"
                )
            self.items += items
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
        link.post(("call", fn, list(_parcels.classes)), self._answered)

    def ready(self) -> bool:
        return bool(self._results) or self._failure is not None

    def result(self) -> Any:
        while not self.ready():
            sleep([self])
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
    while starting := [feed for feed in feeds if feed.continues is None and not feed.ended]:
        if any(feed.failure for feed in feeds):
            break
        yield Wait(map(_Opening, starting))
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
        taken, failed = [], None
        for feed in feeds:
            if feed.items:
                taken.append((feed, feed.items.popleft()))
            elif feed.failure is not None:
                failed = feed
                break
        feeds = [feed for feed, _ in taken]
        if pace.items != 0:
            for feed in feeds:
                feed.ask(pace)
        if flat:
            for feed, item in taken:
                shared.metrics.current_actor = feed.link.handle
                yield item
        elif taken:
            yield [item for _, item in taken]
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
