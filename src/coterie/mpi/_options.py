"""mpi4py's `rc`."""

from __future__ import annotations

from typing import Any


class Rc:
    """Options to set before `MPI` is imported. Only `initialize` and `errors` have an effect.

    The others tune an MPI library: every level of threads is supported here, a process always ends
    its part of the job, and a receive needs no buffer size.
    """

    initialize = True
    errors = "exception"
    threads = True
    thread_level = "multiple"
    finalize: bool | None = None
    fast_reduce = True
    recv_mprobe = True
    irecv_bufsz = 32768

    def __call__(self, **options: Any) -> None:
        for name, value in options.items():
            if not hasattr(self, name):
                raise TypeError(f"rc has no option {name!r}")
            setattr(self, name, value)


rc = Rc()
