"""Open MPI's mpiexec. Across hosts, rank 0's address goes through PMIx's name service.

Open MPI's MPI_Init fails in a process that has started PMIx before it. So unless MPI is running
already, a short-lived child makes the request in this rank's name.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import socket
import subprocess
import sys
import threading

from coterie._bootstrap.launchers import Launcher, number, pmix_client, setting
from coterie._bootstrap.launchers.store import EXIT_TIMEOUT, StoreAddress
from coterie._bootstrap.rank_info import LocalAddress, RankInfo, single_rank_info
from coterie._system import processes, settings

_DAEMONS = ("prterun", "prted", "prte", "orterun", "orted")
_LIBRARY = "libpmix.so.2"


def _rank_info() -> RankInfo:
    rank, size = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_SIZE")
    if size == 1:
        return single_rank_info(rank, "openmpi")
    job = setting("PMIX_NAMESPACE")
    if number("OMPI_COMM_WORLD_LOCAL_SIZE") == size:
        # The name is made of a pid, which containers may repeat. The server's port they can't.
        server = settings.get("PMIX_SERVER_URI2")
        return RankInfo(rank, size, LocalAddress(f"{job} {server}"), job, "openmpi")
    return RankInfo(rank, size, StoreAddress(_store(job), job), job, "openmpi")


class _PmixStore:
    def __init__(self, job: str) -> None:
        self._key = f"coterie-{job}"
        self._lock = threading.Lock()  # The server takes one client for a rank at a time.
        self._keepalive: socket.socket | None = None  # Holds the last child's connection open.

    def post(self, value: str) -> None:
        if pmix := _running_client():
            pmix_client.post(pmix, self._key, value)
        else:
            self._delegate("post", value)

    def read(self, stale: str, seconds: float) -> str | None:
        if pmix := _running_client():
            return pmix_client.read(pmix, self._key)
        return self._delegate("read", stale, str(seconds)) or None

    def __str__(self) -> str:
        return "mpiexec's PMIx server"

    def _delegate(self, *request: str) -> str:
        command = [sys.executable, "-IS", pmix_client.__file__, _library(), self._key, *request]
        pipe, both = subprocess.PIPE, subprocess.STDOUT
        ours, theirs = socket.socketpair()
        with (
            theirs,
            self._lock,
            subprocess.Popen(command, stdin=theirs.fileno(), stdout=pipe, stderr=both) as child,
        ):
            assert child.stdout is not None
            dismiss = functools.partial(_dismiss, child, ours)
            atexit.register(dismiss)
            last_line = os.fsdecode(child.stdout.read()).removesuffix("\n").rpartition("\n")[2]
            atexit.unregister(dismiss)
            if self._keepalive is not None:
                self._keepalive.close()
            self._keepalive = ours
        if child.returncode:
            raise RuntimeError(last_line or f"its client ended with status {child.returncode}")
        return last_line


_store = functools.cache(_PmixStore)


def _dismiss(child: subprocess.Popen[bytes], keepalive: socket.socket) -> None:
    """To mpiexec, a rank that exits before its client has left has failed."""
    keepalive.shutdown(socket.SHUT_WR)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(EXIT_TIMEOUT)


def _running_client() -> ctypes.CDLL | None:
    try:
        pmix = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return None
    return pmix if pmix.PMIx_Initialized() else None


def _library() -> str:
    """The launcher's own copy, which is seldom on the loader's path."""
    places = []
    if daemon := processes.nearest_ancestor(_DAEMONS):
        places += processes.libraries("libpmix.so", daemon.pid)
    for variable in ("PMIX_PREFIX", "OPAL_PREFIX"):
        if prefix := settings.get(variable):
            places += [f"{prefix}/{folder}/{_LIBRARY}" for folder in ("lib", "lib/openmpi")]
    return next(filter(os.path.exists, places), _LIBRARY)


LAUNCHER = Launcher(
    lambda: bool(settings.get("OMPI_COMM_WORLD_RANK")),
    _rank_info,
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_FILE_LOCATION"),
    _DAEMONS,
)
