"""PMIx's name service, through libpmix: the wire format is private.

It is also a program, and imports nothing of Coterie's so as to start quickly:

    pmix_client.py LIBRARY KEY post VALUE
    pmix_client.py LIBRARY KEY read STALE SECONDS

Its standard input is a Unix socket, which the caller keeps open afterwards: see `_leave`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
import time

_STRING = 3  # PMIX_STRING
_NOT_FOUND = -46  # PMIX_ERR_NOT_FOUND
_NO_DIRECTIVES = (None, ctypes.c_size_t(0))
_ONE = ctypes.c_size_t(1)
_LIFETIME = 60
_LONGER_THAN_A_REPLY = 4096


# These layouts are part of the PMIx standard's ABI.
class _Proc(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint16),
        ("string", ctypes.c_char_p),
        ("rest_of_union", ctypes.c_char * 16),
    )


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


class _Published(ctypes.Structure):
    _fields_ = (("proc", _Proc), ("key", ctypes.c_char * 512), ("value", _Value))


def post(pmix: ctypes.CDLL, key: str, value: str) -> None:
    if read(pmix, key) is not None:
        keys = (ctypes.c_char_p * 2)(key.encode(), None)
        _check(pmix, "PMIx_Unpublish", pmix.PMIx_Unpublish(keys, *_NO_DIRECTIVES))
    info = _Info(key.encode(), 0, _Value(_STRING, value.encode()))
    _check(pmix, "PMIx_Publish", pmix.PMIx_Publish(ctypes.byref(info), _ONE))


def read(pmix: ctypes.CDLL, key: str) -> str | None:
    found = _Published(key=key.encode())
    status = pmix.PMIx_Lookup(ctypes.byref(found), _ONE, *_NO_DIRECTIVES)
    if status == _NOT_FOUND:
        return None
    _check(pmix, "PMIx_Lookup", status)
    return str(found.value.string.decode()) if found.value.type == _STRING else None


def _check(pmix: ctypes.CDLL, call: str, status: int) -> None:
    if status:
        pmix.PMIx_Error_string.restype = ctypes.c_char_p
        raise RuntimeError(f"{call} failed with {pmix.PMIx_Error_string(status).decode()}")


def _read_fresh(pmix: ctypes.CDLL, key: str, stale: str, seconds: float) -> str:
    """Gives up early when standard input closes."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while (value := read(pmix, key) or "") in ("", stale):
        left = deadline - time.monotonic()
        if left <= 0 or select.select([0], [], [], min(pause, left))[0]:
            break
        pause = min(pause * 1.5, 0.25)
    return value


def _leave(pmix: ctypes.CDLL) -> None:
    """PMIx_Finalize, but the connection stays open for as long as the caller's end of stdin does.

    The server replies before it notes that a client has finalized. If it sees the connection end
    in between, it counts the rank as dead, and a later MPI_Init on that host hangs. The library
    hangs up as soon as it has the reply, so the reply is kept from it.
    """
    finalize = threading.Thread(target=pmix.PMIx_Finalize, args=_NO_DIRECTIVES, daemon=True)
    connection = _connection()
    if connection is None:
        return finalize.run()
    with contextlib.suppress(OSError):  # The caller may be gone.
        socket.send_fds(socket.socket(fileno=os.dup(0)), [b"."], [connection.fileno()])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _LONGER_THAN_A_REPLY)
    finalize.start()
    while finalize.is_alive():
        with contextlib.suppress(BlockingIOError):
            connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return
        finalize.join(0.001)


def _connection() -> socket.socket | None:
    """The library's, which is this program's only TCP socket."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found = socket.socket(fileno=os.dup(descriptor))
            if found.family != socket.AF_UNIX and found.type == socket.SOCK_STREAM:
                return found
    return None


def _main(library: str, key: str, verb: str, value: str, seconds: str = "0") -> None:
    # mpiexec fails the job if a client of its server ends without PMIx_Finalize.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.alarm(_LIFETIME)
    pmix = ctypes.CDLL(library)
    _check(pmix, "PMIx_Init", pmix.PMIx_Init(ctypes.byref(_Proc()), *_NO_DIRECTIVES))
    try:
        if verb == "post":
            post(pmix, key, value)
        else:
            value = _read_fresh(pmix, key, value, float(seconds))
    finally:
        _leave(pmix)
    print(value)


if __name__ == "__main__":
    _main(*sys.argv[1:])
