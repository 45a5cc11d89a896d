"""In a partition's worker: the source that reads the shards before the repartition."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from coterie.iter import _actors
from coterie.iter._feeds import Feed, Pace, as_they_arrive
from coterie.iter._link import Link, ignore
from coterie.iter._metrics import SharedMetrics
from coterie.iter._parcels import Parcel
from coterie.iter._sources import GivenSource, Source, Visit
from coterie.iter._splitter import Lane
from coterie.iter._waiting import blocking


class Inlet(NamedTuple):
    """What a partition reads. Each input is a shard's index, pipeline, stages and actor, if any."""

    inputs: list[tuple[int, Hashable, Parcel, _actors.Actor | None]]
    lane: Lane
    pace: Pace
    classes: list[type]


class PartitionSource(Source):
    """Each reading is a new pass, unless a generator is among the inputs and this one is open."""

    fresh = True

    def __init__(self, inlet: Inlet, sockets: Sequence[Link]) -> None:
        super().__init__()
        self._inlet = inlet
        self._links = [
            sockets[number]
            if actor is None
            else _actors.ActorLink(actor.handle, batches=actor.batches)
            for number, (*_, actor) in enumerate(inlet.inputs)
        ]
        self._running: Generator[Any, None, None] | None = None

    def open(self, pipeline: Hashable, visit: Visit) -> tuple[Iterator[Any], bool]:
        for link in self._links:
            link.watch.timeout = visit.timeout
        running = self._running
        if running is not None and inspect.getgeneratorstate(running) != inspect.GEN_CLOSED:
            return running, True
        feeds = [
            Feed(link, index).join(theirs, stages, visit, self._inlet.lane)
            for link, (index, theirs, stages, _) in zip(
                self._links, self._inlet.inputs, strict=True
            )
        ]
        stream = blocking(as_they_arrive(feeds, self._inlet.pace, SharedMetrics()))
        weakref.finalize(stream, _leave, feeds).atexit = False
        for wait in Feed.openings(feeds):
            wait.block()
        continues = any(feed.continues for feed in feeds)
        self._running = stream if continues else None
        return stream, continues


def _leave(feeds: list[Feed]) -> None:
    for feed in feeds:
        feed.ended = True
        feed.link.post(("leave", feed.cursor), ignore)


def load_source(parcel: Parcel, sockets: Sequence[Link]) -> Source:
    """A worker's source. A local partition reads the shards before it through `sockets`."""
    source = parcel.unwrap()
    return PartitionSource(source, sockets) if isinstance(source, Inlet) else GivenSource(*source)
