"""Collectives on arrays, barriers and new groups."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ranks.cases import DOUBLINGS, SMALLEST
from ranks.everyday.case import Case
from ranks.library import Array


class Sum(Case):
    def expected(self) -> Any:
        return self.values(0) + self.values(1)


class AllReduce(Sum):
    def with_coterie(self, world: Any) -> Any:
        x = self.x
        for _ in self.steps:
            total = world.all_reduce(x)
        return total

    def with_mpi(self, comm: Any) -> Any:
        x = self.x
        for _ in self.steps:
            total = np.empty_like(x)
            comm.Allreduce(x, total)
        return total


class AsyncAllReduce(Sum):
    def with_coterie(self, world: Any) -> Any:
        x, out = self.x, self.out
        for _ in self.steps:
            world.all_reduce(x, out=out, async_op=True).wait()
        return out

    def with_mpi(self, comm: Any) -> Any:
        x, out = self.x, self.out
        for _ in self.steps:
            comm.Iallreduce(x, out).Wait()
        return out


class LateRank(Sum):
    """Two calls, timed on rank 1, which computes first. They show how soon rank 0 wakes."""

    idle = 0.003

    def run(self) -> float:
        loop = self.with_mpi if self.is_mpi else self.with_coterie
        seconds = 0.0
        for _ in self.steps:
            arrival = time.perf_counter() + self.idle * self.rank
            while (start := time.perf_counter()) < arrival:
                pass
            self.result = loop(self.world)
            seconds += time.perf_counter() - start
        return seconds if self.rank else 0.0

    def with_coterie(self, world: Any) -> Any:
        world.all_reduce(self.x, out=self.out)
        world.all_reduce(self.x, out=self.out)
        return self.out

    def with_mpi(self, comm: Any) -> Any:
        comm.Allreduce(self.x, self.out)
        comm.Allreduce(self.x, self.out)
        return self.out


def _lengths(steps: range, longest: int, seed: int) -> list[int]:
    """Return a length for each step. None comes again until all up to `longest` have come."""
    order = np.random.default_rng(seed).permutation(longest) + 1
    lengths: list[int] = order[np.array(steps) % longest].tolist()
    return lengths


class AllReduceNewLength(Sum):
    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.lengths = _lengths(self.steps, len(self.x), 0)

    def with_coterie(self, world: Any) -> Any:
        x = self.x
        for length in self.lengths:
            total = world.all_reduce(x[:length])
        return total

    def with_mpi(self, comm: Any) -> Any:
        x = self.x
        for length in self.lengths:
            total = np.empty(length, np.float32)
            comm.Allreduce(x[:length], total)
        return total

    def expected(self) -> Any:
        return super().expected()[: self.lengths[-1]]


class AllGatherNewLengths(Case):
    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.lengths = [_lengths(self.steps, len(self.x), rank) for rank in range(2)]

    def with_coterie(self, world: Any) -> Any:
        x = self.x
        for length in self.lengths[self.rank]:
            joined = world.all_gather(x[:length])
        return joined

    def with_mpi(self, comm: Any) -> Any:
        x, counts = self.x, np.empty(comm.size, np.int64)
        for length in self.lengths[self.rank]:
            comm.Allgather(np.array([length]), counts)
            joined = np.empty(counts.sum(), np.float32)
            comm.Allgatherv(x[:length], [joined, counts])
        return joined

    def expected(self) -> Any:
        return np.concatenate([self.values(rank)[: self.lengths[rank][-1]] for rank in range(2)])


class AllToAllNewCounts(Case):
    """Each rank cuts its rows in two at random, and doesn't know how many it will get."""

    WIDTH = 256

    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.rows = self.x.reshape(-1, self.WIDTH)
        self.cuts = np.random.default_rng(self.seed).integers(len(self.rows) + 1, size=(2, calls))
        mine = self.cuts[self.rank]
        self.counts = list(np.column_stack([mine, len(self.rows) - mine]))

    def with_coterie(self, world: Any) -> Any:
        rows = self.rows
        for counts in self.counts:
            arrived = world.all_to_all(rows, counts=counts)
        return arrived

    def with_mpi(self, comm: Any) -> Any:
        rows, width, incoming = self.rows, self.WIDTH, np.empty(comm.size, np.int64)
        for counts in self.counts:
            comm.Alltoall(counts, incoming)
            arrived = np.empty((incoming.sum(), width), np.float32)
            comm.Alltoallv([rows, counts * width], [arrived, incoming * width])
        return arrived

    def expected(self) -> Any:
        tables = [self.values(rank).reshape(-1, self.WIDTH) for rank in range(2)]
        parts = [np.split(tables[rank], self.cuts[rank, -1:]) for rank in range(2)]
        return np.concatenate([part[self.rank] for part in parts])


class AllReduceMany(Case):
    """In place, so each call doubles the values. They are refilled before they overflow."""

    ARRAYS = 20

    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.parts = np.split(self.x, self.ARRAYS)
        self.arrays = [np.empty_like(part) for part in self.parts]

    def values(self, rank: int) -> Array:
        return super().values(rank) * SMALLEST

    def _batches(self) -> Iterator[range]:
        for start in range(0, len(self.steps), DOUBLINGS):
            for array, part in zip(self.arrays, self.parts, strict=True):
                array[:] = part
            yield self.steps[start : start + DOUBLINGS]

    def with_coterie(self, world: Any) -> Any:
        arrays = self.arrays
        for batch in self._batches():
            for _ in batch:
                world.all_reduce_many(arrays, out=arrays)
        return arrays

    def with_mpi(self, comm: Any) -> Any:
        from mpi4py import MPI

        arrays = self.arrays
        for batch in self._batches():
            for _ in batch:
                for array in arrays:
                    comm.Allreduce(MPI.IN_PLACE, array)
        return arrays

    def expected(self) -> Any:
        total = np.ldexp(self.values(0) + self.values(1), (len(self.steps) - 1) % DOUBLINGS)
        return total.reshape(self.ARRAYS, -1)


class Barrier(Case):
    def with_coterie(self, world: Any) -> None:
        for _ in self.steps:
            world.barrier()

    def with_mpi(self, comm: Any) -> None:
        for _ in self.steps:
            comm.Barrier()

    def count_wrong(self) -> int:
        """One rank comes late to one more barrier, and the other must not have left by then."""
        self.reset(1)
        time.sleep(0.002 * self.rank)
        entered = time.monotonic()
        self.run()
        left = time.monotonic()
        gather = self.world.allgather if self.is_mpi else self.world.all_gather_object
        return int(left < max(gather(entered)))


class Split(Case):
    """The new group has both ranks, in an order that changes with each step."""

    def with_coterie(self, world: Any) -> Any:
        for step in self.steps:
            group = world.split(0, (self.rank + step) % 2)
            group.barrier()
            place = group.rank, group.size
            group.close()
        return place

    def with_mpi(self, comm: Any) -> Any:
        for step in self.steps:
            group = comm.Split(0, (self.rank + step) % 2)
            group.Barrier()
            place = group.rank, group.size
            group.Free()
        return place

    def expected(self) -> Any:
        return (self.rank + self.steps[-1]) % 2, 2
