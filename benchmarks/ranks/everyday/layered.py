"""Calls that Coterie builds on its simpler ones, and that MPI lacks."""

from typing import Any

import numpy as np

from ranks.cases import random_values
from ranks.everyday.case import Case, count_differences
from ranks.sparse import HEIGHT, SKEW, WIDTH

ROWS = 100


class SparseAllReduce(Case):
    """New Zipf rows in each call, so the number of distinct ones varies."""

    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.rows = (np.random.default_rng(self.seed).zipf(SKEW, (2, calls, ROWS)) - 1) % HEIGHT
        self.gradients = [random_values(self.seed, rank)[: ROWS * WIDTH] for rank in range(2)]

    def with_coterie(self, world: Any) -> Any:
        import coterie

        gradient = self.gradients[self.rank].reshape(ROWS, WIDTH)
        for rows in self.rows[self.rank]:
            total = world.all_reduce(coterie.SparseRows(rows, gradient, HEIGHT))
        return total

    def count_wrong(self) -> int:
        rows, places = np.unique(self.rows[:, -1].ravel(), return_inverse=True)
        sums = np.zeros((len(rows), WIDTH), np.float32)
        np.add.at(sums, places, np.concatenate(self.gradients).reshape(-1, WIDTH))
        result = self.result
        return count_differences(result.rows, rows) + count_differences(result.values, sums)


class PublishFetch(Case):
    """Each rank publishes under a new name, fetches the other's value and waits for its receipt."""

    def with_coterie(self, world: Any) -> Any:
        for step in self.steps:
            name = f"weights@{step}"
            publication = world.publish(name, self.x)
            (value,) = world.fetch([(self.peer, name)])
            publication.wait()
        return value

    def expected(self) -> Any:
        return self.values(self.peer)
