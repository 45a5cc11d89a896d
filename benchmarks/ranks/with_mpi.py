"""Any MPI, through mpi4py's buffer calls."""

from collections.abc import Callable, Sequence

import mpi4py

from ranks.library import Array, Library, Loop

# mpi4py asks for MPI_THREAD_MULTIPLE by default, which makes every call take a lock.
mpi4py.rc.threads = False
from mpi4py import MPI  # noqa: E402


class Mpi(Library):
    is_mpi = True

    def __init__(self) -> None:
        self.world = MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def all_reduce(self, x: Array) -> Loop:
        return _into(self.world.Allreduce, MPI.IN_PLACE, _typed(x))

    def broadcast(self, x: Array) -> Loop:
        call, message = self.world.Bcast, _typed(x)

        def loop(roots: Sequence[int]) -> None:
            for root in roots:
                call(message, root)

        return loop

    def all_gather(self, x: Array, out: Array) -> Loop:
        return _into(self.world.Allgather, _typed(x), _typed(out))

    def reduce_scatter(self, x: Array, out: Array) -> Loop:
        return _into(self.world.Reduce_scatter_block, _typed(x), _typed(out))

    def all_to_all(self, x: Array, out: Array) -> Loop:
        return _into(self.world.Alltoall, _typed(x), _typed(out))


def _typed(x: Array) -> tuple[Array, MPI.Datatype]:
    """Name the datatype, which spares mpi4py from working it out in every call."""
    return x, MPI.FLOAT


def _into(call: Callable[..., object], x: object, out: object) -> Loop:
    def loop(roots: Sequence[int]) -> None:
        for _ in roots:
            call(x, out)

    return loop
