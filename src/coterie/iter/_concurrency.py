"""`for_each` with several calls at once: Ray tasks where Ray runs, and threads elsewhere."""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from coterie._system.files import Bell
from coterie.iter import _pickles
from coterie.iter._actors import running_ray
from coterie.iter._errors import Relayed, WorkerFailure
from coterie.iter._metrics import SharedMetrics, current
from coterie.iter._snapshots import private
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
                    yield Wait([*item.causes, calls], item.firm)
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

    def _call(self, item: object) -> Iterator[Any]:
        yield self._fn(item)

    def _work(self) -> None:
        while (item := self._items.get()) is not _END:
            current.metrics = self._shared.metrics
            try:
                # The function may refill this thread's buffer before the result has been read.
                result = next(private(self._call(item), local=True))
                self._outcomes.append((result, None))
            except BaseException as error:
                self._outcomes.append((None, error))
            self._bell.ring()


class _CarriedError(Exception):
    """Brings the `WorkerFailure` of an exception whose class Ray would replace with a copy."""


class _Tasks:
    """The function, items and results go in our own pickles, in which classes keep identity."""

    def __init__(self, ray: Any, fn: Callable[[Any], Any], resources: dict[str, Any]) -> None:
        pickled = _pickles.dumps(fn, "the function given to for_each")
        loaded: list[Any] = []

        def for_each(item: Any, wrapped: bool, known: list[str]) -> Any:
            if not loaded:
                loaded.append(pickled.load())
            return _run_task(loaded[0], item.load() if wrapped else item, known)

        self._ray = ray
        self._task = ray.remote(for_each).options(**resources)
        self._running: dict[Any, bool] = {}
        self._finished: collections.deque[Any] = collections.deque()

    def start(self, item: object) -> None:
        wrapped = not isinstance(item, self._ray.ObjectRef)  # Ray passes a reference's value.
        argument = _pickles.dumps(item, "an item") if wrapped else item
        self._running[self._task.remote(argument, wrapped, _pickles.known())] = True

    def ready(self) -> bool:
        return bool(self._finished)

    def signals(self) -> list[tuple[Any, Any]]:
        return [(reference, self._note) for reference in list(self._running)]

    def result(self) -> Any:
        try:
            pickled, buffers, references = self._ray.get(self._finished.popleft())
        except self._ray.exceptions.RayTaskError as error:
            carried = isinstance(error.cause, _CarriedError) and error.cause.args[0].cause()
            raise carried or error.cause from error
        return _pickles.load(pickled, map(bytearray, buffers), references)

    def close(self) -> None:
        if self._ray.is_initialized():
            for reference in self._running:
                self._ray.cancel(reference)

    def _note(self, reference: Any) -> None:
        if self._running.pop(reference, False):
            self._finished.append(reference)


def _run_task(fn: Callable[[Any], Any], item: Any, known: list[str]) -> Any:
    try:
        result = fn(item)
    except Exception as error:
        if type(error) in _pickles.classes.values():
            raise _CarriedError(WorkerFailure.of(error, known)) from error
        raise
    return _pickles.ItemPickler(known).snapshot(result)
