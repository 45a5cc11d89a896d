"""`ParallelIteratorWorker`: the base of the caller's own Ray actors."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from coterie.iter._actors import Message, answer, read_request
from coterie.iter._local import LocalIterator
from coterie.iter._server import Server
from coterie.iter._sources import GivenSource, ReadOptions


class ParallelIteratorWorker:
    """Derive a Ray actor from this, and give its handles to `from_actors`.

    `item_generator` is an iterable, or a function that returns one. Items are made within the
    actor's calls, so its other methods run between items and need no locks.
    """

    __module__ = "coterie.iter"

    def __init__(self, item_generator: Any, repeat: bool) -> None:
        source = self.__source = GivenSource(item_generator, repeat)
        self.__server = Server(lambda: source, None, subject=self)
        self.__lock = threading.Lock()  # For an actor with `max_concurrency`.
        self.__items: Iterator[Any] | None = None
        self.__slices: dict[int, collections.deque[Any]] = collections.defaultdict(
            collections.deque
        )

    def _par_iter_serve(self, request: Message, _after: object = None) -> Message:
        """How pipelines read this actor."""
        answers = []
        with self.__lock:
            self.__server.handle(
                read_request(request), lambda *reply: answers.append(answer(*reply))
            )
        return answers[0]

    def _par_iter_return(self, cursor: str, taken: int) -> None:
        self.__server.closing[cursor] = taken

    def par_iter_init(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        """Prepare to be read by hand. Each transform maps a `LocalIterator` to another."""
        items: Any = LocalIterator(lambda _: self.__source.open(None, ReadOptions())[0])
        for transform in transforms:
            items = transform(items)
        self.__items = iter(items)

    def par_iter_next(self) -> Any:
        """The next item, or StopIteration."""
        if self.__items is None:
            raise ValueError("call par_iter_init first")
        return next(self.__items)

    def par_iter_next_batch(self, batch_ms: float) -> list[Any]:
        """The items made within `batch_ms`, and at least one."""
        return _for_a_while(self.par_iter_next, batch_ms)

    def par_iter_slice(self, step: int, start: int) -> Any:
        """The next item among those at `start`, `start + step`..."""
        if not self.__slices[start]:
            for turn in range(step):
                try:
                    self.__slices[turn].append(self.par_iter_next())
                except StopIteration:
                    break
        if not self.__slices[start]:
            raise StopIteration
        return self.__slices[start].popleft()

    def par_iter_slice_batch(self, step: int, start: int, batch_ms: float) -> list[Any]:
        """The items of `par_iter_slice` made within `batch_ms`, and at least one."""
        return _for_a_while(lambda: self.par_iter_slice(step, start), batch_ms)


def _for_a_while(make: Callable[[], Any], milliseconds: float) -> list[Any]:
    deadline = time.monotonic() + milliseconds / 1000
    items = [make()]
    while time.monotonic() < deadline:
        try:
            items.append(make())
        except StopIteration:
            break
    return items
