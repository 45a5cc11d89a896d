"""Hydra, the mpiexec of MPICH and its relatives, which speaks PMI-1 on an inherited socket.

Rank 0's address goes through Hydra's name service. Its key-value store would need a barrier, which
can't be left at a deadline and can't tell who is missing. MPI may use the same socket before and
after: each request has one reply, so nothing is left in it.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import select
import stat
import threading

from coterie._bootstrap.launchers import Launcher, number, plain
from coterie._bootstrap.launchers.store import EXIT_TIMEOUT, REQUEST_TIMEOUT, StoreAddress
from coterie._bootstrap.rank_info import LocalAddress, RankInfo, single_rank_info
from coterie._errors import CoterieError
from coterie._system import processes, settings

_MARKS = ("PMI_FD", "PMI_RANK", "PMI_SIZE")
_DAEMONS = ("hydra_pmi_proxy",)


def _shows() -> bool:
    # `srun --mpi=pmi2` sets the same variables, and this one, but has no name service for PMI-1.
    if settings.get("PMI_JOBID") and not settings.get("MPI_LOCALNRANKS"):
        return False
    return all(map(settings.get, _MARKS))


def _rank_info() -> RankInfo:
    rank, size = number("PMI_RANK"), number("PMI_SIZE")
    if size == 1:
        return single_rank_info(rank, "mpich")
    if settings.get("MPI_LOCALNRANKS") == str(size) and (
        proxy := processes.nearest_ancestor(_DAEMONS)
    ):
        job = f"hydra {proxy.pid} {proxy.start}"
        return RankInfo(rank, size, LocalAddress(job), job, "mpich")
    if not _is_inherited_socket(fd := number("PMI_FD")):
        raise CoterieError(
            f"mpiexec's socket (PMI_FD={fd}) is closed, so this rank can't find the others. Call "
            f"init before MPI_Finalize, in the process that mpiexec started. {plain.ADVICE}"
        )
    return RankInfo(rank, size, StoreAddress(_store(fd), "hydra"), "hydra", "mpich")


class _HydraStore:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._service = ""
        self._posted = False

    def post(self, value: str) -> None:
        with self._lock:
            service = self._open()
            if self._posted:
                self._ask(f"cmd=unpublish_name service={service}")
            reply = self._ask(f"cmd=publish_name service={service} port={value}")
            if reply.get("rc", "0") != "0":
                raise RuntimeError(f"it refused to publish a name: {reply.get('msg')}")
            self._posted = True

    def read(self, stale: str, seconds: float) -> str | None:
        with self._lock:
            reply = self._ask(f"cmd=lookup_name service={self._open()}")
        return reply.get("port") if reply.get("rc", "0") == "0" else None

    def __str__(self) -> str:
        return "mpiexec's name service"

    def _open(self) -> str:
        if not self._service:
            if not _mpi_has_started():
                self._ask("cmd=init pmi_version=1 pmi_subversion=1")
                atexit.register(self._finalize, os.getpid(), os.fstat(self._fd).st_ino)
            self._service = f"coterie-{self._ask('cmd=get_my_kvsname')['kvsname']}"
        return self._service

    def _finalize(self, pid: int, inode: int) -> None:
        """Hydra kills the job if a rank that spoke to it leaves without this. MPI sends its own."""
        if os.getpid() != pid or _mpi_has_started():
            return
        with contextlib.suppress(OSError):
            if os.fstat(self._fd).st_ino == inode and self._lock.acquire(timeout=EXIT_TIMEOUT):
                self._ask("cmd=finalize", EXIT_TIMEOUT)

    def _ask(self, request: str, timeout: float = REQUEST_TIMEOUT) -> dict[str, str]:
        os.write(self._fd, f"{request}\n".encode())
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        reply = b""
        while not reply.endswith(b"\n"):
            if not poller.poll(timeout * 1000):
                raise TimeoutError(f"no reply to {request!r}")
            if not (data := os.read(self._fd, 4096)):
                raise ConnectionError(f"it hung up after {request!r}")
            reply += data
        return dict(word.partition("=")[::2] for word in reply.decode().split())


_store = functools.cache(_HydraStore)


def _is_inherited_socket(fd: int) -> bool:
    """Once it is closed, its number may be that of one of the program's own."""
    try:
        return stat.S_ISSOCK(os.fstat(fd).st_mode) and os.get_inheritable(fd)
    except OSError:
        return False


def _mpi_has_started() -> bool:
    """Whether the program has loaded an MPI library and called MPI_Init."""
    for path in processes.libraries("libmpi"):
        with contextlib.suppress(OSError, AttributeError):
            flag = ctypes.c_int()
            ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
            if flag.value:
                return True
    return False


LAUNCHER = Launcher(_shows, _rank_info, _MARKS, _DAEMONS)
