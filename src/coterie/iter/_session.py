"""A pipeline's description, and the workers that run it once it is read.

Each `ParallelIterator` has a session of its own, which is why relatives never disturb each other.
Workers start when their shard is first read, and end with the session unless stopped sooner.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from coterie._errors import ClosedError
from coterie.iter import _actors, _parcels, _processes
from coterie.iter._feeds import Feed, Pace, as_they_arrive
from coterie.iter._link import Link, ignore
from coterie.iter._metrics import SharedMetrics
from coterie.iter._parcels import Parcel
from coterie.iter._server import Lane, Source
from coterie.iter._stages import Stage
from coterie.iter._waiting import blocking


class Actor(NamedTuple):
    """A source in an actor that runs already: the caller's own, or another process's."""

    handle: Any
    batches: bool


class Partition(NamedTuple):
    """A source made by `repartition`. Those of one `branch` share the workers before them."""

    upstream: tuple[Shard, ...]
    number: int
    partitions: int
    pace: Pace
    branch: int = 0


class Shard(NamedTuple):
    source: Parcel | Actor | Partition
    stages: tuple[Stage, ...] = ()


class Worker:
    """Ends the shard's worker when dropped. Nothing that the link holds refers back to this."""

    def __init__(self, link: Link, pipeline: Hashable, tokens: Sequence[str] = ()) -> None:
        self.link, self.pipeline, self.tokens = link, pipeline, tokens
        self.feeds: list[Feed] = []
        self.forget: list[Hashable] = []  # What an actor that outlives us should then drop.
        self.stop = weakref.finalize(self, _stop, os.getpid(), link, self.feeds, self.forget)

    def feed(self, shard: int, stages: tuple[Stage, ...]) -> Feed:
        for feed in [feed for feed in self.feeds if feed.released]:
            if feed.resumable():
                feed.released = False
                return feed
            self.feeds.remove(feed)
            self.link.post(("close", [feed.cursor], None, ()), ignore)
        self.feeds.append(Feed(self.link, shard, self.pipeline, _wrap_stages(stages)))
        return self.feeds[-1]


def _stop(owner: int, link: Link, feeds: list[Feed], forget: list[Hashable]) -> None:
    if os.getpid() != owner:
        return
    if isinstance(link, _actors.ActorLink) and not link.owned and _actors.running_ray():
        cursors = [feed.cursor for feed in feeds]
        link.post(("close", cursors, forget[0] if forget else None, ()), ignore)
    link.stop()


def _wrap_stages(stages: tuple[Stage, ...]) -> Parcel:
    return _parcels.wrap(stages, "the functions of this pipeline")


