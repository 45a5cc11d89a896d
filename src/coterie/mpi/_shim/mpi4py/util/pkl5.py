"""mpi4py has these classes for objects over 2 GiB, which any communicator here takes."""

from coterie.mpi import MPI as _MPI
from coterie.mpi import _comm, _matched, _requests
from coterie.mpi._constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from coterie.mpi._pickle import pickle

__all__ = ["ANY_SOURCE", "ANY_TAG", "PROC_NULL", "Message", "Request", "Status", "pickle"]
__all__ += ["Comm", "Intercomm", "Intracomm"]

MPI, Message, Request, Status = _MPI, _matched.Message, _requests.Request, _requests.Status


class Comm(_comm.Comm):
    pass


class Intracomm(Comm, _comm.Intracomm):
    pass


class Intercomm(Comm, _comm.Intercomm):
    pass
