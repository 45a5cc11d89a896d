"""The ways to make a `ParallelIterator`. Each takes a snapshot of its data.

`engine` is "local" for processes on this host or "ray" for actors. None means actors if Ray is
initialised when the pipeline is first read.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from coterie._arrays import checks
from coterie.iter import _checks, _pickles
from coterie.iter._actors import Actor
from coterie.iter._parallel import ParallelIterator, pipeline
from coterie.iter._worker_set import ShardSpec

T = TypeVar("T")


def from_items(
    items: Iterable[T], num_shards: int = 2, repeat: bool = False, *, engine: str | None = None
) -> ParallelIterator[T]:
    """Deal the items of a list, or the rows of an array, to the shards in turn."""
    count = checks.count(num_shards, "num_shards")
    if not hasattr(items, "__len__"):
        raise TypeError(
            f"items must be a list, an array or the like, not {type(items).__name__}. "
            "For a stream, use from_iterators."
        )
    numpy = sys.modules.get("numpy")
    rows: Any = items if numpy is not None and isinstance(items, numpy.ndarray) else list(items)
    kind = type(rows[0]).__name__ if len(rows) else "None"
    name = f"from_items[{kind}, {len(rows)}, {_shape(count, repeat)}]"
    return _from((_quick_to_pickle(rows[i::count]) for i in range(count)), repeat, name, engine)


def from_range(
    n: int, num_shards: int = 2, repeat: bool = False, *, engine: str | None = None
) -> ParallelIterator[int]:
    """`range(n)` in blocks of `n // num_shards`. The last shard takes the rest."""
    count, n = checks.count(num_shards, "num_shards"), checks.count(n, "n", 0)
    edges = [*(i * (n // count) for i in range(count)), n]
    blocks = itertools.starmap(range, itertools.pairwise(edges))
    return _from(blocks, repeat, f"from_range[{n}, {_shape(count, repeat)}]", engine)


def from_iterators(
    generators: Iterable[Iterable[T] | Callable[[], Iterable[T]]],
    repeat: bool = False,
    name: str | None = None,
    *,
    engine: str | None = None,
) -> ParallelIterator[T]:
    """A shard for each iterable, or for each function that returns one in the shard's worker."""
    sources = list(generators)
    for index, source in enumerate(sources):
        if callable(source):
            continue
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"generators[{index}] must be an iterable or a function that returns one, "
                f"not {type(source).__name__}"
            )
        if repeat and isinstance(source, Iterator):
            raise ValueError(
                f"repeat=True can't read generators[{index}], a {type(source).__name__}, twice. "
                "Pass a function that makes it."
            )
    return _from(sources, repeat, name or f"from_iterators[{_shape(len(sources), repeat)}]", engine)


def from_actors(actors: Sequence[Any], name: str | None = None) -> ParallelIterator[Any]:
    """A shard for each Ray actor, whose class derives from `ParallelIteratorWorker`."""
    shards = []
    for index, actor in enumerate(actors):
        if not hasattr(getattr(actor, "_par_iter_serve", None), "remote"):
            raise TypeError(
                f"actors[{index}] must be a Ray actor whose class derives from "
                f"coterie.iter.ParallelIteratorWorker, not {actor!r}"
            )
        shards.append(ShardSpec(Actor(actor, batches=False)))
    return pipeline(shards, "ray", name or f"from_actors[shards={len(shards)}]")


def _quick_to_pickle(rows: Any) -> Any:
    if not isinstance(rows, list):
        return rows.copy()  # Once contiguous, an array pickles without a second copy.
    numpy = sys.modules.get("numpy")
    if numpy is None or not rows or any(type(row) is not numpy.ndarray for row in rows):
        return rows
    layouts = {(row.shape, row.dtype, row.flags.c_contiguous) for row in rows}
    shape, dtype, contiguous = layouts.pop()
    alike = not layouts and shape and contiguous and dtype.kind in "fiubc"
    # An array that is listed many times pickles once, and would not in a block.
    if alike and len(set(map(id, rows))) == len(rows):
        return _Block(numpy.array(rows, dtype))
    return rows


class _Block:
    """Unpickles as the list of an array's rows, ten times as fast as that list would."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._array,)


def _shape(shards: int, repeat: bool) -> str:
    return f"shards={shards}, repeat=True" if repeat else f"shards={shards}"


def _from(
    sources: Iterable[Any], repeat: bool, name: str, engine: str | None
) -> ParallelIterator[Any]:
    _checks.engine(engine)
    shards = []
    for index, source in enumerate(sources):
        label = getattr(source, "__qualname__", None) or f"a {type(source).__name__}"
        what = f"the source of shard {index} ({label}); pass a function that makes it instead"
        shards.append(ShardSpec(_pickles.dumps((source, bool(repeat)), what)))
    return pipeline(shards, engine, name)
