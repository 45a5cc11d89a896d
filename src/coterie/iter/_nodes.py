"""What a `LocalIterator` describes: a tree of nodes, each of which can open a stream."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from coterie.iter import _parcels, _stages
from coterie.iter._feeds import Feed, Pace, as_they_arrive, in_rounds
from coterie.iter._metrics import SharedMetrics
from coterie.iter._session import Session, Worker
from coterie.iter._stages import Stage, Stream
from coterie.iter._waiting import Wait, Yielding

_GREEDY_TURN = 100  # The most that an input of weight "*" gives in one turn.


class Reading:
    """One pass over a tree. Dropping it hands its feeds back to their pipelines."""

    def __init__(self, node: Node) -> None:
        self._feeds: list[Feed] = []
        try:
            self.stream = node.open(self._feeds, object())
        except BaseException:
            self.release()  # The traceback would put off `__del__`.
            raise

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
        first = len(feeds)
        self._session.open(self._indices, feeds)
        ours = feeds[first:]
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
                elif patient and not any(isinstance(cause, Yielding) for cause in item.causes):
                    yield item
                elif not item.look():
                    waits.append(item)
                    break
        if idle:
            yield Wait(cause for wait in waits for cause in wait.causes)
