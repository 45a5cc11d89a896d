"""A pipeline's description, and the workers that run it once it is read.

Each `ParallelIterator` has its own worker set, so pipelines derived from each other share no state.
A worker starts when its shard is first read, and ends with the set unless stopped sooner.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from coterie._errors import ClosedError
from coterie.iter import _actor_shards, _actors, _pickles, _processes, _stages
from coterie.iter._actors import Actor
from coterie.iter._connection import WorkerConnection, ignore
from coterie.iter._partition_source import PartitionInputs
from coterie.iter._pickles import Pickled
from coterie.iter._readers import Prefetch, Reader
from coterie.iter._sources import ReadOptions
from coterie.iter._splitter import PartitionInfo
from coterie.iter._stages import Stage
from coterie.iter._watchdog import default_timeout

T = TypeVar("T")


class Partition(NamedTuple):
    """A source made by `repartition`. Those of one `branch` share the workers before them."""

    upstream: tuple[ShardSpec, ...]
    number: int
    partitions: int
    prefetch: Prefetch
    branch: int = 0


class ShardSpec(NamedTuple):
    source: Pickled | Actor | Partition
    stages: tuple[Stage, ...] = ()


class Worker:
    """Ends the shard's worker when dropped.

    Nothing that the connection holds refers back to this.
    """

    def __init__(
        self, conn: WorkerConnection, pipeline: Hashable, classes: Sequence[type] = ()
    ) -> None:
        self.conn, self.pipeline, self.classes = conn, pipeline, classes
        self.readers: list[Reader] = []
        self.forget: list[Hashable] = []  # What an actor that outlives us should then drop.
        self.stop = weakref.finalize(self, _stop, os.getpid(), conn, self.readers, self.forget)

    def reader(self, shard: int, stages: tuple[Stage, ...], options: ReadOptions) -> Reader:
        """Open a reader. It begins with what earlier ones prefetched from a generator and left."""
        conn = self.conn
        left: list[Any] = []
        conn.watchdog.timeout, conn.watchdog.shard = options.timeout, shard
        for reader in [reader for reader in self.readers if reader.released]:
            if not conn.leases and reader.resumable():
                reader.items.extendleft(reversed(left))
                reader.released = False
                return reader
            self.readers.remove(reader)
            left += reader.items if reader.continues and not conn.leases else ()
            conn.post(("close", {reader.cursor: reader.abandon()}, None, ()), ignore)
        if conn.leases:
            options = options._replace(leased=True, holder=conn.holder())
        self.readers.append(reader := Reader(conn, shard))
        reader.items += left
        return reader.open(self.pipeline, dump_stages(stages), options)

    def lend(self) -> None:
        """Share the actor with other processes. Ray ends it once none has a handle."""
        assert isinstance(self.conn, _actors.ActorConnection)
        self.conn.owned, self.conn.lent = False, True
        self.forget.clear()
        for reader in self.readers:
            if reader.released:
                reader.release()


def _stop(
    owner: int, conn: WorkerConnection, readers: list[Reader], forget: list[Hashable]
) -> None:
    if os.getpid() != owner:
        return
    if isinstance(conn, _actors.ActorConnection) and not conn.owned and _actors.running_ray():
        for reader in readers:
            reader.release()
        cursors = {reader.cursor: reader.abandon() for reader in readers}
        conn.post(("close", cursors, forget[0] if forget else None, ()), ignore)
    conn.stop()


def dump_stages(stages: tuple[Stage, ...]) -> Pickled:
    return _pickles.dumps(stages, "the functions of this pipeline")


def _seeded(shard: ShardSpec, seed: str, before_repartition: bool = False) -> ShardSpec:
    """Copies of a pipeline may each read one partition, so they must shuffle alike."""
    source, stages = shard
    if isinstance(source, Partition):
        upstream = (
            _seeded(each, f"{seed}/{source.branch}/{index}", True)
            for index, each in enumerate(source.upstream)
        )
        source = source._replace(upstream=tuple(upstream))
    if before_repartition:
        stages = tuple(
            (*stage[:2], _stages.PassSeed(f"{seed}:{number}"))
            if stage[0] is _stages.shuffle and stage[2] is None
            else stage
            for number, stage in enumerate(stages)
        )
    return ShardSpec(source, stages)


class WorkerSet:
    def __init__(self, shards: Mapping[int, ShardSpec], engine: str | None, key: str = "") -> None:
        self.shards, self.engine = shards, engine
        self._borrowed = bool(key)
        self._key = key or os.urandom(8).hex()
        self._owner = os.getpid()
        self._workers: dict[int, Worker] = {}
        self._upstream: dict[int, WorkerSet] = {}
        self.parts: dict[Hashable, Any] = {}  # What `for_rank` keeps, to be closed with this.
        self._on_ray = False
        self._lock = threading.RLock()

    def open(
        self, indices: Sequence[int], held: list[Any], timeout: float | None = None
    ) -> list[Reader]:
        """A reader of each shard.

        They join `held`, whose owner releases them even if this fails.
        """
        timeout = default_timeout() if timeout is None else timeout
        options, first = ReadOptions(timeout, os.urandom(8).hex()), len(held)
        with self._lock:
            for index, worker in zip(indices, self.start(indices), strict=True):
                source, stages = self.shards[index]
                ours = options._replace(partitions=self._siblings(source, indices))
                held.append(worker.reader(index, stages, ours))
        return held[first:]

    def close(self) -> None:
        self.stop(self.shards, force=True)
        for part in self.parts.values():
            part.close()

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
                    conn = _actors.ActorConnection(source.handle, batches=source.batches)
                    conn.lent = self._borrowed
                    worker = self._workers[index] = Worker(conn, (self._key, index), source.classes)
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
                worker.conn.watchdog.shard = index
                yield index, worker

    def stop(self, indices: Iterable[int], *, force: bool = False) -> None:
        """Stop the workers of these shards: without `force`, only those that no one reads."""
        with self._lock:
            for index in self._workers.keys() & indices:
                if force or all(reader.released for reader in self._workers[index].readers):
                    self._workers.pop(index).stop()
            sources = [self.shards[index].source for index in self._workers]
            needed = {source.branch for source in sources if isinstance(source, Partition)}
            for branch in self._upstream.keys() - needed:
                self._upstream.pop(branch).close()

    def portable(self, indices: Sequence[int], lend: bool) -> WorkerSet:
        """A copy that can be pickled, to read these shards in another process.

        With `lend` it shares our actors, as the copies of a ray.util.iter iterator do.
        """
        shards = {index: self.shards[index] for index in indices}
        if lend and (self._on_ray if self._workers else self._wants_ray()):
            for index, worker in zip(indices, _aside(lambda: self._lend(indices)), strict=True):
                batches, classes = bool(worker.conn.batch_seconds), worker.classes
                shards[index] = ShardSpec(
                    Actor(worker.conn.handle, batches, classes), shards[index].stages
                )
            return WorkerSet(shards, "ray", self._key)
        for index in self._workers.keys() & indices:
            if any(reader.continues for reader in self._workers[index].readers):
                raise TypeError(
                    "this pipeline has been read, and its place is in its workers, so a copy "
                    "would repeat items. Pickle it before first use, or after close()."
                )
        shards = {index: _seeded(shard, self._key) for index, shard in shards.items()}
        return WorkerSet(shards, self.engine, self._key if self._borrowed else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerSet, (self.shards, self.engine, self._key if self._borrowed else "")

    def _wants_ray(self) -> bool:
        return self.engine == "ray" or (self.engine is None and bool(_actors.running_ray()))

    def _lend(self, indices: Sequence[int]) -> list[Worker]:
        workers = self.start(indices)
        for worker in workers:
            worker.lend()
        for upstream in self._upstream.values():
            upstream._lend(list(upstream.shards))
        return workers

    def _siblings(self, source: object, indices: Iterable[int]) -> frozenset[int]:
        """The numbers of the partitions among these shards that come from the same repartition."""
        if not isinstance(source, Partition):
            return frozenset()
        others = (self.shards[index].source for index in indices)
        return frozenset(
            each.number
            for each in others
            if isinstance(each, Partition) and each.branch == source.branch
        )

    def _start_new(self, indices: list[int]) -> None:
        sources = [self._source(self.shards[index].source) for index in indices]
        conns = _actor_shards.start(sources) if self._on_ray else _processes.start(indices)
        for index, conn, source in zip(indices, conns, sources, strict=True):
            self._workers[index] = Worker(
                conn, (self._key, index), _pickles.classes_of(source.tokens)
            )
        for index, conn, source in zip(indices, conns, sources, strict=True):
            if isinstance(conn, _processes.ProcessConnection):
                conn.tell(("load", source))
                if isinstance(partition := self.shards[index].source, Partition):
                    for worker in self._upstream[partition.branch]._workers.values():
                        assert isinstance(worker.conn, _processes.ProcessConnection)
                        conn.connect(worker.conn)

    def _source(self, source: Pickled | Actor | Partition) -> Pickled:
        if isinstance(source, Pickled):
            return source
        assert isinstance(source, Partition)
        if source.branch not in self._upstream:
            engine = "ray" if self._on_ray else "local"
            self._upstream[source.branch] = WorkerSet(dict(enumerate(source.upstream)), engine)
        upstream = self._upstream[source.branch]
        upstream.start(list(upstream.shards))
        share = PartitionInfo(source.number, source.partitions, self._siblings(source, self.shards))
        # The partition needs the classes of the items that pass through it.
        inputs, classes = [], set()
        for index, worker in upstream._workers.items():
            stages = dump_stages(upstream.shards[index].stages)
            actor = Actor(worker.conn.handle, bool(worker.conn.batch_seconds))
            inputs.append((index, worker.pipeline, stages, actor if self._on_ray else None))
            classes |= {*worker.classes, *_pickles.classes_of(stages.tokens)}
        source_inputs = PartitionInputs(inputs, share, source.prefetch, list(classes))
        return _pickles.dumps(source_inputs, "a partition's inputs")


def _aside(work: Callable[[], T]) -> T:
    from concurrent.futures import ThreadPoolExecutor

    # Ray's pickler keeps its state per thread, and a call from within it would reset that.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
