"""What mpi4py.MPI has, on Coterie. docs/coming-from.md says what is there and what isn't."""

# ruff: noqa: F401, F403
from __future__ import annotations

from typing import Any

from coterie.mpi import _environment, _errors, _handles, _job
from coterie.mpi._comm import (
    Cartcomm,
    Comm,
    Distgraphcomm,
    Graphcomm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from coterie.mpi._constants import *
from coterie.mpi._datatypes import BY_CODE as _typedict
from coterie.mpi._datatypes import Datatype
from coterie.mpi._environment import (
    Attach_buffer,
    Detach_buffer,
    File,
    Flush_buffer,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Iflush_buffer,
    Pcontrol,
    Session,
    Wtick,
    Wtime,
    get_vendor,
)
from coterie.mpi._errhandlers import Errhandler
from coterie.mpi._errors import Get_error_class, Get_error_string
from coterie.mpi._errors import MpiError as Exception
from coterie.mpi._grids import Compute_dims
from coterie.mpi._groups import Group
from coterie.mpi._info import Info
from coterie.mpi._job import (
    COMM_SELF,
    COMM_WORLD,
    Finalize,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Query_thread,
)
from coterie.mpi._matched import Message
from coterie.mpi._memory import (
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    Aint_add,
    Aint_diff,
    Alloc_mem,
    BottomType,
    BufferAutomaticType,
    Free_mem,
    Get_address,
    InPlaceType,
    buffer,
)
from coterie.mpi._ops import Op
from coterie.mpi._pickle import Pickle, pickle
from coterie.mpi._requests import Grequest, Prequest, Request, Status
from coterie.mpi._windows import Win

memory = buffer  # Its name before mpi4py 4.
_typedict_c = _typedict
globals().update(_handles.PREDEFINED | _environment.REFUSED)
__all__ = [name for name in globals() if name[0] != "_" and name not in ("annotations", "Any")]


def __getattr__(name: str) -> Any:
    if name == "__pyx_capi__":  # An extension module that was compiled against mpi4py asks for it.
        raise _errors.unsupported("mpi4py's C interface", _errors.FOR_C)
    raise AttributeError(f"module 'coterie.mpi.MPI' has no attribute {name!r}")


_job.start_at_import()
