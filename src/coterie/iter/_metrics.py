"""What `LocalIterator.get_metrics` gives to the functions of a pipeline."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Sequence
from typing import Any

current = threading.local()
"""`current.metrics` belongs to the stage that last ran on this thread."""


class Timer:
    """Times `with` blocks. Means are over the last ten."""

    def __init__(self) -> None:
        self.count = 0
        self._seconds: collections.deque[float] = collections.deque(maxlen=10)
        self._units: collections.deque[float] = collections.deque(maxlen=10)

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.push(time.perf_counter() - self._start)

    def push(self, time_delta: float) -> None:
        self._seconds.append(time_delta)
        self.count += 1

    def push_units_processed(self, n: float) -> None:
        self._units.append(n)

    def has_units_processed(self) -> bool:
        return bool(self._units)

    @property
    def mean(self) -> float:
        return sum(self._seconds) / max(len(self._seconds), 1)

    @property
    def mean_units_processed(self) -> float:
        return sum(self._units) / max(len(self._units), 1)

    @property
    def mean_throughput(self) -> float:
        return sum(self._units) / sum(self._seconds) if any(self._seconds) else 0.0


class Metrics:
    """`current_actor` is the worker that made the latest item. The rest is the caller's to fill."""

    def __init__(self) -> None:
        self.counters: dict[str, Any] = collections.defaultdict(int)
        self.timers: dict[str, Timer] = collections.defaultdict(Timer)
        self.info: dict[str, Any] = {}
        self.current_actor: Any = None

    def save(self) -> dict[str, Any]:
        return {"counters": dict(self.counters), "info": dict(self.info), "timers": None}

    def restore(self, values: dict[str, Any]) -> None:
        self.counters = collections.defaultdict(int, values["counters"])
        self.timers.clear()
        self.info = values["info"]


class SharedMetrics:
    """Points to the metrics of a chain of stages. A union points all its ancestors to new ones."""

    def __init__(self, parents: Sequence[SharedMetrics] = ()) -> None:
        self._parents = parents
        self.set(Metrics())

    def get(self) -> Metrics:
        return self.metrics

    def set(self, metrics: Metrics) -> None:
        self.metrics = metrics
        for parent in self._parents:
            parent.set(metrics)
