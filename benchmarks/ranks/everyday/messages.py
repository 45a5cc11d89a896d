"""Arrays from one rank to the other."""

from typing import Any

import numpy as np

from ranks.cases import random_values
from ranks.everyday.case import Case
from ranks.library import Library

SIDE = 512


class PingPong(Case):
    """Rank 1 sends back what it received."""

    def with_coterie(self, world: Any) -> Any:
        x, out = self.x, self.out
        if self.rank == 0:
            for _ in self.steps:
                world.send(x, 1)
                world.recv(1, out=out)
        else:
            for _ in self.steps:
                world.recv(0, out=out)
                world.send(out, 0)
        return out

    def with_mpi(self, comm: Any) -> Any:
        x, out = self.x, self.out
        if self.rank == 0:
            for _ in self.steps:
                comm.Send(x, 1)
                comm.Recv(out, 1)
        else:
            for _ in self.steps:
                comm.Recv(out, 0)
                comm.Send(out, 0)
        return out

    def expected(self) -> Any:
        return self.values(0)


class AsyncSendRecv(Case):
    def with_coterie(self, world: Any) -> Any:
        x, out, peer = self.x, self.out, self.peer
        for _ in self.steps:
            receiving = world.recv(peer, out=out, async_op=True)
            sending = world.send(x, peer, async_op=True)
            receiving.wait()
            sending.wait()
        return out

    def with_mpi(self, comm: Any) -> Any:
        from mpi4py import MPI

        x, out, peer = self.x, self.out, self.peer
        for _ in self.steps:
            MPI.Request.Waitall([comm.Irecv(out, peer), comm.Isend(x, peer)])
        return out

    def expected(self) -> Any:
        return self.values(self.peer)


class Exchange(Case):
    def with_coterie(self, world: Any) -> Any:
        x, out, peer = self.x, self.out, self.peer
        for _ in self.steps:
            world.exchange({peer: x}, [peer], out={peer: out})
        return out

    def with_mpi(self, comm: Any) -> Any:
        x, out, peer = self.x, self.out, self.peer
        for _ in self.steps:
            comm.Sendrecv(x, peer, recvbuf=out, source=peer)
        return out

    def expected(self) -> Any:
        return self.values(self.peer)


class Shift(Case):
    """A line of a float64 grid goes to the next rank's halo. The rest must stay as it was."""

    def __init__(self, library: Library, nbytes: int) -> None:
        super().__init__(library, nbytes)
        self.grid = np.empty((SIDE, SIDE))

    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.grid[:] = self.grid_of(self.rank)

    def grid_of(self, rank: int) -> Any:
        return np.resize(random_values(self.seed, rank), (SIDE, SIDE))


class ShiftRow(Shift):
    def with_coterie(self, world: Any) -> Any:
        grid = self.grid
        for _ in self.steps:
            world.shift(grid[-2], periodic=True, out=grid[0])
        return grid

    def with_mpi(self, comm: Any) -> Any:
        grid, peer = self.grid, self.peer
        for _ in self.steps:
            comm.Sendrecv(grid[-2], peer, recvbuf=grid[0], source=peer)
        return grid

    def expected(self) -> Any:
        grid = self.grid_of(self.rank)
        grid[0] = self.grid_of(self.peer)[-2]
        return grid


class ShiftColumn(Shift):
    def __init__(self, library: Library, nbytes: int) -> None:
        super().__init__(library, nbytes)
        if self.is_mpi:
            from mpi4py import MPI

            self.column = MPI.DOUBLE.Create_vector(SIDE, 1, SIDE).Commit()

    def with_coterie(self, world: Any) -> Any:
        grid = self.grid
        for _ in self.steps:
            world.shift(grid[:, -2], periodic=True, out=grid[:, 0])
        return grid

    def with_mpi(self, comm: Any) -> Any:
        flat, column, peer = self.grid.ravel(), self.column, self.peer
        for _ in self.steps:
            edge = [flat[SIDE - 2 :], 1, column]
            comm.Sendrecv(edge, peer, recvbuf=[flat, 1, column], source=peer)
        return self.grid

    def expected(self) -> Any:
        grid = self.grid_of(self.rank)
        grid[:, 0] = self.grid_of(self.peer)[:, -2]
        return grid