class Session:
    def __init__(self, shards: Mapping[int, Shard], engine: str | None, key: str = "") -> None:
        self.shards, self.engine = shards, engine
        self._borrowed = bool(key)
        self._key = key or os.urandom(8).hex()
        self._owner = os.getpid()
        self._workers: dict[int, Worker] = {}
        self._upstream: dict[int, Session] = {}
        self._parts: dict[tuple[int, ...], Session] = {}
        self._on_ray = False
        self._lock = threading.RLock()

    def open(self, indices: Sequence[int], feeds: list[Feed]) -> None:
        """Add a feed of each shard to `feeds`, whose owner releases them even if this fails."""
        with self._lock:
            for index, worker in zip(indices, self.start(indices), strict=True):
                feeds.append(worker.feed(index, self.shards[index].stages))

    def only(self, indices: Sequence[int]) -> Session:
        """A session for a reader of just these shards. It queues nothing for other partitions."""
        if not any(isinstance(shard.source, Partition) for shard in self.shards.values()):
            return self
        part = Session({index: self.shards[index] for index in indices}, self.engine)
        return self._parts.setdefault(tuple(indices), part)

    def close(self) -> None:
        for session in (self, *self._parts.values()):
            session.stop(session.shards, force=True)

    def start(self, indices: Sequence[int]) -> list[Worker]:
        with self._lock:
            if not self._workers:
                self._owner, self._on_ray = os.getpid(), self._wants_ray()
            elif self._owner != os.getpid():
                raise ClosedError("this pipeline's workers belong to the process that forked us")
            new = []
            for index in indices:
                if index in self._workers:
                    continue
                if isinstance(source := self.shards[index].source, Actor):
                    link = _actors.ActorLink(source.handle, batches=source.batches)
                    worker = self._workers[index] = Worker(link, (self._key, index))
                    worker.forget += [] if self._borrowed else [worker.pipeline]
                else:
                    new.append(index)
            if new:
                try:
                    self._start_new(new)
                except BaseException:
                    self.stop(new, force=True)  # They may have no source.
                    raise
            return [self._workers[index] for index in indices]

    def roots(self, indices: Sequence[int]) -> Iterator[tuple[int, Worker]]:
        """The workers that hold the sources behind these shards, and their indices."""
        for index, worker in zip(indices, self.start(indices), strict=True):
            if isinstance(source := self.shards[index].source, Partition):
                upstream = self._upstream[source.branch]
                yield from upstream.roots(list(upstream.shards))
            else:
                yield index, worker

    def stop(self, indices: Iterable[int], *, force: bool = False) -> None:
        """Stop the workers of these shards: without `force`, only those that no one reads."""
        with self._lock:
            for index in self._workers.keys() & indices:
                if force or all(feed.released for feed in self._workers[index].feeds):
                    self._workers.pop(index).stop()
            sources = [self.shards[index].source for index in self._workers]
            needed = {source.branch for source in sources if isinstance(source, Partition)}
            for branch in self._upstream.keys() - needed:
                self._upstream.pop(branch).close()

    def portable(self, indices: Sequence[int], lend: bool) -> Session:
        """A session that reads these shards in another process.

        With `lend` it shares our actors, as the copies of a ray.util.iter iterator do.
        """
        shards = {index: self.shards[index] for index in indices}
        if lend and (self._on_ray if self._workers else self._wants_ray()):
            for index, worker in zip(indices, self._start_aside(indices), strict=True):
                actor = Actor(worker.link.handle, bool(worker.link.batch_seconds))
                shards[index] = Shard(actor, shards[index].stages)
            self._disown(indices)
            return Session(shards, "ray", self._key)
        for index in self._workers.keys() & indices:
            if any(feed.continues for feed in self._workers[index].feeds):
                raise TypeError(
                    "this pipeline has been read, and its place is in its workers, so a copy "
                    "would repeat items. Pickle it before first use, or after close()."
                )
        return Session(shards, self.engine, self._key if self._borrowed else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.shards, self.engine, self._key if self._borrowed else "")

    def _wants_ray(self) -> bool:
        return self.engine == "ray" or (self.engine is None and bool(_actors.running_ray()))

    def _start_aside(self, indices: Sequence[int]) -> list[Worker]:
        from concurrent.futures import ThreadPoolExecutor

        # Ray's pickler keeps its state per thread, and a call from within it would reset that.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self.start, indices).result()

    def _disown(self, indices: Iterable[int]) -> None:
        """Leave it to Ray to end these actors, once no process has a handle."""
        for index in indices:
            worker = self._workers[index]
            assert isinstance(worker.link, _actors.ActorLink)
            worker.link.owned = False
            worker.forget.clear()
        for upstream in self._upstream.values():
            upstream._disown(upstream.shards)

    def _start_new(self, indices: list[int]) -> None:
        sources = [self._source(self.shards[index].source) for index in indices]
        links = _actors.start(sources) if self._on_ray else _processes.start(indices)
        for index, link, source in zip(indices, links, sources, strict=True):
            self._workers[index] = Worker(link, (self._key, index), source.tokens)
        for index, link, source in zip(indices, links, sources, strict=True):
            if isinstance(link, _processes.ProcessLink):
                link.tell(("load", source))
                if isinstance(partition := self.shards[index].source, Partition):
                    for worker in self._upstream[partition.branch]._workers.values():
                        assert isinstance(worker.link, _processes.ProcessLink)
                        link.connect(worker.link)

    def _source(self, source: Parcel | Actor | Partition) -> Parcel:
        if isinstance(source, Parcel):
            return source
        assert isinstance(source, Partition)
        if source.branch not in self._upstream:
            engine = "ray" if self._on_ray else "local"
            self._upstream[source.branch] = Session(dict(enumerate(source.upstream)), engine)
        upstream = self._upstream[source.branch]
        upstream.start(list(upstream.shards))
        siblings = [shard.source for shard in self.shards.values()]
        wanted = frozenset(
            s.number for s in siblings if isinstance(s, Partition) and s.branch == source.branch
        )
        lane = Lane(source.number, source.partitions, wanted)
        inputs, tokens = [], set()
        for index, worker in upstream._workers.items():
            stages = _wrap_stages(upstream.shards[index].stages)
            actor = Actor(worker.link.handle, bool(worker.link.batch_seconds))
            inputs.append((index, worker.pipeline, stages, actor if self._on_ray else None))
            tokens |= {*worker.tokens, *stages.tokens}
        # The partition needs the classes of the items that pass through it.
        classes = [_parcels.classes[token] for token in tokens & _parcels.classes.keys()]
        return _parcels.wrap(_Inlet(inputs, lane, source.pace, classes), "a partition's inputs")


class _Inlet(NamedTuple):
    """What a partition's worker reads."""

    inputs: list[tuple[int, Hashable, Parcel, Actor | None]]
    lane: Lane
    pace: Pace
    classes: list[type]

    def items(self, sockets: list[Link]) -> Iterator[Any]:
        feeds = []
        for number, (index, pipeline, stages, actor) in enumerate(self.inputs):
            link = (
                sockets[number]
                if actor is None
                else _actors.ActorLink(actor.handle, batches=actor.batches)
            )
            feeds.append(Feed(link, index, pipeline, stages, self.lane))
        yield from blocking(as_they_arrive(feeds, self.pace, SharedMetrics()))


def load_source(parcel: Parcel, sockets: list[Link]) -> Source:
    """In a worker: its source. A local partition reads the shards before it through `sockets`."""
    source = parcel.unwrap()
    return Source(source.items(sockets), False) if isinstance(source, _Inlet) else Source(*source)
