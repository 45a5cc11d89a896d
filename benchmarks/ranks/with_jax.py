"""An all_reduce in each turn of a jitted loop, through coterie.jax and through mpi4jax."""

from collections.abc import Callable, Sequence
from functools import partial

import jax

from ranks.library import Array, Library, Loop


class _Jitted(Library):
    total: Callable[[jax.Array], jax.Array]

    def all_reduce(self, x: Array) -> Loop:
        run = jax.jit(lambda x, calls: jax.lax.fori_loop(0, calls, lambda _, y: self.total(y), x))

        def loop(roots: Sequence[int]) -> None:
            x[:] = run(x, len(roots))

        return loop


class Coterie(_Jitted):
    def __init__(self) -> None:
        import coterie.jax

        world = self.world = coterie.init()
        self.rank, self.size, self.barrier = world.rank, world.size, world.barrier
        self.total = partial(coterie.jax.all_reduce, world)


class Mpi4jax(_Jitted):
    def __init__(self) -> None:
        import mpi4jax
        from mpi4py import MPI

        world = self.world = MPI.COMM_WORLD
        self.rank, self.size, self.barrier = world.rank, world.size, world.Barrier
        self.total = partial(mpi4jax.allreduce, op=MPI.SUM)
