"""What a `LocalIterator` describes: a tree of nodes, each of which can open a stream."""

from __future__ import annotations

import collections
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from coterie.iter import _pickles, _stages
from coterie.iter._interrupts import Guard
from coterie.iter._metrics import SharedMetrics
from coterie.iter._readers import Prefetch, as_they_arrive, in_rounds
from coterie.iter._snapshots import private
from coterie.iter._stages import Stage, Stream
from coterie.iter._waiting import Wait, Yielding
from coterie.iter._worker_set import Worker, WorkerSet

_GREEDY_TURN = 100  # The most that an input of weight "*" gives in one turn.


class Resource(Protocol):
    """A resource that a reading holds until it ends, such as a shard's reader."""

    def release(self) -> None: ...


class Reading:
    """One pass over a tree, whose items share no memory. Dropping it releases what it holds."""

    def __init__(self, node: Node) -> None:
        self._held: list[Resource] = []
        self._unread: collections.deque[Any] = collections.deque()
        try:
            self._held.append(Guard())
            stream = node.open(self._held, object())
            self.stream = self._rest = stream if node.fresh else private(stream, local=True)
        except BaseException:
            self.release()  # The traceback would put off `__del__`.
            raise

    def put_back(self, items: list[Any]) -> Stream:
        """Have `stream`, which this returns, give these items first."""
        self._unread.extendleft(reversed(items))
        self.stream = _after(self._unread, self._rest)
        return self.stream

    def release(self) -> None:
        while self._held:
            self._held.pop().release()

    __del__ = release


def _after(first: collections.deque[Any], rest: Stream) -> Stream:
    while first:
        yield first.popleft()
    # `yield from` would close `rest` when this generator is replaced.
    for item in rest:  # noqa: UP028
        yield item


class Node:
    inputs: Sequence[Node] = ()
    shared: SharedMetrics
    fresh = False
    """Whether each item is an object of its own, which nothing but its reader changes."""

    def open(self, held: list[Resource], scope: object) -> Stream:
        """Readers join `held` as they open. Streams of one `scope` can give way to each other."""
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

    def open(self, held: list[Resource], scope: object) -> Stream:
        return iter(self._make(self._timeout))


class Gather(Node):
    """Items from shards, in the `order` "arrival", "turns", or "rounds" for a list of each turn."""

    fresh = True

    def __init__(
        self, worker_set: WorkerSet, indices: Iterable[int], prefetch: Prefetch, order: str
    ) -> None:
        self._worker_set, self._indices = worker_set, list(indices)
        self._prefetch, self._order = prefetch, order
        self.shared = SharedMetrics()

    def open(self, held: list[Resource], scope: object) -> Stream:
        ours = self._worker_set.open(self._indices, held)
        if self._order == "arrival":
            return as_they_arrive(ours, self._prefetch, self.shared)
        return in_rounds(ours, self._prefetch, self.shared, flat=self._order == "turns")

    def roots(self) -> Iterator[tuple[int, Worker]]:
        return self._worker_set.roots(self._indices)

    def stop(self) -> None:
        self._worker_set.stop(self._indices)

    def __getstate__(self) -> dict[str, Any]:
        portable = self._worker_set.portable(self._indices, _pickles.lending.get())
        return vars(self) | {"_worker_set": portable}


class Staged(Node):
    def __init__(self, node: Node, stage: Stage) -> None:
        self.inputs, self._stage, self.shared = [node], stage, node.shared
        self.fresh = _stages.is_fresh_after(stage, node.fresh)

    def open(self, held: list[Resource], scope: object) -> Stream:
        if self._stage[0] is _stages.transform:  # The caller's loop can't be made to give way.
            scope = object()
        (node,) = self.inputs
        stream = node.open(held, scope)
        return _stages.apply(self._stage, stream, self.shared, node.fresh, local=True)


class Union(Node):
    """`turns` has each input's weight, and whether the union waits for it."""

    def __init__(self, inputs: Sequence[Node], turns: Sequence[tuple[Any, bool]]) -> None:
        self.inputs, self._turns = inputs, turns
        self.fresh = all(node.fresh for node in inputs)
        self.shared = SharedMetrics([node.shared for node in inputs])

    def open(self, held: list[Resource], scope: object) -> Stream:
        pairs = zip(self.inputs, self._turns, strict=True)
        return _take_turns([(node.open(held, scope), *turn) for node, turn in pairs if turn[0]])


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
                elif item.firm or (patient and not any(type(c) is Yielding for c in item.causes)):
                    yield item
                elif not item.look():
                    waits.append(item)
                    break
        if idle:
            yield Wait(cause for wait in waits for cause in wait.causes)
