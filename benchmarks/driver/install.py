"""Installs the MPI peers and compiles the bare loop, once, under build/peers."""

import importlib.metadata
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

from driver.report import progress

BENCHMARKS = Path(__file__).resolve().parents[1]
PEERS = BENCHMARKS.parent / "build" / "peers"

ISOLATED = "COMPARE_IS_ISOLATED"
"""Set once the run has left the network."""


class UnavailableError(Exception):
    """A contender or suite can't run on this machine. The message says why."""


def run(*command: str | Path, **env: str) -> str:
    """Return the output of a set-up command."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    except OSError as error:
        raise UnavailableError(f"can't run {command[0]}: {error.strerror}") from error
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"`{shlex.join(map(str, command))}` failed: {reason}")
    return done.stdout


def install_mpi(package: str) -> None:
    """Give a package its own environment, with mpi4py and the Python and NumPy that run Coterie."""
    _install(package, [package, "mpi4py", f"numpy=={np.__version__}"])


def install_mpi4jax() -> None:
    """It is compiled against Open MPI, and would be against CUDA if it found none in CUDA_ROOT."""
    try:
        jax = f"jax=={importlib.metadata.version('jax')}"
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError("jax is not installed in this environment") from None
    with tempfile.TemporaryDirectory() as empty:
        first = ["openmpi", "mpi4py", f"numpy=={np.__version__}", jax]
        _install("mpi4jax", first, ["mpi4jax", jax], CUDA_ROOT=empty)


def _install(name: str, *steps: list[str], **env: str) -> None:
    home = PEERS / name
    stamp, wanted = home / "built-for", f"{sys.version} numpy {np.__version__}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if ISOLATED in os.environ:
        raise UnavailableError(f"{name} could not be installed")
    progress(f"installing {name}")
    run(sys.executable, "-m", "venv", "--clear", home)
    for step in steps:
        run(home / "bin/pip", "install", *step, PATH=f"{home}/bin:{os.environ['PATH']}", **env)
    stamp.write_text(wanted)


def build_bare_loop() -> None:
    source = BENCHMARKS / "ranks" / "bare_loop.c"
    module = PEERS / "bare" / f"bare_loop{sysconfig.get_config_var('EXT_SUFFIX')}"
    if module.exists() and module.stat().st_mtime > source.stat().st_mtime:
        return
    progress("compiling the bare loop")
    module.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O3", "-march=native", "-funroll-loops", "-Wall", "-shared", "-fPIC"]
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    run(*compiler, *flags, *includes, source, "-o", module)
