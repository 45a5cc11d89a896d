"""`for_each` with several calls at once: Ray tasks where Ray runs, and threads elsewhere."""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from coterie._system.files import Bell
from coterie.iter._actors import running_ray
from coterie.iter._errors import Relayed
from coterie.iter._metrics import SharedMetrics, current
from coterie.iter._waiting import Wait

_END = object()


def concurrently(
    stream: Iterator[Any], shared: SharedMetrics, fn: Any, limit: int, resources: dict[str, Any]
) -> Iterator[Any]:
    ray = running_ray()
    calls = _Threads(fn, shared) if ray is None else _Tasks(ray, fn, resources)
    running = 0
    try:
        while True:
            if running and Wait([calls]).look():
                running -= 1
                yield calls.result()
            elif limit and running == limit:
                yield Wait([calls])
            else:
                try:
                    item = next(stream, _END)
                except (Exception, Relayed):
                    yield from _finish(calls, running)  # They come before the error.
                    raise
                if item is _END:
                    break
                if type(item) is Wait:
                    yield Wait([*item.causes, calls])
                else:
                    calls.start(item)
                    running += 1
        yield from _finish(calls, running)
    finally:
        calls.close()


def _finish(calls: _Threads | _Tasks, running: int) -> Iterator[Any]:
    for _ in range(running):
        while not calls.ready():
            yield Wait([calls])
        yield calls.result()


class _Threads:
    """Daemons, unlike an executor's threads, so that a call that hangs can't hold up the exit."""

    def __init__(self, fn: Callable[[Any], Any], shared: SharedMetrics) -> None:
        self._fn, self._shared = fn, shared
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outcomes: collections.deque[tuple[Any, BaseException | None]] = collections.deque()
        self._threads = self._busy = 0
        self._bell = Bell()

    def start(self, item: object) -> None:
        self._busy += 1
        if self._busy > self._threads:
            threading.Thread(target=self._work, name="coterie-for-each", daemon=True).start()
            self._threads += 1
        self._items.put(item)

    def ready(self) -> bool:
        return bool(self._outcomes)

    def signals(self) -> list[tuple[Any, Any]]:
        return [(self._bell.fd, lambda _: self._bell.silence())]

    def result(self) -> Any:
        self._busy -= 1
        value, error = self._outcomes.popleft()
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        for _ in range(self._threads):
            self._items.put(_END)

    def _work(self) -> None:
        while (item := self._items.get()) is not _END:
            current.metrics = self._shared.metrics
            try:
                self._outcomes.append((self._fn(item), None))
            except BaseException as error:
                self._outcomes.append((None, error))
            self._bell.ring()


class _Tasks:
    def __init__(self, ray: Any, fn: Callable[[Any], Any], resources: dict[str, Any]) -> None:
        def for_each(item: Any) -> Any:  # Ray takes only plain functions.
            return fn(item)

        self._ray = ray
        self._task = ray.remote(for_each).options(**resources)
        self._running: dict[Any, bool] = {}
        self._finished: collections.deque[Any] = collections.deque()

    def start(self, item: object) -> None:
        self._running[self._task.remote(item)] = True

    def ready(self) -> bool:
        return bool(self._finished)

    def signals(self) -> list[tuple[Any, Any]]:
        return [(reference, self._note) for reference in list(self._running)]

    def result(self) -> Any:
        try:
            return self._ray.get(self._finished.popleft())
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def close(self) -> None:
        if self._ray.is_initialized():
            for reference in self._running:
                self._ray.cancel(reference)

    def _note(self, reference: Any) -> None:
        if self._running.pop(reference, False):
            self._finished.append(reference)
