"""The stages of a pipeline, which are the same in a worker and in the consumer.

Each maps a stream to a stream. They are generators, not `map` and `filter`, so that a stray
StopIteration from the caller's function is an error and not the end of the data.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from coterie.iter._concurrency import concurrently
from coterie.iter._metrics import SharedMetrics, current
from coterie.iter._snapshots import private
from coterie.iter._waiting import Wait, blocking

Stream = Iterator[Any]
Stage = tuple[Any, ...]
"""One of the functions below, and its arguments after the first two."""


class PassSeed(str):
    """A seed that copies of a pipeline share, and that gives another order in each pass."""


def apply(
    stage: Stage, stream: Stream, shared: SharedMetrics, fresh: bool, *, local: bool
) -> Stream:
    """`fresh` says that each input is an object of its own, which its maker never changes."""
    if not fresh and (stage[0] in (batch, shuffle, transform) or _is_concurrent(stage)):
        stream = private(stream, local=local)  # These ask for an item while they hold the last.
    result: Stream = stage[0](stream, shared, *stage[1:])
    return result


def is_fresh_after(stage: Stage, fresh: bool) -> bool:
    return fresh if stage[0] in (keep, with_source) else stage[0] in (batch, shuffle)


def in_worker(
    stages: Sequence[Stage], stream: Stream, shared: SharedMetrics, fresh: bool
) -> tuple[Stream, bool]:
    """`stream` after `stages`, with no waits in it, and whether its items are fresh."""
    for stage in stages:
        stream = apply(stage, stream, shared, fresh, local=False)
        fresh = is_fresh_after(stage, fresh)
        if _is_concurrent(stage):  # No other stage waits.
            stream = blocking(stream)
    return stream, fresh


def buffers(stage: Stage) -> bool:
    """Whether it may hold items from one of its outputs to the next."""
    return stage[0] in (shuffle, flatten, transform) or _is_concurrent(stage)


def for_pass(stage: Stage, number: int) -> Stage:
    if stage[0] is shuffle and isinstance(stage[2], PassSeed):
        return shuffle, stage[1], f"{stage[2]}/{number}"
    return stage


def _is_concurrent(stage: Stage) -> bool:
    return stage[0] is for_each and stage[2] != 1


def for_each(
    stream: Stream, shared: SharedMetrics, fn: Any, limit: int, resources: dict[str, Any]
) -> Stream:
    if limit == 1:
        results = _one_by_one(stream, shared, fn)
    else:
        results = concurrently(stream, shared, fn, limit, resources)
    hook = getattr(fn, "_on_fetch_start", None)
    return results if hook is None else _announced(results, shared, hook)


def _one_by_one(stream: Stream, shared: SharedMetrics, fn: Callable[[Any], Any]) -> Stream:
    for item in stream:
        if type(item) is Wait:
            yield item
        else:
            current.metrics = shared.metrics
            yield fn(item)


def _announced(stream: Stream, shared: SharedMetrics, hook: Callable[[], None]) -> Stream:
    current.metrics = shared.metrics
    hook()
    for item in stream:
        yield item
        if type(item) is not Wait:
            current.metrics = shared.metrics
            hook()


def keep(stream: Stream, shared: SharedMetrics, fn: Callable[[Any], object]) -> Stream:
    for item in stream:
        current.metrics = shared.metrics
        if type(item) is Wait or fn(item):
            yield item


def transform(stream: Stream, shared: SharedMetrics, fn: Callable[[Stream], Any]) -> Stream:
    def inputs() -> Stream:
        for item in blocking(stream):
            current.metrics = shared.metrics
            yield item

    current.metrics = shared.metrics
    for item in fn(inputs()):
        yield item
        current.metrics = shared.metrics


def batch(stream: Stream, _: SharedMetrics, size: int) -> Stream:
    items: list[Any] = []
    for item in stream:
        if type(item) is Wait:
            yield item
            continue
        items.append(item)
        if len(items) == size:
            yield items
            items = []
    if items:
        yield items


def flatten(stream: Stream, _: SharedMetrics) -> Stream:
    for item in stream:
        if type(item) is Wait:
            yield item
        else:
            # `yield from` would close an item that is a file or a generator, with this stream.
            for part in item:  # noqa: UP028
                yield part


def shuffle(stream: Stream, _: SharedMetrics, size: int, seed: Any) -> Stream:
    # The draws are those of ray.util.iter, so that a seed gives the same order.
    draw = random.Random(seed).randrange
    held: list[Any] = []
    for item in stream:
        if type(item) is Wait:
            yield item
            continue
        held.append(item)
        if len(held) == size:
            yield held.pop(draw(size))
    while held:
        yield held.pop(draw(len(held)))


def with_source(stream: Stream, shared: SharedMetrics) -> Stream:
    for item in stream:
        if type(item) is Wait:
            yield item
        elif (worker := shared.metrics.current_actor) is None:
            raise ValueError("zip_with_source_actor needs items that each come from one shard")
        else:
            yield worker, item
