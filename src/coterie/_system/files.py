"""Descriptors that have no name, and the limits on what a process may hold."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import weakref
from typing import IO

_SIZES = {
    "address space": resource.RLIMIT_AS,
    "file size": resource.RLIMIT_FSIZE,  # It applies to shared memory too.
    "locked memory": resource.RLIMIT_MEMLOCK,
}


def memory_file() -> IO[bytes]:
    """A file with no name, for handing a pickle to another process as a descriptor."""
    return open(os.memfd_create("coterie-pickle"), "w+b")


def make_segment(label: str, size: int) -> int:
    """A descriptor of memory whose pages are reserved only once they are written to."""
    segment = os.memfd_create(label)
    os.ftruncate(segment, size)
    return segment


def is_segment(fd: int, label: str) -> bool:
    try:
        return os.readlink(f"/proc/self/fd/{fd}").startswith(f"/memfd:{label}")
    except (FileNotFoundError, PermissionError):
        return False


class Bell:
    """`fd` is readable from `ring` until `silence`."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):  # Another thread was first.
            os.eventfd_read(self.fd)


def size_limits() -> dict[str, float]:
    """The limits that are in bytes, by name. Infinity stands for none."""
    limits = {name: resource.getrlimit(kind)[0] for name, kind in _SIZES.items()}
    return {name: math.inf if n == resource.RLIM_INFINITY else n for name, n in limits.items()}


def descriptor_limits() -> tuple[int, int]:
    """The present one, and the most that it can be raised to."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)


def make_room_for(descriptors: int) -> None:
    """Raise the limit, which is often 1,024, if that many more would reach it."""
    soft, hard = descriptor_limits()
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:
        used = soft
    wanted = min(used + descriptors, hard)
    if wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
