"""`for_rank`: before each item the ranks tell each other whether they have one."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from coterie._errors import CoterieError, name_ranks
from coterie.iter import _exchange
from coterie.iter._errors import ShardError
from coterie.iter._exchange import Exchange, RankShards
from coterie.iter._metrics import SharedMetrics
from coterie.iter._nodes import Node, Resource
from coterie.iter._readers import Prefetch, Reader, in_rounds
from coterie.iter._snapshots import snapshot
from coterie.iter._stages import Stream
from coterie.iter._waiting import Wait, Yielding
from coterie.iter._worker_set import Partition, Worker, WorkerSet

if TYPE_CHECKING:
    from coterie._group import Group

_EMPTY, _ENDED, _ITEM, _FAILED, _STARVED = range(5)
_SHORT = 8  # Added to a state if one of the rank's partitions has no inputs in store.
_REPEATED = 8  # Padding goes round this many of a rank's last items.
_NOTHING = object()
_PAUSE = Wait([Yielding(bool)], firm=True)  # It is over at once, and lets Ctrl-C in.


class ForRank(Node):
    fresh = True

    def __init__(self, worker_set: WorkerSet, group: Group, pad: bool) -> None:
        self.shared = SharedMetrics()
        self._worker_set, self._group, self._pad = worker_set, group, pad
        self._ours = range(group.rank, len(worker_set.shards), group.size)
        self._share: RankShards | None = None
        shards = list(worker_set.shards.values())
        if group.size > 1 and any(isinstance(shard.source, Partition) for shard in shards):
            share = RankShards(shards, worker_set.engine, group.rank, group.size)
            self._share = worker_set.parts.setdefault((group.rank, group.size), share)

    def roots(self) -> Iterator[tuple[int, Worker]]:
        return self._share.roots() if self._share else self._worker_set.roots(self._ours)

    def stop(self) -> None:
        if self._share:
            self._share.stop()
        else:
            self._worker_set.stop(self._ours)

    def open(self, held: list[Resource], scope: object) -> Stream:
        group, pad = self._group, self._pad
        recent: collections.deque[Any] = collections.deque(maxlen=_REPEATED)
        readers, exchanges = self._connect(held)
        all_exchanges = [each for exchange in exchanges for each in exchange.tree()]
        items = in_rounds(readers, Prefetch(), self.shared, flat=True)
        state, item = _STARVED, _NOTHING
        while True:
            error = None
            try:
                if state == _STARVED:
                    item = next(items, _NOTHING)
                    while type(item) is Wait and not any(reader.is_starved() for reader in readers):
                        yield Wait(item.causes, firm=True)
                        item = next(items, _NOTHING)
                    if type(item) is not Wait:
                        state = _ITEM if item is not _NOTHING else _ENDED if recent else _EMPTY
            except Exception as caught:
                state, error = _FAILED, caught
            states = self._gather(
                state + _SHORT * any(map(Exchange.is_short, all_exchanges)), error
            )
            if max(states) >= _SHORT:
                states = [each % _SHORT for each in states]
                _exchange.run(all_exchanges, group, waiting=_STARVED in states)
            if _STARVED in states:
                yield _PAUSE
                continue
            if _ITEM not in states or (not pad and min(states) != _ITEM):
                break
            if _EMPTY in states:  # Such a rank has nothing of its own to repeat.
                root = states.index(_ITEM)
                lent = group.broadcast_object(item if group.rank == root else None, root=root)
                if state == _EMPTY:
                    recent.append(lent)
            if state != _ITEM:
                item = recent.popleft()
            if pad:
                recent.append(snapshot(item))  # The reader may change the one that it gets.
            state = _STARVED
            yield item
        for reader in readers:
            if state == _ITEM and reader.conn.handle is self.shared.metrics.current_actor:
                reader.items.appendleft(item)  # A generator's next reading begins with it.
                break
        for exchange in exchanges:
            exchange.was_read = True

    def _connect(self, held: list[Resource]) -> tuple[list[Reader], list[Exchange]]:
        """Start this rank's workers. If any rank can't, all raise."""
        share, timeout = self._share, self._group._timeout
        resumed = share.agree(self._group) if share else []
        try:
            if share:
                opened = share.open(held, timeout, resumed)
            else:
                opened = self._worker_set.open(self._ours, held, timeout), []
        except Exception as error:
            self._gather(_FAILED, error)
            raise
        self._gather(_ITEM, None)
        return opened

    def _gather(self, state: int, error: Exception | None) -> list[int]:
        """The states of all ranks, unless one has failed."""
        try:
            states: list[int] = self._group.all_gather(state).tolist()
        except CoterieError:
            if error is None:
                raise
            # While this rank waited for a frozen worker, the others gave up waiting for it.
            raise error from error.__cause__
        if _FAILED in states or _FAILED + _SHORT in states:
            raise _shared_error(self._group, [each % _SHORT for each in states], error)
        return states


def _shared_error(group: Group, states: list[int], error: Exception | None) -> Exception:
    failed = [rank for rank, state in enumerate(states) if state == _FAILED]
    facts = str(error), getattr(error, "shard", failed[0]), getattr(error, "traceback", "")
    words, shard, trace = group.broadcast_object(facts, root=failed[0])
    if error is not None:
        return error
    return ShardError(f"the data of {name_ranks(failed)} failed: {words}", shard, trace)
