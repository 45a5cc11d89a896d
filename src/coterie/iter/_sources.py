"""In a worker: a shard's source, and each pipeline's position in it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from coterie.iter import _stages
from coterie.iter._metrics import SharedMetrics
from coterie.iter._stages import Stage


class ReadOptions(NamedTuple):
    """What a worker needs to know about the reading that it serves."""

    timeout: float = math.inf  # For a frozen worker before a repartition.
    token: str = ""  # The same for all shards that one gather reads.
    partitions: frozenset[int] = frozenset()  # The partitions among those.
    number: int = 0  # Before a repartition: how many passes came earlier.
    leased: bool = False  # The reader will say how many items it took, and the rest are kept.
    holder: str | None = None  # The reader's id, if it is one of Ray's workers.


class ShardSource:
    """What the stages read."""

    fresh = False
    """Whether each item is an object of its own, which nothing changes later."""

    def __init__(self) -> None:
        self._heads: dict[Hashable, Iterator[Any]] = {}

    def open(self, pipeline: Hashable, options: ReadOptions) -> tuple[Iterator[Any], bool]:
        """The items of a reading, and whether the next reading would continue them."""
        raise NotImplementedError

    def subject(self) -> Any:
        """The object that `for_shards` passes to its function."""
        return None

    def forget(self, pipeline: Hashable) -> None:
        self._heads.pop(pipeline, None)

    def read(
        self, pipeline: Hashable, stages: Sequence[Stage], options: ReadOptions
    ) -> tuple[Iterator[Any], bool]:
        """As `open`, but through `stages`."""
        stream, continues = self.open(pipeline, options)
        stages = [_stages.for_pass(stage, options.number) for stage in stages]
        shared, fresh = SharedMetrics(), self.fresh
        # What a stage has taken from a generator can't be made again. So the stages up to the last
        # that keeps items between its outputs are the head, which lasts as the generator does.
        cut = max((n + 1 for n, stage in enumerate(stages) if _stages.buffers(stage)), default=0)
        if continues and cut:
            head, fresh = _stages.in_worker(stages[:cut], stream, shared, fresh)
            stream, stages = self._resume(pipeline, head), stages[cut:]
        return _stages.in_worker(stages, stream, shared, fresh)[0], continues

    def _resume(self, pipeline: Hashable, new: Iterator[Any]) -> Iterator[Any]:
        while True:
            head, empty = self._heads.setdefault(pipeline, new), True
            for item in head:
                empty = False
                yield item
            if self._heads.get(pipeline) is head:
                del self._heads[pipeline]
            # An earlier reading may have stopped at the head's last item, without seeing its end.
            if head is new or not empty:
                return


class GivenSource(ShardSource):
    """An iterable, or a function that returns one."""

    def __init__(self, given: Any, repeat: bool) -> None:
        super().__init__()
        self._given, self._repeat = given, repeat
        self._latest: Any = None
        self._unclaimed = [self._begin()]
        self._positions: dict[Hashable, Iterable[Any]] = {}

    def open(self, pipeline: Hashable, options: ReadOptions) -> tuple[Iterator[Any], bool]:
        if pipeline not in self._positions:
            self._positions[pipeline] = self._unclaimed.pop() if self._unclaimed else self._begin()
        items = self._positions[pipeline]
        return iter(items), isinstance(items, Iterator)

    def forget(self, pipeline: Hashable) -> None:
        super().forget(pipeline)
        self._positions.pop(pipeline, None)

    def subject(self) -> Any:
        if callable(self._given) and inspect.isgenerator(self._latest):
            return self._given.__self__ if inspect.ismethod(self._given) else self._given
        return self._latest

    def _make(self) -> Any:
        self._latest = self._given() if callable(self._given) else self._given
        return self._latest

    def _begin(self) -> Any:
        return self._cycle(self._make()) if self._repeat else self._make()

    def _cycle(self, items: Any) -> Iterator[Any]:
        while True:
            if items is self._given and isinstance(items, Iterator):
                raise ValueError(
                    f"repeat=True can't read {items!r} twice. Pass a function that makes it."
                )
            empty = True
            for item in items:
                empty = False
                yield item
            if empty and not callable(self._given):
                return
            items = self._make()
