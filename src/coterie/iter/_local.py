"""`LocalIterator`: the consumer's side of a pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from coterie._arrays import checks
from coterie._errors import ClosedError
from coterie.iter import _actors, _checks, _interrupts, _methods, _metrics, _pickles, _stages
from coterie.iter._copies import Copy, Tee
from coterie.iter._errors import ShardError, is_frozen
from coterie.iter._interrupts import pending
from coterie.iter._methods import Method
from coterie.iter._nodes import Given, Node, Reading, Staged, Union
from coterie.iter._readers import ShardCall
from coterie.iter._waiting import Wait

T = TypeVar("T")
U = TypeVar("U")

_END: Any = object()


class LocalIterator(Generic[T]):
    """A single pass over gathered items. Its own stages run in the process that reads it.

    Deriving an iterator leaves this one as it is. Nothing runs before the first item is asked for,
    and until then it pickles.
    """

    __module__ = "coterie.iter"

    def __init__(
        self,
        base_iterator: Callable[[Any], Iterable[T]] | Node,
        shared_metrics: Any = None,
        local_transforms: Sequence[Callable[[Any], Any]] | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> None:
        """Made by the gathers. Called directly, it reads `base_iterator(timeout)`."""
        if isinstance(base_iterator, Node):
            self._node = base_iterator
        else:
            _checks.function("LocalIterator", base_iterator)
            self._node = Given(base_iterator, timeout, shared_metrics or _metrics.SharedMetrics())
        for fn in local_transforms or ():
            self._node = Staged(self._node, (_stages.transform, fn))
        self.name = name or "unknown"
        self._reading: Reading | None = None
        self._stream: Iterator[Any] | None = None
        self._ending: ShardError | str | None = None

    @staticmethod
    def get_metrics() -> _metrics.Metrics:
        """Inside a stage: the `counters`, `timers`, `info` and `current_actor` of its gather."""
        metrics: _metrics.Metrics | None = getattr(_metrics.current, "metrics", None)
        if metrics is None:
            raise ValueError("get_metrics() works only inside the functions of an iterator")
        return metrics

    @property
    def shared_metrics(self) -> _metrics.SharedMetrics:
        """Its `get()` gives the metrics from outside a stage."""
        return self._node.shared

    def __repr__(self) -> str:
        return f"LocalIterator[{self.name}]"

    def __iter__(self) -> Self:
        return self

    @_interrupts.guarded
    def __next__(self) -> T:
        while True:
            try:
                item = next(self._stream or self._open(), _END)
            except BaseException as error:
                self._stop_for(error)
                _interrupts.deliver()
                raise
            if type(item) is Wait:
                try:  # The stream is paused here, so an exception costs it nothing.
                    item.block()
                finally:
                    _interrupts.deliver()
            elif item is _END:
                if self._reading is not None:
                    self._reading.release()
                _interrupts.deliver()
                raise StopIteration
            elif not pending:
                return item  # type: ignore[no-any-return]
            else:
                self._put_back([item])
                if not _interrupts.deliver():  # It is for another thread, or an outer reading.
                    return next(self._stream or self._open())  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop the workers, except those that another iterator is reading."""
        self._end("is closed")
        self._node.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reading is not None or self._ending is not None:
            raise TypeError(f"{self} has been read or closed. It pickles only until first use.")
        pickled = _pickles.dump_iterator(self._node, repr(self), _actors.ray_is_pickling())
        return _restore, (pickled, self.name)

    def transform(self, fn: Callable[[Iterator[T]], Iterable[U]]) -> LocalIterator[U]:
        """The items of `fn(items)`."""
        return self._then(_methods.transform(fn))

    def for_each(
        self,
        fn: Callable[[T], U],
        max_concurrency: int = 1,
        resources: Mapping[str, Any] | None = None,
    ) -> LocalIterator[U]:
        """`fn(item)` for each item. The options are those of `ParallelIterator.for_each`."""
        return self._then(_methods.for_each(fn, max_concurrency, resources))

    def filter(self, fn: Callable[[T], object]) -> LocalIterator[T]:
        """The items for which `fn` is true."""
        return self._then(_methods.keep(fn))

    def batch(self, n: int) -> LocalIterator[list[T]]:
        """Lists of `n` items. The last may be shorter."""
        return self._then(_methods.batch(n))

    def flatten(self) -> LocalIterator[Any]:
        """The items of each item."""
        return self._then(_methods.flatten())

    def combine(self, fn: Callable[[T], Iterable[U]]) -> LocalIterator[U]:
        """`for_each`, then `flatten`."""
        return self._then(_methods.combine(fn))

    def shuffle(self, shuffle_buffer_size: int, seed: int | None = None) -> LocalIterator[T]:
        """Draw each item at random from a buffer of the next `shuffle_buffer_size`."""
        size = checks.count(shuffle_buffer_size, "shuffle_buffer_size")
        stage = _stages.shuffle, size, _checks.seed(seed)
        shown = f"shuffle_buffer_size={size}, seed={seed}"
        return self._then(Method("shuffle", (stage,), shown=shown))

    def zip_with_source_actor(self) -> LocalIterator[tuple[Any, T]]:
        """Pairs of a hashable handle of the item's worker, and the item."""
        return self._then(Method("zip_with_source_actor", ((_stages.with_source,),)))

    def take(self, n: int) -> list[T]:
        """The next `n` items, or as many as are left."""
        items: list[T] = []
        try:
            items.extend(itertools.islice(self, checks.count(n, "n", 0)))
        except BaseException:
            self._put_back(items)
            raise
        return items

    def show(self, n: int = 20) -> None:
        """Print the next `n` items."""
        for item in itertools.islice(self, checks.count(n, "n", 0)):
            print(item)

    @_interrupts.guarded
    def for_shards(self, fn: Callable[[Any], U]) -> list[U]:
        """Run `fn` on each shard's source object, between items, and return the results.

        Items made afterwards see its effect. Those that were read ahead don't.
        """
        guard = _interrupts.Guard()
        try:
            pickled = _checks.portable_function("for_shards", fn)
            self._check_open()
            workers = {worker: shard for shard, worker in self._node.roots()}
            results = []
            for call in [
                ShardCall(worker.conn, shard, pickled) for worker, shard in workers.items()
            ]:
                while not call.ready():
                    Wait([call]).block()
                    _interrupts.deliver()
                results.append(call.result())
            return results
        finally:
            guard.release()
            _interrupts.deliver()

    def duplicate(self, n: int) -> list[LocalIterator[T]]:
        """`n` iterators that each give the remaining items. What one has yet to read is queued."""
        checks.count(n, "the number of copies", 2)
        self._check_open()
        tee = Tee(self._node, self._reading)
        return [LocalIterator(Copy(tee), name=f"{self.name}.duplicate[{i}]") for i in range(n)]

    def union(
        self,
        *others: LocalIterator[T],
        deterministic: bool = False,
        round_robin_weights: Sequence[float | str] | None = None,
    ) -> LocalIterator[T]:
        """Visit the iterators in turn, skipping those not ready unless `deterministic`.

        A weight is how many items a turn waits for, on average. "*" takes those that are ready.
        """
        for other in others:
            if not isinstance(other, LocalIterator):
                raise ValueError(f"union takes LocalIterators, not {type(other).__name__}")
        nodes = [each._node for each in (self, *others)]
        turns: list[tuple[Any, bool]] = [(1, deterministic)] * len(nodes)
        if round_robin_weights:
            if len(round_robin_weights) != len(nodes):
                raise ValueError(
                    f"round_robin_weights has {len(round_robin_weights)} weights "
                    f"for {len(nodes)} iterators"
                )
            turns = [
                ("*", False) if w == "*" else (_checks.amount("a weight other than '*'", w), True)
                for w in round_robin_weights
            ]
        name = f"LocalUnion[{self}, {', '.join(map(str, others))}]"
        return LocalIterator(Union(nodes, turns), name=name)

    def _then(self, method: Method) -> LocalIterator[Any]:
        node = self._node
        for stage in method.stages:
            node = Staged(node, stage)
        return LocalIterator(node, name=f"{self.name}{method}")

    def _check_open(self) -> None:
        if isinstance(self._ending, str):
            raise ClosedError(f"{self} {self._ending}")
        if self._ending is not None:
            raise self._ending

    def _open(self) -> Iterator[Any]:
        self._check_open()
        self._reading = Reading(self._node)
        self._stream = self._reading.stream
        return self._stream

    def _put_back(self, items: list[Any]) -> None:
        if self._reading is not None and items:
            self._stream = self._reading.put_back(items)

    def _stop_for(self, error: BaseException) -> None:
        """A generator that raised looks finished, and this must not."""
        interrupted = isinstance(error, KeyboardInterrupt)
        if self._ending is None and not (interrupted and self._reading is None):
            self._end(error if isinstance(error, ShardError) else f"was stopped by {error!r}")
            failed = isinstance(error, ShardError) and not is_frozen(error)
            if interrupted or failed:
                self._node.stop()

    def _end(self, ending: ShardError | str) -> None:
        self._ending = ending
        if self._reading is not None:
            self._reading.release()
        self._reading = self._stream = None


def _restore(pickled: _pickles.Pickled, name: str) -> LocalIterator[Any]:
    return LocalIterator(pickled.load(), name=name)
