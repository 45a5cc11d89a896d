"""Times the all_reduce of an embedding table's gradient on one rank."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ranks.timer import Timer

HEIGHT, WIDTH, SKEW = 1_000_000, 64, 1.1

Reduce = Callable[[Any, Any], tuple[Any, Any]]
"""From a rank's rows and values to those of the result."""


def _with_coterie(world: Any) -> Reduce:
    import coterie

    def reduce(rows: Any, values: Any) -> tuple[Any, Any]:
        total = world.all_reduce(coterie.SparseRows(rows, values, HEIGHT))
        return total.rows, total.values

    return reduce


def _with_gloo() -> Reduce:
    import torch

    def reduce(rows: Any, values: Any) -> tuple[Any, Any]:
        parts = torch.from_numpy(rows[None]), torch.from_numpy(values)
        x = torch.sparse_coo_tensor(*parts, (HEIGHT, WIDTH), check_invariants=False)
        torch.distributed.all_reduce(x)
        return x.indices()[0].numpy(), x.values().numpy()

    return reduce


class SparseTimer(Timer):
    """An entry is a small whole number times a pattern, so its sums are exact in any order."""

    def draw(self, count: int) -> None:
        world = getattr(self.library, "world", None)
        self.reduce = _with_gloo() if world is None else _with_coterie(world)
        self.randoms = [np.random.default_rng(rank) for rank in range(self.library.size)]
        self.rows = [(random.zipf(SKEW, count) - 1) % HEIGHT for random in self.randoms]
        self.union, self.places = np.unique(np.concatenate(self.rows), return_inverse=True)
        self.values = np.empty((count, WIDTH), np.float32)

    def count_rows(self) -> tuple[int, int]:
        return len(np.unique(self.rows[0])), len(self.union)

    def time(self, calls: int) -> float:
        self.factors = [random.integers(-3, 4, len(self.values)) for random in self.randoms]
        self.pattern = self.randoms[0].integers(1, 9, WIDTH).astype(np.float32)
        own = self.factors[self.library.rank].astype(np.float32)
        np.multiply.outer(own, self.pattern, out=self.values)
        self.library.barrier()
        self.library.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            self.result = self.reduce(self.rows[self.library.rank], self.values)
        return (time.perf_counter() - start) / calls

    def count_wrong(self) -> int:
        rows, values = self.result
        if not np.array_equal(rows, self.union):
            return len(self.union)
        sums = np.bincount(self.places, np.concatenate(self.factors)).astype(np.float32)
        return int(np.count_nonzero(values != np.multiply.outer(sums, self.pattern)))
