"""MPI.Exception, and the refusal of what this layer doesn't have."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from coterie._errors import ClosedError, CoterieError, MismatchError, PeerLostError
from coterie.mpi import _constants as c

FAILURES = (CoterieError, ValueError)
"""What a Group's call raises, once its buffers have been read."""

_NAMES = {code: f"MPI_{name}" for name, code in vars(c).items() if name.startswith("ERR_")}
_NAMES[c.SUCCESS] = "MPI_SUCCESS"
_CLASSES = {
    PeerLostError: c.ERR_PROC_FAILED,
    MismatchError: c.ERR_NOT_SAME,
    ClosedError: c.ERR_PROC_ABORTED,
    ValueError: c.ERR_TRUNCATE,
}


@functools.total_ordering
class MpiError(RuntimeError):
    """An error with one of MPI's classes. If it comes from Coterie, that error is its cause."""

    def __init__(self, ierr: int = c.SUCCESS, message: str = "", /) -> None:
        super().__init__(ierr, message)

    def __str__(self) -> str:
        return ": ".join(filter(None, [Get_error_string(self.args[0]), self.args[1]]))

    def __int__(self) -> int:
        return int(self.args[0])

    def __bool__(self) -> bool:
        return int(self) != c.SUCCESS

    def __hash__(self) -> int:
        return hash(int(self))

    def __eq__(self, other: object) -> bool:
        return int(self) == int(other) if isinstance(other, int | MpiError) else NotImplemented

    def __lt__(self, other: object) -> bool:
        return int(self) < int(other) if isinstance(other, int | MpiError) else NotImplemented

    def Get_error_code(self) -> int:
        return int(self)

    def Get_error_string(self) -> str:
        return str(self)

    Get_error_class = Get_error_code
    error_code = error_class = property(Get_error_code)
    error_string = property(Get_error_string)


MpiError.__module__ = "coterie.mpi.MPI"
MpiError.__name__ = MpiError.__qualname__ = "Exception"


def Get_error_class(errorcode: int) -> int:
    return errorcode


def Get_error_string(errorcode: int) -> str:
    return _NAMES.get(errorcode, f"error {errorcode}")


def translated(error: Exception) -> MpiError:
    """For one of FAILURES. A ValueError says that what arrived doesn't fit."""
    code = next((code for kind, code in _CLASSES.items() if isinstance(error, kind)), c.ERR_OTHER)
    return MpiError(code, str(error))


def has_finished(error: BaseException) -> bool:
    """Whether a call failed only as its peer has finished. With MPI that rank would still wait."""
    return isinstance(error, PeerLostError) and error._has_finished


def unsupported(name: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"coterie.mpi doesn't have {name}: {advice}")


def refusal(name: str, advice: str) -> Any:
    """A function that raises NotImplementedError, whatever its arguments."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise unsupported(name, advice)

    refuse.__name__ = name.rpartition(".")[2]
    refuse.__doc__ = f"Not available: {advice}."
    return refuse


def refuse_methods(cls: type, names: str, advice: str) -> None:
    for name in names.split():
        setattr(cls, name, refusal(f"MPI.{cls.__name__}.{name}", advice))


FOR_C = "C and Fortran libraries need a real MPI, so use mpi4py itself for them"
FOR_DATATYPES = (
    "use Create_contiguous or Create_vector, send a contiguous copy, or pass strided views and "
    "records to a coterie.Group"
)
FOR_FILES = "write a file on each rank, use np.memmap, or gather to one rank"
FOR_PROCESSES = (
    "start all ranks with the job and Split them, or use coterie.spawn or coterie.Group.grow"
)
FOR_GRAPHS = "use Create_cart, messages, or coterie.Group.exchange"
FOR_RECOVERY = "use coterie.Group's agree, shrink and lost"
FOR_GPUS = "copy it to the host, or pass it to a coterie.Group"
