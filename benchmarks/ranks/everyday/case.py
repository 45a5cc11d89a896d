"""What the everyday cases have in common."""

import time
from typing import Any

import numpy as np

from ranks.cases import random_values
from ranks.library import Array, Library


class Case:
    """A call on one of two ranks. `with_coterie` and `with_mpi` each make it once for each step.

    Both return the last call's result, which must equal `expected()`. Steps are numbered on from
    round to round, so arguments that depend on the step don't start over.
    """

    idle = 0.0
    """The seconds in each step that are not timed."""

    def __init__(self, library: Library, nbytes: int) -> None:
        self.world, self.rank, self.peer = library.world, library.rank, 1 - library.rank
        self.is_mpi = library.is_mpi
        self.x = np.empty(nbytes // 4, np.float32)
        self.out = np.zeros_like(self.x)
        self.seed, self.steps = 0, range(0)

    def reset(self, calls: int) -> None:
        """Take fresh values and work out the arguments of this many calls."""
        self.seed += 1
        # Skipping a step makes each rank in turn the last root.
        self.steps = range(self.steps.stop + 1, self.steps.stop + 1 + calls)
        self.x[:] = self.values(self.rank)

    def values(self, rank: int) -> Array:
        """Return what `x` holds on a rank in this round."""
        return np.resize(random_values(self.seed, rank), len(self.x))

    def run(self) -> float:
        """Make the calls, and return the seconds that they took."""
        loop = self.with_mpi if self.is_mpi else self.with_coterie
        start = time.perf_counter()
        self.result = loop(self.world)
        return time.perf_counter() - start

    def with_coterie(self, world: Any) -> Any:
        raise NotImplementedError

    def with_mpi(self, comm: Any) -> Any:
        raise NotImplementedError

    def expected(self) -> Any:
        raise NotImplementedError

    def count_wrong(self) -> int:
        return count_differences(self.result, self.expected())


def count_differences(result: Any, expected: Any) -> int:
    """Return how many elements of an array differ. Any other value counts as one."""
    if not isinstance(expected, np.ndarray):
        return int(result != expected)
    if np.shape(result) != expected.shape:
        return max(1, expected.size)
    return int(np.count_nonzero(result != expected))
