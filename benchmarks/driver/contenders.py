"""Who competes, and how each is installed and started.

Every launcher is told to leave its ranks unbound: they bind themselves, all in the same way.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from driver.builds import Build, Revision
from driver.install import PEERS, UnavailableError, build_bare_loop, install_mpi, install_mpi4jax
from driver.job import Job


@dataclass(frozen=True)
class Contender:
    label: str
    library: str
    install: Callable[[], None]
    launch: Callable[[Job, bool], None]
    """Starts the job's ranks; the flag asks for TCP instead of shared memory."""
    python: str = sys.executable
    """For a build of Coterie, the interpreter that has it."""


def _crowded(job: Job) -> bool:
    return job.size > len(os.sched_getaffinity(0))


def _need(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UnavailableError(f"{module} is not installed in this environment")


def _coterie(python: str, job: Job, tcp: bool, options: Iterable[str] = ()) -> None:
    command = [python, "-m", "coterie", "run", *options, "-n", str(job.size)]
    job.launch(command, {"COTERIE_TRANSPORT": "tcp" if tcp else "shm"})


def _mpiexec(job: Job, package: str, options: str, env: dict[str, str]) -> None:
    programs = PEERS / package / "bin"
    command = [f"{programs}/mpiexec", *options.split(), "-n", str(job.size), f"{programs}/python"]
    job.launch(command, {"PATH": f"{programs}:{os.environ['PATH']}", **env})


def _open_mpi(job: Job, tcp: bool, home: str = "openmpi") -> None:
    options = f"--oversubscribe --bind-to none --mca mpi_yield_when_idle {_crowded(job):d}"
    if tcp:
        options += " --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo"
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    _mpiexec(job, home, options, env)


def _mpich(job: Job, tcp: bool) -> None:
    _mpiexec(job, "mpich", "-launcher fork -hosts 127.0.0.1", {})


def _intel_mpi(job: Job, tcp: bool) -> None:
    env = {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "0"}
    _mpiexec(job, "impi-rt", "-launcher fork -hosts 127.0.0.1", env)


def launch_torch(job: Job, tcp: bool = False, python: str = sys.executable) -> None:
    for rank in range(job.size):
        env = {"RANK": str(rank), "WORLD_SIZE": str(job.size), "GLOO_SOCKET_IFNAME": "lo"}
        job.launch([python], env)


def _bare(job: Job, tcp: bool) -> None:
    with open(os.memfd_create("bare-loop"), "rb") as memory:
        env = {"BARE_LOOP_FD": str(memory.fileno()), "PYTHONPATH": str(PEERS / "bare")}
        for rank in range(2):
            job.launch([sys.executable], {"RANK": str(rank), **env}, [memory.fileno()])


def _other_build(label: str, build: Build) -> Contender:
    return Contender(label, _COTERIE, build.install, partial(_coterie, build.python), build.python)


BASELINE = "baseline"
"""The build that `--baseline` names. It competes wherever Coterie does."""
EARLIER = "ea14fb5"
"""The revision that the targets of `layered` are set against."""
LAYER = "layer"
"""Coterie, running what was written for mpi4py."""

_COTERIE, _MPI = "ranks.with_coterie:Coterie", "ranks.with_mpi:Mpi"
CONTENDERS = {
    "coterie": Contender(
        "Coterie", _COTERIE, partial(_need, "coterie"), partial(_coterie, sys.executable)
    ),
    LAYER: Contender(
        "coterie.mpi",
        _MPI,
        partial(_need, "coterie"),
        partial(_coterie, sys.executable, options=["--mpi4py"]),
    ),
    EARLIER: _other_build(f"Coterie at {EARLIER}", Revision(EARLIER)),
    "openmpi": Contender("Open MPI", _MPI, partial(install_mpi, "openmpi"), _open_mpi),
    "mpich": Contender("MPICH", _MPI, partial(install_mpi, "mpich"), _mpich),
    "intel": Contender("Intel MPI", _MPI, partial(install_mpi, "impi-rt"), _intel_mpi),
    "mpi4jax": Contender(
        "mpi4jax", "ranks.with_jax:Mpi4jax", install_mpi4jax, partial(_open_mpi, home="mpi4jax")
    ),
    "gloo": Contender("Gloo", "ranks.with_gloo:Gloo", partial(_need, "torch"), launch_torch),
    "bare": Contender("bare loop", "ranks.with_bare:Bare", build_bare_loop, _bare),
}
MPIS = ("openmpi", "mpich", "intel")


def add_baseline(build: Build) -> None:
    CONTENDERS[BASELINE] = _other_build(BASELINE, build)


@contextlib.contextmanager
def started(names: Iterable[str], ranks: int, worker: str) -> Iterator[dict[str, Job]]:
    """Start a job over shared memory for each contender. Its library is the worker's argument."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name in names:
            contender = CONTENDERS[name]
            jobs[name] = stack.enter_context(Job(contender.label, ranks, worker, contender.library))
            contender.launch(jobs[name], False)
        yield jobs
