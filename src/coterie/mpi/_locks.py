"""Locks on the ranks of a window, as counters in a small window of their own."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import numpy as np

from coterie._errors import DeadlineError, PeerLostError, name_ranks
from coterie._group import Group
from coterie._system import settings

# The first counter has the readers, less _WRITER while a writer holds it. The second is a mutex.
_EPOCH, _UPDATE = 0, 1
_WRITER = 1 << 40
_POLLING, _LONGEST_NAP = 0.0005, 0.002


class Locks:
    """Making one is a collective."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._counters = group.window(group.zeros(2, np.int64))

    def lock(self, rank: int, exclusive: bool) -> None:
        def as_reader() -> bool:
            if self._counters.fetch_add(1, rank, _EPOCH) >= 0:
                return True
            self._counters.fetch_add(-1, rank, _EPOCH)
            return False

        def as_writer() -> bool:
            return bool(self._counters.compare_swap(0, -_WRITER, rank, _EPOCH) == 0)

        self._acquire(as_writer if exclusive else as_reader, rank)

    def unlock(self, rank: int, exclusive: bool) -> None:
        self._counters.fetch_add(_WRITER if exclusive else -1, rank, _EPOCH)

    @contextlib.contextmanager
    def updating(self, rank: int) -> Iterator[None]:
        """Makes a read and a write one step, among all that take this."""
        self._acquire(lambda: self._counters.compare_swap(0, 1, rank, _UPDATE) == 0, rank)
        try:
            yield
        finally:
            self._counters.fetch_add(-1, rank, _UPDATE)

    def fence_memory(self) -> None:
        """An atomic instruction orders this thread's loads and stores."""
        self._counters.fetch_add(0, self._group.rank, _UPDATE)

    def close(self) -> None:
        self._counters.close()

    def _acquire(self, attempt: Callable[[], bool], rank: int) -> None:
        if attempt():
            return
        since, timeout = time.monotonic(), settings.default_timeout("inf")
        while not attempt():
            waited = time.monotonic() - since
            if waited < _POLLING:
                os.sched_yield()
                continue
            what = f"a lock on the window of rank {rank}"
            if lost := self._group.lost:
                raise PeerLostError(f"{what} may be held by {name_ranks(lost)}, now lost", lost)
            if waited > timeout:
                raise DeadlineError(f"{what} was still taken after {timeout:g} s")
            time.sleep(min(waited / 8, _LONGEST_NAP))
