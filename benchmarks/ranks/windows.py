"""Rank 0 moves scattered pages to rank 1, in each of the ways that are compared."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

PAGES, PAGE = 4096, 4096
Move = Callable[[], object]


class Pages:
    """Each side has a pool of twice the pages that move, and they lie anywhere in it."""

    rank: int
    barrier: Move
    pools: dict[str, Any]
    """Where each way puts the pages, on the rank that gets them."""
    moves: dict[str, Move]
    """This rank's part in each way."""

    def __init__(self) -> None:
        cores = sorted(os.sched_getaffinity(0))
        # A send is received by the main thread and a put by the service thread, so both are bound.
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [cores[self.rank % len(cores)]])
        gc.disable()
        rng = np.random.default_rng(0)
        self.source = rng.integers(1, 256, (2 * PAGES, PAGE), np.uint8)
        self.here, self.there = (rng.permutation(2 * PAGES)[:PAGES] for _ in range(2))

    def time(self, way: str, calls: int) -> float:
        """Return rank 0's seconds per call. The first call warms the caches."""
        move = self.moves[way]
        if way in self.pools:
            self.pools[way][:] = 0
        self.barrier()
        move()
        self.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            move()
        seconds = time.perf_counter() - start
        self.barrier()
        return 0 if self.rank else seconds / calls

    def count_wrong(self, way: str) -> int:
        if way not in self.pools:
            return 0
        expected = self.source[:PAGES]
        if len(self.pools[way]) > PAGES:
            expected = np.zeros_like(self.source)
            expected[self.there] = self.source[self.here]
        return int(np.count_nonzero(self.pools[way] != expected))


class WithCoterie(Pages):
    def __init__(self) -> None:
        import coterie

        world = coterie.init()
        self.rank, self.barrier = world.rank, world.barrier
        super().__init__()
        shared, plain = world.zeros(self.source.shape, np.uint8), np.zeros_like(self.source)
        mapped, served = world.window(shared), world.window(plain)
        block, copy, done = self.source[:PAGES], np.zeros((PAGES, PAGE), np.uint8), np.zeros(1)
        blocks = self.source, 1, self.here * PAGE, self.there * PAGE, PAGE
        if self.rank == 0:
            self.pools = {"memcpy": copy}
            self.moves = {
                "shared": lambda: mapped.put_blocks(*blocks),
                "plain": lambda: served.put_blocks(*blocks),
                # Like a put, it is over when the data is in place.
                "send": lambda: (world.send(block, 1), world.recv(1, out=done)),
                "memcpy": lambda: np.copyto(copy, block),
            }
        else:
            self.pools = {"shared": shared, "plain": plain, "send": copy}
            self.moves = dict.fromkeys(("shared", "plain", "memcpy"), lambda: None)
            self.moves["send"] = lambda: (world.recv(0, out=copy), world.send(done, 0))


class WithMpi(Pages):
    """The window's memory is MPI's own, which is the fastest for it."""

    def __init__(self) -> None:
        from ranks.with_mpi import MPI

        world = MPI.COMM_WORLD
        self.rank, self.barrier = world.rank, world.Barrier
        super().__init__()
        window = MPI.Win.Allocate(self.source.nbytes, comm=world)
        window.Lock_all()
        pairs = zip(self.here, self.there.tolist(), strict=True)
        puts = [([self.source[i], MPI.BYTE], (j * PAGE, PAGE, MPI.BYTE)) for i, j in pairs]

        def loop(put: Callable[..., object] = window.Put) -> None:
            for page, place in puts:
                put(page, 1, place)
            window.Flush(1)

        pool = np.frombuffer(window.tomemory(), np.uint8).reshape(self.source.shape)
        self.pools = {"Put": pool} if self.rank else {}
        self.moves = {"Put": (lambda: None) if self.rank else loop}
