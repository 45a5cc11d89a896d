"""These programs know only mpi4py, and must pass under a real MPI as they do under Coterie."""

import contextlib

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
after, before = (rank + 1) % size, (rank - 1) % size


@contextlib.contextmanager
def raises(error_class):
    try:
        yield
    except MPI.Exception as error:
        assert error.Get_error_class() == error_class, error
    else:
        raise AssertionError("nothing was raised")


def same(array, expected):
    assert array.tolist() == expected, (array, expected)
