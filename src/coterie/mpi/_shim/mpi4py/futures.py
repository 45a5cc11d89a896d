"""mpi4py's executors need intercommunicators. Libraries can import them, but not make one."""

from concurrent.futures import Executor
from concurrent.futures import Future as Future
from concurrent.futures import as_completed as as_completed
from concurrent.futures import wait as wait

from coterie.mpi._errors import refusal

_ADVICE = "use mpipool or schwimmbad, which run here, or coterie.spawn"


class MPIPoolExecutor(Executor):
    __init__ = refusal("mpi4py.futures.MPIPoolExecutor", _ADVICE)


class MPICommExecutor:
    __init__ = refusal("mpi4py.futures.MPICommExecutor", _ADVICE)


get_comm_workers = refusal("mpi4py.futures.get_comm_workers", _ADVICE)

if __name__ == "__main__":
    refusal("python -m mpi4py.futures", _ADVICE)()
