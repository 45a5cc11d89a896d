"""`repartition` under `for_rank`: each shard before it runs on one rank, which sends the items on.

If each rank ran all those shards and kept its own partitions, random stages would give some items
to two ranks and others to none.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coterie.iter import _pickles
from coterie.iter._connection import WorkerConnection, ignore
from coterie.iter._errors import WorkerFailure
from coterie.iter._readers import Prefetch, Reader
from coterie.iter._spill import SpillQueue, footprint
from coterie.iter._stages import Stage
from coterie.iter._waiting import sleep
from coterie.iter._worker_set import Partition, ShardSpec, Worker, WorkerSet, dump_stages

if TYPE_CHECKING:
    from coterie._group import Group

_SHORT_WAIT = 0.005  # How long a rank with nothing to send holds up the others.


class RankShards:
    """One rank's part of a list of shards: those at `rank`, `rank + size`..."""

    def __init__(
        self, shards: Sequence[ShardSpec], engine: str | None, rank: int, size: int
    ) -> None:
        self.shards = {index: shards[index] for index in range(rank, len(shards), size)}
        # A partition's worker has no source of its own, and its stages come with each reading.
        idle = ShardSpec(_pickles.dumps(((), False), "an empty source"))
        self.worker_set = WorkerSet(
            {i: idle if isinstance(s.source, Partition) else s for i, s in self.shards.items()},
            engine,
        )
        self.plain = [i for i, s in self.shards.items() if not isinstance(s.source, Partition)]
        partitions: dict[int, dict[int, Partition]] = collections.defaultdict(dict)
        for index, (source, _) in enumerate(shards):
            if isinstance(source, Partition):
                partitions[source.branch][index] = source
        self.branches = [_Branch(each, engine, rank, size) for each in partitions.values()]

    def roots(self) -> Iterator[tuple[int, Worker]]:
        yield from self.worker_set.roots(self.plain)
        for branch in self.branches:
            yield from branch.upstream.roots()

    def stop(self, *, force: bool = False) -> None:
        for branch in self.branches:
            branch.discard(force=force)
            branch.upstream.stop(force=force)
        self.worker_set.stop(self.shards, force=force)

    def close(self) -> None:
        self.stop(force=True)

    def agree(self, group: Group) -> list[Exchange | None]:
        """For each branch, the exchange that all ranks go on with, or None to start a new one."""
        idle = [branch.latest() for branch in self.branches]
        views = group.all_gather_object([each and each.progress() for each in idle])
        return [
            exchange if None not in ranks and _goes_on(ranks) else None
            for exchange, ranks in zip(idle, zip(*views, strict=True), strict=True)
        ]

    def open(
        self, held: list[Any], timeout: float, resumed: Sequence[Exchange | None] = ()
    ) -> tuple[list[Reader], list[Exchange]]:
        """A reader for each shard, and an exchange for each branch. `held` gets what to release."""
        self.worker_set.start(list(self.shards))
        readers = self.worker_set.open(self.plain, held, timeout)
        exchanges = []
        for branch, old in itertools.zip_longest(self.branches, resumed):
            exchange = old or Exchange(branch.owners, branch.count, branch.prefetch)
            exchange.released = exchange.was_read = False
            held.append(exchange)
            if old is None:
                branch.discard()
                branch.exchanges.append(exchange)
                try:
                    self._connect(exchange, branch, timeout)
                except BaseException:
                    branch.exchanges.remove(exchange)
                    exchange.discard()
                    raise
            readers += exchange.outputs.values()
            exchanges.append(exchange)
        return sorted(readers, key=lambda reader: reader.shard), exchanges

    def _connect(self, exchange: Exchange, branch: _Branch, timeout: float) -> None:
        exchange.inputs, exchange.inner = branch.upstream.open(exchange.held, timeout)
        for index, number in branch.ours.items():
            (worker,) = self.worker_set.start([index])
            worker.conn.watchdog.timeout, worker.conn.watchdog.shard = timeout, index
            reader = exchange.outputs[number] = _PushedReader(
                worker.conn, index, self.shards[index].stages
            )
            worker.readers[:] = [*(each for each in worker.readers if not each.released), reader]
            exchange.held.append(reader)


class _ExchangeState(NamedTuple):
    """One rank's view of an exchange."""

    has_generators: bool
    has_lists: bool  # Or other sources that restart.
    ended: bool  # The generators have, and so has a reading.


def _goes_on(ranks: Sequence[_ExchangeState]) -> bool:
    """Whether to resume an exchange. Lists restart, unless that would drop generators' items."""
    restarts = any(each.has_lists for each in ranks) and all(each.ended for each in ranks)
    return any(each.has_generators for each in ranks) and not restarts


class _Branch:
    """One `repartition`: the shards before it, and the rank that has each partition."""

    def __init__(
        self, partitions: Mapping[int, Partition], engine: str | None, rank: int, size: int
    ) -> None:
        first = next(iter(partitions.values()))
        self.upstream = RankShards(first.upstream, engine, rank, size)
        self.count, self.prefetch = first.partitions, first.prefetch
        self.owners = {each.number: index % size for index, each in partitions.items()}
        self.ours = {i: each.number for i, each in partitions.items() if i % size == rank}
        self.exchanges: list[Exchange] = []

    def latest(self) -> Exchange | None:
        return next((each for each in reversed(self.exchanges) if each.released), None)

    def discard(self, *, force: bool = False) -> None:
        """Give up the exchanges that nobody reads, or with `force` all."""
        for exchange in [each for each in self.exchanges if force or each.released]:
            self.exchanges.remove(exchange)
            exchange.discard()


