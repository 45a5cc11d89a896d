"""`ParallelIterator`: shards, and the stages that run on their workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from coterie._arrays import checks
from coterie.iter import _actors, _checks, _methods, _pickles, _stages
from coterie.iter._for_rank import ForRank
from coterie.iter._local import LocalIterator
from coterie.iter._methods import Method
from coterie.iter._nodes import Gather
from coterie.iter._readers import Prefetch
from coterie.iter._worker_set import Partition, ShardSpec, WorkerSet

if TYPE_CHECKING:
    from coterie._group import Group

T = TypeVar("T")
U = TypeVar("U")


class ParallelIterator(Generic[T]):
    """An immutable description of sharded work, made by `from_items` and its like.

    Its workers start when it is first read, and stay for later readings until it is closed, or
    dropped together with its iterators. A pipeline derived from it has workers of its own.
    """

    __module__ = "coterie.iter"

    def __init__(self, worker_set: WorkerSet, name: str) -> None:
        self._worker_set = worker_set
        self._shards = tuple(worker_set.shards.values())
        self.name = name

    def __repr__(self) -> str:
        return f"ParallelIterator[{self.name}]"

    def __iter__(self) -> NoReturn:
        raise TypeError("to iterate over a ParallelIterator, use gather_sync() or gather_async()")

    def __reduce__(self) -> tuple[Any, ...]:
        lend = _actors.ray_is_pickling()
        worker_set = self._worker_set.portable(range(len(self._shards)), lend)
        return _restore, (_pickles.dump_iterator(worker_set, repr(self), lend), self.name)

    def close(self) -> None:
        """Stop the workers, even those being read. A later reading starts from the beginning."""
        self._worker_set.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def transform(self, fn: Callable[[Iterator[T]], Iterable[U]]) -> ParallelIterator[U]:
        """The items of `fn(items)`, for each shard."""
        return self._then(_methods.transform(fn))

    def for_each(
        self,
        fn: Callable[[T], U],
        max_concurrency: int = 1,
        resources: Mapping[str, Any] | None = None,
    ) -> ParallelIterator[U]:
        """`fn(item)` for each item.

        With `max_concurrency` above 1, or 0 for no limit, that many calls run at once in each shard
        and their results come as they finish. On Ray they are tasks with `resources` as their
        options, such as `{"num_cpus": 0.5}`. Otherwise they are threads.
        """
        return self._then(_methods.for_each(fn, max_concurrency, resources))

    def filter(self, fn: Callable[[T], object]) -> ParallelIterator[T]:
        """The items for which `fn` is true."""
        return self._then(_methods.keep(fn))

    def batch(self, n: int) -> ParallelIterator[list[T]]:
        """Lists of `n` items of one shard. Each shard's last may be shorter."""
        return self._then(_methods.batch(n))

    def flatten(self) -> ParallelIterator[Any]:
        """The items of each item."""
        return self._then(_methods.flatten())

    def combine(self, fn: Callable[[T], Iterable[U]]) -> ParallelIterator[U]:
        """`for_each`, then `flatten`."""
        return self._then(_methods.combine(fn))

    def local_shuffle(
        self, shuffle_buffer_size: int, seed: int | None = None
    ) -> ParallelIterator[T]:
        """Shuffle within each shard. Shard 0 uses `seed`, and the others seeds made from it."""
        size = checks.count(shuffle_buffer_size, "shuffle_buffer_size")
        first = _checks.seed(seed)
        shards = []
        for index, (source, stages) in enumerate(self._shards):
            own = f"{first}/{index}" if index and first is not None else first
            shards.append(ShardSpec(source, (*stages, (_stages.shuffle, size, own))))
        name = f"{self.name}.local_shuffle(shuffle_buffer_size={size}, seed={seed})"
        return pipeline(shards, self._worker_set.engine, name)

    def repartition(self, num_partitions: int, batch_ms: float = 0) -> ParallelIterator[T]:
        """New shards. Item k of each present shard goes to shard k mod `num_partitions`."""
        count = checks.count(num_partitions, "num_partitions")
        ahead = _prefetch(batch_ms, 1)
        shards = [
            ShardSpec(Partition(self._shards, number, count, ahead)) for number in range(count)
        ]
        name = f"{self.name}.repartition[num_partitions={count}]"
        return pipeline(shards, self._worker_set.engine, name)

    def union(self, other: ParallelIterator[T]) -> ParallelIterator[T]:
        """This pipeline's shards, then those of `other`."""
        if not isinstance(other, ParallelIterator):
            raise TypeError(f"other must be a ParallelIterator, not {type(other).__name__}")
        engines = {self._worker_set.engine, other._worker_set.engine} - {None}
        if len(engines) > 1:
            raise ValueError("these pipelines have different engines. Gather each, then union.")
        branches = [s.branch for s, _ in self._shards if isinstance(s, Partition)]
        offset = max(branches, default=-1) + 1
        theirs = [
            ShardSpec(
                s._replace(branch=s.branch + offset) if isinstance(s, Partition) else s, stages
            )
            for s, stages in other._shards
        ]
        name = f"ParallelUnion[{self}, {other}]"
        return pipeline([*self._shards, *theirs], next(iter(engines), None), name)

    def select_shards(self, shards_to_keep: Sequence[int]) -> ParallelIterator[T]:
        """Only these shards, in their present order."""
        kept = [self._index(index) for index in shards_to_keep]
        if not kept or len(set(kept)) < len(kept):
            raise ValueError(f"select at least one shard, and each only once, not {kept}")
        name = f"{self}.select_shards({len(kept)} total)"
        return pipeline([self._shards[i] for i in sorted(kept)], self._worker_set.engine, name)

    def num_shards(self) -> int:
        return len(self._shards)

    def gather_sync(self, *, prefetch: int = 0) -> LocalIterator[T]:
        """An item from each shard in turn, until all have ended.

        No shard starts on a round before the consumer has finished with the last, unless
        `prefetch` lets it make that many items ahead.
        """
        ahead = Prefetch(checks.count(prefetch, "prefetch", 0))
        return self._gather(ahead, "turns", "gather_sync")

    def batch_across_shards(self, *, prefetch: int = 0) -> LocalIterator[list[T]]:
        """The rounds of `gather_sync`, each as a list."""
        ahead = Prefetch(checks.count(prefetch, "prefetch", 0))
        return self._gather(ahead, "rounds", "batch_across_shards")

    def gather_async(self, batch_ms: float = 0, num_async: int = 1) -> LocalIterator[T]:
        """Items as they arrive, each shard's in order.

        Batches adapt by themselves. `batch_ms` sets how long one fills, and `num_async` raises how
        many are asked for ahead.
        """
        return self._gather(_prefetch(batch_ms, num_async), "arrival", "gather_async")

    def get_shard(
        self, shard_index: int, batch_ms: float = 0, num_async: int = 1
    ) -> LocalIterator[T]:
        """One shard's items. The options are those of `gather_async`."""
        index = self._index(shard_index)
        node = Gather(self._worker_set, [index], _prefetch(batch_ms, num_async), "arrival")
        return LocalIterator(node, name=f"{self.name}.shard[{index}]")

    def shards(self) -> list[LocalIterator[T]]:
        """`get_shard` of each shard."""
        return [self.get_shard(index) for index in range(len(self._shards))]

    def for_rank(self, group: Group, uneven: str = "stop") -> LocalIterator[T]:
        """This rank's shards (`rank`, `rank + size`...), ending on all ranks at the same item.

        With "stop" that is when the first rank runs out. With "pad" it is when the last does, and
        the others repeat items. Reading an item is a collective call on `group`.
        """
        from coterie._group import Group

        if not isinstance(group, Group):
            raise TypeError(f"group must be a coterie.Group, not {type(group).__name__}")
        if uneven not in ("stop", "pad"):
            raise ValueError(f"uneven must be 'stop' or 'pad', not {uneven!r}")
        if (count := len(self._shards)) < group.size:
            raise ValueError(
                f"{group.size} ranks need a shard each, and this pipeline has {count}. "
                f"Make it with num_shards={group.size}."
            )
        name = f"{self}.for_rank({group.rank} of {group.size}, uneven={uneven!r})"
        return LocalIterator(ForRank(self._worker_set, group, uneven == "pad"), name=name)

    def take(self, n: int) -> list[T]:
        """The first `n` items of a new `gather_sync`."""
        return self.gather_sync().take(n)

    def show(self, n: int = 20) -> None:
        """Print the first `n` items of a new `gather_sync`."""
        self.gather_sync().show(n)

    def _then(self, method: Method) -> ParallelIterator[Any]:
        if method.fn is not None:
            _checks.portable_function(method.name, method.fn)
        shards = [ShardSpec(source, earlier + method.stages) for source, earlier in self._shards]
        return pipeline(shards, self._worker_set.engine, f"{self.name}{method}")

    def _gather(self, ahead: Prefetch, order: str, call: str) -> LocalIterator[Any]:
        node = Gather(self._worker_set, range(len(self._shards)), ahead, order)
        return LocalIterator(node, name=f"{self}.{call}()")

    def _index(self, index: int) -> int:
        if (index := checks.count(index, "a shard's index", 0)) >= len(self._shards):
            raise ValueError(f"there is no shard {index} among {len(self._shards)}")
        return index


def pipeline(shards: Iterable[ShardSpec], engine: str | None, name: str) -> ParallelIterator[Any]:
    return ParallelIterator(WorkerSet(dict(enumerate(shards)), engine), name)


def _prefetch(batch_ms: float, num_async: int) -> Prefetch:
    seconds = _checks.amount("batch_ms", batch_ms) / 1000
    return Prefetch(None, seconds, checks.count(num_async, "num_async"))


def _restore(pickled: _pickles.Pickled, name: str) -> ParallelIterator[Any]:
    return ParallelIterator(pickled.load(), name)
