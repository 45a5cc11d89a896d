"""The bare C loop of bare_loop.c: two ranks, float32 sums, no checks."""

import mmap
import os
import time
from collections.abc import Sequence

import bare_loop
import numpy as np

from ranks.library import Array, Library, Loop

CHUNKS = (32 << 10, 64 << 10, 128 << 10, 256 << 10)


class Bare(Library):
    def __init__(self) -> None:
        self.rank, self.size, self.barrier = int(os.environ["RANK"]), 2, bare_loop.barrier
        self._memory = int(os.environ["BARE_LOOP_FD"])
        self._mapped = 0
        self._rings = self._map(bare_loop.MAPPING_BYTES)
        self._twin: Array | None = None
        bare_loop.attach(self._rings, self.rank)

    def _map(self, nbytes: int) -> Array:
        """Map the next stretch of the memory file. Both ranks ask for the same stretches."""
        offset = self._mapped
        self._mapped += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        os.posix_fallocate(self._memory, offset, nbytes)
        return np.frombuffer(mmap.mmap(self._memory, nbytes, offset=offset), np.float32)

    def empty(self, count: int, shared: bool) -> Array:
        if not shared:
            self._twin = None
            return super().empty(count, shared)
        arrays = self._map(4 * count), self._map(4 * count)
        self._twin = arrays[1 - self.rank]
        return arrays[self.rank]

    def all_reduce(self, x: Array) -> Loop:
        twin, ordinary, shared = self._twin, bare_loop.all_reduce, bare_loop.all_reduce_shared

        def ordinary_loop(roots: Sequence[int]) -> None:
            for _ in roots:
                ordinary(x)

        def shared_loop(roots: Sequence[int]) -> None:
            for _ in roots:
                shared(x, twin)

        if twin is not None:
            return shared_loop
        _choose_chunk(x, ordinary_loop)
        return ordinary_loop


def _choose_chunk(x: Array, loop: Loop) -> None:
    """Keep the fastest chunk size, which depends on the caches and on the array's length."""
    x[:] = 0
    roots = [0] * max(1, (16 << 20) // max(x.nbytes, CHUNKS[0]))
    best = np.full(len(CHUNKS), np.inf, np.float32)
    for _ in range(4):
        for index, chunk in enumerate(CHUNKS):
            bare_loop.set_chunk(chunk)
            start = time.perf_counter()
            loop(roots)
            best[index] = min(best[index], time.perf_counter() - start)
    # Both ranks must choose alike.
    bare_loop.all_reduce(best)
    bare_loop.set_chunk(CHUNKS[best.argmin()])
