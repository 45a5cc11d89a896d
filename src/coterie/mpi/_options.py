"""mpi4py's `rc`."""

from __future__ import annotations

import os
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

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(self, name):
            raise TypeError(f"rc has no option {name!r}")
        super().__setattr__(name, value)

    def __call__(self, **options: Any) -> None:
        for name, value in options.items():
            setattr(self, name, value)

    def _read_environment(self) -> None:
        """As in mpi4py, a variable prevails over what the program has set."""
        if text := os.environ.get("MPI4PY_RC_INITIALIZE"):
            self.initialize = text.lower() not in ("0", "false", "no", "n", "off")
        self.errors = os.environ.get("MPI4PY_RC_ERRORS") or self.errors


rc = Rc()
