"""The module's queries, and its names for what only a real MPI has."""

from __future__ import annotations

import importlib.metadata
import re
import socket
import time
from typing import Any

from coterie.mpi import _constants as c
from coterie.mpi import _errors
from coterie.mpi._errors import refusal, refuse_methods
from coterie.mpi._handles import Handle, Null, predefine
from coterie.mpi._job import COMM_WORLD

Wtime = time.perf_counter


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Get_processor_name() -> str:
    return socket.gethostname()


def Get_version() -> tuple[int, int]:
    return c.VERSION, c.SUBVERSION


def get_vendor() -> tuple[str, tuple[int, ...]]:
    numbers = re.findall(r"\d+", importlib.metadata.version("coterie"))
    return "Coterie", tuple(map(int, numbers[:3]))


def Get_library_version() -> str:
    return f"Coterie {importlib.metadata.version('coterie')}"


def Pcontrol(level: int) -> None:
    """There is no profiler to tell."""


Attach_buffer, Detach_buffer = COMM_WORLD.Attach_buffer, COMM_WORLD.Detach_buffer
Flush_buffer, Iflush_buffer = COMM_WORLD.Flush_buffer, COMM_WORLD.Iflush_buffer


class File(Handle):
    """There is none but the null one."""

    _null = Null("MPI_FILE_NULL", c.ERR_FILE)


class Session(Handle):
    """There is none but the null one."""

    _null = Null("MPI_SESSION_NULL", c.ERR_SESSION)


refuse_methods(
    File, "Open Delete Create_errhandler Get_errhandler Set_errhandler", _errors.FOR_FILES
)
refuse_methods(Session, "Init Create_errhandler", "use MPI.COMM_WORLD")
predefine("FILE_NULL", File())
predefine("SESSION_NULL", Session())

REFUSED: dict[str, Any] = {
    name: refusal(f"MPI.{name}", advice)
    for advice, names in {
        _errors.FOR_PROCESSES: "Open_port Close_port Publish_name Unpublish_name Lookup_name",
        _errors.FOR_FILES: "Register_datarep",
        _errors.FOR_C: "_addressof _handleof _sizeof Get_abi_version Get_abi_info "
        "Get_abi_fortran_info",
        "raise an exception of your own": "Add_error_class Add_error_code Add_error_string "
        "Remove_error_class Remove_error_code Remove_error_string",
        "use Split_type(COMM_TYPE_SHARED)": "Get_hw_resource_info",
    }.items()
    for name in names.split()
}
