"""An all_reduce in each turn of a jitted loop, through coterie.jax and through mpi4jax."""

from collections.abc import Callable, Sequence
from functools import partial

import jax

from ranks.cases import batch_length
from ranks.library import Array, Library, Loop


class _Jitted(Library):
    total: Callable[[jax.Array], jax.Array]
    refills = True

    def all_reduce(self, x: Array) -> Loop:
        length = batch_length(self.size)

        @jax.jit
        def run(x: jax.Array, calls: int) -> jax.Array:
            def batch(number: jax.Array, _: jax.Array) -> jax.Array:
                count = jax.numpy.minimum(calls - number * length, length)
                return jax.lax.fori_loop(0, count, lambda _, y: self.total(y), x)

            return jax.lax.fori_loop(0, (calls + length - 1) // length, batch, x)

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
