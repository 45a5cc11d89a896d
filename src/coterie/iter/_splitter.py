"""In a worker before `repartition`: deals its items to the partitions, once for each pass.

The stages run in jobs on the worker's own thread, while another answers the partitions. So a slow
item holds up none of those that were dealt before it.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from coterie.iter import _records
from coterie.iter._connection import Reply
from coterie.iter._errors import FORGOTTEN, WorkerFailure
from coterie.iter._pickles import Pickled
from coterie.iter._records import Encoder, Record
from coterie.iter._sources import ReadOptions, ShardSource
from coterie.iter._spill import SpillQueue

Submit = Callable[[Callable[[], object]], object]
"""Has the thread that runs the caller's code run a job."""

VERBS = ("join", "take", "leave")

_LATE_SECONDS = 0.01  # How far past its deadline a batch waits for the item in the making.
_IDLE_SECONDS = 0.05  # After this a partition gets an empty batch, so that others can ask.


class PartitionInfo(NamedTuple):
    """One partition's share of a shard."""

    partition: int
    partitions: int
    wanted: frozenset[int]


class Splitter:
    """Answers `VERBS`, on one thread.

    The partitions of one gather join the same pass, and so do the n-th readings of each partition.
    Together they thus have each item once, even if the stages are random.
    """

    def __init__(self, source: Callable[[], ShardSource], submit: Submit) -> None:
        self._source, self._submit = source, submit
        self._passes: dict[Hashable, list[_Pass]] = collections.defaultdict(list)
        self._begun: collections.Counter[Hashable] = collections.Counter()
        self._cursors: dict[str, tuple[Hashable, _Pass, int]] = {}

    def join(
        self,
        reply: Reply,
        cursor: str,
        pipeline: Hashable,
        stages: Pickled,
        options: ReadOptions,
        share: PartitionInfo,
        known: list[str],
    ) -> None:
        passes, partition = self._passes[pipeline], share.partition
        if (chosen := _choose(passes, partition, options)) is None:
            chosen = _Pass(share, options.token, known, self._submit)
            # If this shard is a partition, it is read once in each pass, so it needs no token.
            ours = ReadOptions(options.timeout, number=self._begun[pipeline])
            chosen.begin(lambda: self._source().read(pipeline, stages.load(), ours))
            self._begun[pipeline] += 1
            passes.append(chosen)
        for skipped in passes[: passes.index(chosen)]:
            if partition in skipped.unclaimed:
                skipped.drop(partition)
        chosen.unclaimed.discard(partition)
        chosen.token = options.token
        passes[:] = [each for each in passes if each.queues]
        self._cursors[cursor] = pipeline, chosen, partition
        reply(None, chosen.continues, ())

    def take(
        self, reply: Reply, cursor: str, count: int, seconds: float, room: int, _: int
    ) -> None:
        if cursor not in self._cursors:
            reply(FORGOTTEN, None, ())
            return
        _pipeline, chosen, partition = self._cursors[cursor]
        records, ended = chosen.take(partition, count, seconds, room)
        runs, parts = _records.pack(records)
        reply(chosen.failure if ended else None, (runs, ended, 0), parts)

    def leave(self, reply: Reply, cursor: str) -> None:
        if cursor in self._cursors:
            _, chosen, partition = self._cursors.pop(cursor)
            chosen.drop(partition)
        reply(None, None, ())

    def forget(self, pipeline: Hashable) -> None:
        self._passes.pop(pipeline, None)
        self._begun.pop(pipeline, None)
        self._cursors = {name: at for name, at in self._cursors.items() if at[0] != pipeline}


def _choose(passes: list[_Pass], partition: int, options: ReadOptions) -> _Pass | None:
    for each in passes:
        if options.token and each.token == options.token and partition in each.unclaimed:
            return each
    for each in passes:
        if each.unclaimed >= {partition, *options.partitions}:
            return each
        # A generator has only one pass. A partition whose worker was replaced comes back to it.
        if each.continues and partition in each.queues:
            return each
    return None


class _Pass:
    """One reading of the shard. The records of a partition that lags wait in its queue."""

    def __init__(self, share: PartitionInfo, token: str, known: list[str], submit: Submit) -> None:
        self.token, self.unclaimed = token, set(share.wanted)
        self.queues = {partition: SpillQueue() for partition in share.wanted}
        self.continues = False
        self.failure: WorkerFailure | None = None
        self._known, self._submit = known, submit
        self._records: Iterator[Record] = iter(())
        self._turns = collections.deque(range(share.partitions))
        self._changed = threading.Condition(threading.Lock())
        self._ended = self._busy = self._starved = False

    def begin(self, read: Callable[[], tuple[Iterator[Any], bool]]) -> None:
        def job() -> None:
            stream, self.continues = read()
            self._records = map(Encoder(self._known).record, stream)

        self._start(job)
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def drop(self, partition: int) -> None:
        self.unclaimed.discard(partition)
        with self._changed:
            self.queues.pop(partition, None)
        if not self.queues:  # The generators' `finally` clauses are the caller's code too.
            self._submit(lambda: setattr(self, "_records", iter(())))

    def take(self, partition: int, count: int, seconds: float, room: int) -> tuple[list[Any], bool]:
        """Some records, and whether they are the last. There may be none, if an item is slow."""
        if (queue := self.queues.get(partition)) is None:
            return [], True
        if not (self._busy or self._ended or queue):
            self._start(lambda: self._deal(partition, count, seconds, room))
        with self._changed:
            if not queue and not self._changed.wait_for(
                lambda: not self._busy, seconds + _LATE_SECONDS
            ):
                self._starved = not queue
                self._changed.wait_for(lambda: not (self._starved and self._busy), _IDLE_SECONDS)
            records: list[Record] = []
            while queue and len(records) < count and room > 0:
                records.append(queue.pop())
                room -= records[-1][2]
            ended = self._ended and not queue
        if ended:
            self.drop(partition)
        return records, ended

    def _start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self.failure, self._ended = WorkerFailure.of(error, self._known), True
            with self._changed:
                self._busy = False
                self._changed.notify()

        self._busy = True
        self._submit(run)

    def _deal(self, partition: int, count: int, seconds: float, room: int) -> None:
        """Go on until `partition` has a batch, or the time is up."""
        deadline, served = time.monotonic() + seconds, False
        for record in self._records:
            turn = self._turns[0]
            self._turns.rotate(-1)
            with self._changed:
                if (queue := self.queues.get(turn)) is not None:
                    queue.push(record, record[2])
                if self._starved:
                    self._starved = False
                    self._changed.notify()
            if turn == partition:
                count, room, served = count - 1, room - record[2], True
            if served and (not count or room <= 0 or time.monotonic() > deadline):
                return
        self._ended = True
