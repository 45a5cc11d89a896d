"""Small one-sided calls, from each rank to the other."""

from typing import Any

import numpy as np

from ranks.everyday.case import Case
from ranks.library import Library


class OneSided(Case):
    """A window of one int64, in memory that the library allocates and so can map."""

    def __init__(self, library: Library, nbytes: int) -> None:
        super().__init__(library, nbytes)
        if self.is_mpi:
            from mpi4py import MPI

            self.window = MPI.Win.Allocate(8, 8, comm=self.world)
            self.memory = np.frombuffer(self.window.tomemory(), np.int64)
            self.memory[:] = 0
            self.window.Lock_all()
        else:
            self.memory = self.world.zeros(1, np.int64)
            self.window = self.world.window(self.memory)

    def own_element(self) -> int:
        if self.is_mpi:
            self.window.Sync()
        return int(self.memory[0])


class Put(OneSided):
    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.value = np.array([2 * self.seed + self.rank])

    def with_coterie(self, world: Any) -> None:
        window, value, peer = self.window, self.value, self.peer
        for _ in self.steps:
            window.put(value, peer)

    def with_mpi(self, comm: Any) -> None:
        window, value, peer = self.window, self.value, self.peer
        for _ in self.steps:
            window.Put(value, peer)
            window.Flush(peer)

    def count_wrong(self) -> int:
        return int(self.own_element() != 2 * self.seed + self.peer)


class FetchAdd(OneSided):
    added = 0

    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.added += calls

    def with_coterie(self, world: Any) -> Any:
        window, peer = self.window, self.peer
        for _ in self.steps:
            old = window.fetch_add(1, peer)
        return old

    def with_mpi(self, comm: Any) -> Any:
        window, peer = self.window, self.peer
        one, old = np.ones(1, np.int64), np.empty(1, np.int64)
        for _ in self.steps:
            window.Fetch_and_op(one, old, peer)
            window.Flush(peer)
        return old[0]

    def count_wrong(self) -> int:
        return int(self.result != self.added - 1) + int(self.own_element() != self.added)
