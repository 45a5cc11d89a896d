"""What the timer needs from a library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

Loop = Callable[[Sequence[int]], None]
"""Makes one call for each root in the sequence. Collectives with no root only count them.

Each library writes out its own loops, since a wrapper around the call would take as long as a
small collective does.
"""


class Library:
    """One rank's view of a library. A collective binds its buffers and returns its `Loop`."""

    rank: int
    size: int
    barrier: Callable[[], object]
    world: Any
    """Coterie's group or MPI's communicator, for workers that make their own calls."""
    is_mpi = False
    refills = False
    """Whether its `all_reduce` loop itself starts over from `x` before the sums would overflow."""

    def empty(self, count: int, shared: bool) -> Array:
        """Return a buffer. A library without shared arrays competes with ordinary ones."""
        return np.empty(count, np.float32)

    def all_reduce(self, x: Array) -> Loop:
        raise NotImplementedError

    def broadcast(self, x: Array) -> Loop:
        raise NotImplementedError

    def all_gather(self, x: Array, out: Array) -> Loop:
        raise NotImplementedError

    def reduce_scatter(self, x: Array, out: Array) -> Loop:
        raise NotImplementedError

    def all_to_all(self, x: Array, out: Array) -> Loop:
        raise NotImplementedError
