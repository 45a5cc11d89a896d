"""Jacobi iteration for Laplace's equation. Each rank has a strip of columns, and two halos."""

from typing import Any

import numpy as np

STEPS = 500
HEIGHT, WIDTH = 64, 16
TOLERANCE = 1e-9


def _strip(seed: int, rank: int) -> Any:
    return np.random.default_rng([seed, rank]).random((HEIGHT, WIDTH + 2))


def _relax(u: Any) -> float:
    """Set each inner point to the mean of its neighbours, and return the largest change."""
    new = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    change = float(np.abs(new - u[1:-1, 1:-1]).max())
    u[1:-1, 1:-1] = new
    return change


def with_coterie(world: Any, seed: int, steps: int) -> Any:
    u = _strip(seed, world.rank)
    for _ in range(steps):
        world.shift(u[:, -2], +1, out=u[:, 0])
        world.shift(u[:, 1], -1, out=u[:, -1])
        change = world.all_reduce(_relax(u), "max")
        if change < TOLERANCE:
            break
    return np.append(u, change)


def with_mpi(comm: Any, seed: int, steps: int) -> Any:
    from mpi4py import MPI

    u = _strip(seed, comm.rank)
    left = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    right = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    column = MPI.DOUBLE.Create_vector(HEIGHT, 1, WIDTH + 2).Commit()
    columns = [[u.ravel()[j:], 1, column] for j in range(WIDTH + 2)]
    for _ in range(steps):
        comm.Sendrecv(columns[-2], right, recvbuf=columns[0], source=left)
        comm.Sendrecv(columns[1], left, recvbuf=columns[-1], source=right)
        change = comm.allreduce(_relax(u), MPI.MAX)
        if change < TOLERANCE:
            break
    column.Free()
    return np.append(u, change)