class Exchange:
    """One pass through a branch. Once released, it keeps its items for the next reading."""

    def __init__(self, owners: Mapping[int, int], count: int, prefetch: Prefetch) -> None:
        self.inputs: list[Reader] = []
        self.outputs: dict[int, _PushedReader] = {}
        self.inner: list[Exchange] = []  # Those whose outputs are among our inputs.
        self.held: list[Any] = []
        self.released = False
        self.was_read = False  # Its last reading came to its end.
        self._owners, self._count, self._prefetch = owners, count, prefetch
        self._dealt: collections.Counter[int] = collections.Counter()

    def release(self) -> None:
        self.released = True

    def discard(self) -> None:
        while self.held:
            self.held.pop().release()

    def progress(self) -> _ExchangeState:
        sources = [
            f for each in self.tree() for f in each.inputs if not isinstance(f, _PushedReader)
        ]
        generators = [reader for reader in sources if reader.continues]
        ended = self.was_read and all(reader.drained() for reader in generators)
        return _ExchangeState(bool(generators), len(generators) < len(sources), ended)

    def tree(self) -> Iterator[Exchange]:
        for each in self.inner:
            yield from each.tree()
        yield self

    def is_short(self) -> bool:
        return any(reader.is_short() for reader in self.outputs.values())

    def _collect(self, seconds: float) -> tuple[dict[int, list[Any]], WorkerFailure | bool]:
        """The items that have arrived, by partition, and whether they are this rank's last."""
        live = [reader for reader in self.inputs if not reader.drained()]
        for reader in live:
            reader.ask(self._prefetch)
        sleep(live, 0 if not live or any(reader.ready() for reader in live) else seconds)
        dealt = collections.defaultdict(list)
        for reader in live:
            first, count = self._dealt[reader.shard], len(reader.items)
            for position in range(first, first + count):
                dealt[position % self._count].append(reader.items.popleft())
            self._dealt[reader.shard] += count
            reader.ask(self._prefetch)
        drained = [reader for reader in self.inputs if reader.drained()]
        failure = next((reader.relayed() for reader in drained if reader.failure is not None), None)
        return dealt, failure or len(drained) == len(self.inputs)

    def run(self, group: Group, seconds: float) -> None:
        """Move what has arrived to the ranks that have its partitions. This is collective."""
        dealt, end = self._collect(seconds)
        outgoing: list[dict[int, list[Any]]] = [{} for _ in range(group.size)]
        for number in dealt.keys() & self._owners.keys():
            outgoing[self._owners[number]][number] = dealt[number]
        self._accept(outgoing[group.rank])
        outgoing[group.rank] = {}
        news = group.all_gather_object((any(outgoing), end))
        for root, (sends, _) in enumerate(news):
            if sends:
                self._accept(
                    group.scatter_object(outgoing if root == group.rank else None, root=root)
                )
        ends = [end for _, end in news]
        for reader in self.outputs.values():
            reader.end = next((end for end in ends if isinstance(end, WorkerFailure)), all(ends))

    def _accept(self, dealt: Mapping[int, list[Any]]) -> None:
        for number, items in dealt.items():
            if not (reader := self.outputs[number]).ended:
                for item in items:
                    reader.queue.push(item, footprint(item))


def run(exchanges: Sequence[Exchange], group: Group, *, waiting: bool) -> None:
    """Run each of `exchanges` in which some rank is short of items. This is collective."""
    short = group.all_gather_object([each.is_short() for each in exchanges])
    for exchange, wishes in zip(exchanges, zip(*short, strict=True), strict=True):
        if any(wishes):
            exchange.run(group, _SHORT_WAIT if waiting else 0)


class _PushedReader(Reader):
    """A partition whose worker gets its inputs from this process."""

    def __init__(self, conn: WorkerConnection, shard: int, stages: tuple[Stage, ...]) -> None:
        super().__init__(conn, shard)
        self.queue = SpillQueue()
        self.end: WorkerFailure | bool = False  # Whether more will join the queue.
        self.continues = False
        self._hungry = True
        conn.post(("start", self.cursor, dump_stages(stages), _pickles.known()), self._started)

    def is_short(self) -> bool:
        return not (self.queue or self.end or self.ended)

    def is_starved(self) -> bool:
        return not self._asked and self._hungry and self.is_short() and not self.items

    def ask(self, prefetch: Prefetch) -> None:
        if self._asked or self.ended or self._whole_batches() or (self._hungry and self.is_short()):
            return
        items, room = [], self.conn.batch_bytes if self._hungry else 0
        while self.queue and room > 0:
            items.append(self.queue.pop())
            room -= footprint(items[-1])
        pickled = _pickles.dumps(items, "an item")
        end = False if self.queue else self.end
        self.ran_ahead = True
        self._asked.append(1)
        self.conn.post(("push", self.cursor, pickled, end, ()), self._pushed)

    def release(self) -> None:
        if not self.released:
            self.released = True
            self.conn.post(("close", {self.cursor: 0}, None, ()), ignore)

    def _started(self, failure: WorkerFailure | None, *_: Any) -> None:
        self._opened(failure, False, None)

    def _pushed(self, failure: WorkerFailure | None, value: Any, data: Any) -> None:
        if failure is None:
            failure, self._hungry, value = value
        self._pulled(failure, value, data)
