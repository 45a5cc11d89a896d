"""In a partition's worker: the source that reads the shards before the repartition."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from coterie.iter import _actors
from coterie.iter._connection import WorkerConnection, ignore
from coterie.iter._metrics import SharedMetrics
from coterie.iter._pickles import Pickled
from coterie.iter._readers import Prefetch, Reader, as_they_arrive
from coterie.iter._sources import GivenSource, ReadOptions, ShardSource
from coterie.iter._splitter import PartitionInfo
from coterie.iter._waiting import blocking


class PartitionInputs(NamedTuple):
    """What a partition reads. Each input is a shard's index, pipeline, stages and actor, if any."""

    inputs: list[tuple[int, Hashable, Pickled, _actors.Actor | None]]
    share: PartitionInfo
    prefetch: Prefetch
    classes: list[type]


class PartitionSource(ShardSource):
    """Each reading is a new pass, unless a generator is among the inputs and this one is open."""

    fresh = True

    def __init__(self, upstream: PartitionInputs, sockets: Sequence[WorkerConnection]) -> None:
        super().__init__()
        self._upstream = upstream
        self._conns = [
            sockets[number]
            if actor is None
            else _actors.ActorConnection(actor.handle, batches=actor.batches)
            for number, (*_, actor) in enumerate(upstream.inputs)
        ]
        self._running: Generator[Any, None, None] | None = None

    def open(self, pipeline: Hashable, options: ReadOptions) -> tuple[Iterator[Any], bool]:
        for conn in self._conns:
            conn.watchdog.timeout = options.timeout
        running = self._running
        if running is not None and inspect.getgeneratorstate(running) != inspect.GEN_CLOSED:
            return running, True
        readers = [
            Reader(conn, index).join(theirs, stages, options, self._upstream.share)
            for conn, (index, theirs, stages, _) in zip(
                self._conns, self._upstream.inputs, strict=True
            )
        ]
        stream = blocking(as_they_arrive(readers, self._upstream.prefetch, SharedMetrics()))
        weakref.finalize(stream, _leave, readers).atexit = False
        for wait in Reader.openings(readers):
            wait.block()
        continues = any(reader.continues for reader in readers)
        self._running = stream if continues else None
        return stream, continues


def _leave(readers: list[Reader]) -> None:
    for reader in readers:
        reader.ended = True
        reader.conn.post(("leave", reader.cursor), ignore)


def load_source(pickled: Pickled, sockets: Sequence[WorkerConnection]) -> ShardSource:
    """A worker's source. A local partition reads the shards before it through `sockets`."""
    source = pickled.load()
    return (
        PartitionSource(source, sockets)
        if isinstance(source, PartitionInputs)
        else GivenSource(*source)
    )
