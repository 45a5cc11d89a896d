"""What a `LocalIterator` describes: a tree of nodes, each of which can open a stream."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from coterie._errors import ClosedError
from coterie.iter import _parcels, _stages
from coterie.iter._feeds import Feed, Pace, as_they_arrive, in_rounds
from coterie.iter._metrics import SharedMetrics
from coterie.iter._session import Session, Worker
from coterie.iter._spill import SpillQueue, footprint
from coterie.iter._stages import Stage, Stream
from coterie.iter._waiting import Wait, Waitable

_GREEDY_TURN = 100  # The most that an input of weight "*" gives in one turn.


class Reading:
    """One pass over a tree. Dropping it hands its feeds back to their pipelines."""

    def __init__(self, node: Node) -> None:
        self._feeds: list[Feed] = []
        self.stream = node.open(self._feeds, object())

    def release(self) -> None:
        while self._feeds:
            self._feeds.pop().released = True

    __del__ = release


class Node:
    inputs: Sequence[Node] = ()
    shared: SharedMetrics

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        """Feeds join `feeds` as they open. Streams of one `scope` can give way to each other."""
        raise NotImplementedError

    def roots(self) -> Iterator[tuple[int, Worker]]:
        for node in self.inputs:
            yield from node.roots()

    def stop(self) -> None:
        """Stop the workers that no one else reads."""
        for node in self.inputs:
            node.stop()


class Given(Node):
    """Items from a function in this process."""

    def __init__(self, make: Callable[[Any], Iterable[Any]], timeout: Any, shared: Any) -> None:
        self._make, self._timeout, self.shared = make, timeout, shared

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        return iter(self._make(self._timeout))


class Gather(Node):
    """Items from shards, in the `order` "arrival", "turns", or "rounds" for a list of each turn."""

    def __init__(self, session: Session, indices: Iterable[int], pace: Pace, order: str) -> None:
        self._session, self._indices = session, list(indices)
        self._pace, self._order = pace, order
        self.shared = SharedMetrics()

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        ours = []
        for feed in self._session.feeds(self._indices):
            ours.append(feed)
            feeds.append(feed)
        if self._order == "arrival":
            return as_they_arrive(ours, self._pace, self.shared)
        return in_rounds(ours, self._pace, self.shared, flat=self._order == "turns")

    def roots(self) -> Iterator[tuple[int, Worker]]:
        return self._session.roots(self._indices)

    def stop(self) -> None:
        self._session.stop(self._indices)

    def __getstate__(self) -> dict[str, Any]:
        portable = self._session.portable(self._indices, _parcels.lending.get())
        return vars(self) | {"_session": portable}


class Staged(Node):
    def __init__(self, node: Node, stage: Stage) -> None:
        self.inputs, self._stage, self.shared = [node], stage, node.shared

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        if self._stage[0] is _stages.transform:  # The caller's loop can't be made to give way.
            scope = object()
        return _stages.apply(self._stage, self.inputs[0].open(feeds, scope), self.shared)


class Union(Node):
    """`turns` has each input's weight, and whether the union waits for it."""

    def __init__(self, inputs: Sequence[Node], turns: Sequence[tuple[Any, bool]]) -> None:
        self.inputs, self._turns = inputs, turns
        self.shared = SharedMetrics([node.shared for node in inputs])

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        pairs = zip(self.inputs, self._turns, strict=True)
        return _take_turns([(node.open(feeds, scope), *turn) for node, turn in pairs if turn[0]])


def _take_turns(inputs: list[tuple[Stream, Any, bool]]) -> Stream:
    while inputs:
        waits: list[Wait] = []
        idle = True
        for entry in inputs[:]:
            stream, weight, patient = entry
            turn = _GREEDY_TURN if weight == "*" else int(weight) + (random.random() < weight % 1)
            idle = idle and turn > 0
            while turn:
                try:
                    item = next(stream)
                except StopIteration:
                    inputs.remove(entry)
                    idle = False
                    break
                if type(item) is not Wait:
                    turn, idle = turn - 1, False
                    yield item
                elif all(isinstance(cause, _Ahead) for cause in item.causes):
                    waits.append(item)
                    break
                elif patient:
                    yield item
                elif not item.look():
                    waits.append(item)
                    break
        if idle:
            yield Wait(cause for wait in waits for cause in wait.causes)


class Tee:
    """One reading, queued for each copy that still exists."""

    def __init__(self, node: Node, reading: Reading | None = None) -> None:
        self.node, self.reading = node, reading
        self.copies: weakref.WeakSet[Copy] = weakref.WeakSet()
        self.error: BaseException | None = None

    def advance(self) -> Wait | bool:
        """Queue the next item. False means that there is none."""
        if self.error is not None:
            raise self.error
        self.reading = self.reading or Reading(self.node)
        try:
            item = next(self.reading.stream)
        except StopIteration:
            self.reading.release()
            return False
        except BaseException as error:
            self.error = error
            self.reading.release()
            raise
        if type(item) is Wait:
            return item
        size = footprint(item)
        for copy in self.copies:
            copy.queue.push(item, size)
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reading is not None:
            raise TypeError("another copy from the same duplicate() has been read")
        return Tee, (self.node,)


class Copy(Node):
    def __init__(self, tee: Tee) -> None:
        self._tee, self.inputs, self.shared = tee, [tee.node], tee.node.shared
        self.queue = SpillQueue()
        self.scope: object = None
        tee.copies.add(self)

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        if self not in self._tee.copies:
            raise ClosedError("this copy from duplicate() is closed")
        self.scope = scope
        return self._read()

    def ahead(self) -> bool:
        """Whether a copy in the same union has more left to read."""
        mine = len(self.queue)
        return any(c.scope is self.scope and len(c.queue) > mine for c in self._tee.copies)

    def ready(self) -> bool:
        return bool(self.queue)

    def signals(self) -> list[Any]:
        return []

    def stop(self) -> None:
        tee = self._tee
        tee.copies.discard(self)
        self.queue = SpillQueue()
        if not tee.copies or tee.error is not None:
            if tee.reading is not None:
                tee.reading.release()
            tee.node.stop()

    def _read(self) -> Stream:
        while True:
            if self.ahead():
                yield Wait([_Ahead(self)])
            elif self.queue:
                yield self.queue.pop()
            elif isinstance(outcome := self._tee.advance(), Wait):
                causes: list[Waitable] = [*outcome.causes, self]
                yield Wait(causes)
            elif not outcome:
                return

    def __reduce__(self) -> tuple[Any, ...]:
        return Copy, (self._tee,)


class _Ahead:
    """Why a copy gives up its turn."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy

    def ready(self) -> bool:
        return not self._copy.ahead()

    def signals(self) -> list[Any]:
        return []
