"""The consumers that the `iterators` suite times: images in 4 shards, each divided by 255."""

import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

IMAGES = 60_000
SHARDS = 4
LOCK_STEP_ITEMS = 1_000
TUNED = {"batch_ms": 10, "num_async": 3}


def scale(image: Any) -> Any:
    return image / 255


def _images(count: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8)


def _time(read: Callable[[], Iterable[Any]], images: Any) -> float:
    """Seconds to make and read a stream, which must hold `images`, scaled, in any order."""
    total = count = 0
    start = time.perf_counter()
    for image in read():
        total += image.item(783)
        count += 1
    seconds = time.perf_counter() - start
    assert count == len(images), count
    assert round(total * 255) == images[:, 27, 27].sum(), total
    return seconds


class Consumer:
    def __init__(self) -> None:
        self._images = _images(IMAGES)
        self._list = list(self._images)  # ray.util.iter takes no array.
        self._pipelines: dict[str, Any] = {}
        self._pool: Any = None

    def start_ray(self) -> float:
        import ray

        warnings.simplefilter("ignore")  # That ray.util.iter is deprecated.
        start = time.perf_counter()
        ray.init(address="local", num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False)
        return time.perf_counter() - start

    def cold(self, name: str) -> float:
        """From the list to the last item, on new workers."""

        def read() -> Any:
            if name == "ray.util.iter":
                from ray.util.iter import from_items

                source = from_items(self._list, SHARDS)
            else:
                from coterie.iter import from_items

                source = from_items(self._list, SHARDS, engine=name)
            self._pipelines[name] = source.for_each(lambda image: image / 255)
            return self._gather(name)

        self._pipelines.pop(name, None)
        return _time(read, self._images)

    def warm(self, name: str) -> float:
        return _time(lambda: self._gather(name), self._images)

    def lock_step(self, name: str) -> float:
        items = self._pipelines[name].gather_sync()
        items.take(SHARDS)
        expected = self._images[SHARDS : SHARDS + LOCK_STEP_ITEMS]
        return _time(lambda: items.take(LOCK_STEP_ITEMS), expected) / LOCK_STEP_ITEMS

    def pool(self, chunk: int) -> float:
        self._pool = self._pool or multiprocessing.get_context("fork").Pool(SHARDS)
        return _time(lambda: self._pool.imap_unordered(scale, self._list, chunk), self._images)

    def alone(self) -> float:
        return _time(lambda: map(scale, self._list), self._images)

    def growth(self, count: int, rounds: int) -> tuple[list[float], int]:
        """Seconds for each pass over `count` images, and how far memory rose above the source's."""
        from coterie.iter import from_items

        images = _images(count)
        with from_items(images, SHARDS, engine="local").for_each(lambda i: i / 255) as pipeline:
            pids = [os.getpid(), *pipeline.gather_async().for_shards(lambda _: os.getpid())]
            for pid in pids:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
            before = sum(map(_peak, pids))
            seconds = [_time(pipeline.gather_async, images) for _ in range(rounds)]
            return seconds, sum(map(_peak, pids)) - before

    def _gather(self, name: str) -> Any:
        return self._pipelines[name].gather_async(**(TUNED if name == "ray.util.iter" else {}))


def _peak(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
