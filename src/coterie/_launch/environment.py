"""The command line and the environment that ranks start with."""

from __future__ import annotations

import os
import socket
import subprocess
import sys

from coterie._bootstrap.launcher_socket import FIRST_EXTRA_FD
from coterie._bootstrap.launchers.own import JOB, MIN_RANKS, NEWCOMER
from coterie._system import settings
from coterie._system.cores import usable_cores

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")


def python_command(*arguments: str) -> list[str]:
    """Runs this interpreter unbuffered, with its present options such as -O and -W."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *options, "-u", *arguments]


def worker_command(module: str) -> list[str]:
    """Runs that module's `main` on the first extra descriptor, with this process's `sys.path`."""
    # The path comes first, since Coterie itself may be importable only through it.
    code = "import sys; _, *sys.path[:] = sys.argv; "
    code += f"from {module} import main; main({FIRST_EXTRA_FD})"
    return python_command("-c", code, *(entry for entry in sys.path if isinstance(entry, str)))


def job_environment(size: int, min_ranks: int | None) -> dict[str, str]:
    """What all ranks of a new job have in common."""
    env = dict(os.environ)
    # Every library falls back on OMP_NUM_THREADS, so setting the others would overrule the user.
    if not settings.get("OMP_NUM_THREADS"):
        threads = str(max(1, usable_cores() // size))
        env |= {name: settings.get(name, threads) for name in _THREAD_COUNTS}
    return env | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "COTERIE_TOKEN": os.urandom(32).hex(),
        JOB: os.urandom(16).hex(),
        MIN_RANKS: str(min_ranks or ""),
        "PYTHONUNBUFFERED": "1",
    }


def rank_environment(rank: int, newcomer: bool) -> dict[str, str]:
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), NEWCOMER: "1" * newcomer}


def _free_port() -> int:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])
    except OSError:  # There is no loopback interface, which Coterie itself can do without.
        return 29500
