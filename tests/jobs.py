"""Runs programs under real launchers. Ranks say what they saw in a file, as output interleaves."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import textwrap

import pytest

PYTHON = sys.executable
COTERIE_RUN = [PYTHON, "-m", "coterie", "run", "-n"]
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
_MPI = pathlib.Path(__file__).parents[1] / "build" / "launchers"
_PATIENCE = 90
# The suite itself may run under a launcher.
_INHERITED = ("SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE")

_PRELUDE = """
import json, os, pathlib, signal, socket, subprocess, sys, time
import coterie
from coterie._bootstrap.environment import find_rank_info

SAID = f"{__file__}.said"  # Exit handlers no longer have __file__.

def say(*values):
    with open(SAID, "a") as file:
        file.write(json.dumps(values) + "\\n")

def census(world):
    "Says the launcher, this rank, its host's size, and every rank as the world gathers them."
    info = find_rank_info()
    ranks = world.all_gather(world.rank).tolist()
    say(info and info.launcher, world.rank, world.local_size, ranks)

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""

ONCE = "census(coterie.init())"
TWICE = """
for _ in range(2):
    with coterie.init() as world:
        census(world)
"""


def census(launcher, *hosts, times=1):
    """What `census` says in a job whose hosts have these numbers of consecutive ranks."""
    sizes = [size for size in hosts for _ in range(size)]
    ranks = list(range(len(sizes)))
    return sorted([[launcher, rank, sizes[rank], ranks] for rank in ranks] * times)


class Program:
    def __init__(self, path, source):
        path.write_text(_PRELUDE + textwrap.dedent(source))
        self.path = str(path)
        self.command = [PYTHON, self.path]
        self._said = pathlib.Path(f"{path}.said")
        self._said.touch()

    def said(self):
        return sorted(map(json.loads, self._said.read_text().splitlines()))


class Jobs(contextlib.ExitStack):
    """Stops on exit whatever it started."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_INHERITED)}
        self.env |= {"HOME": str(folder), "COTERIE_TIMEOUT": "60", "GLOO_SOCKET_IFNAME": "lo"}
        self.env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        self.env.pop("COTERIE_TOKEN", None)
        self._logs = {}

    def program(self, source, name="main"):
        return Program(self.folder / f"{name}.py", source)

    def start(self, *command, host=None, env=None):
        """`host` is a netns.Host."""
        log = self.folder / f"output{len(self._logs)}"
        with contextlib.chdir(self.folder), log.open("w") as output:
            process = subprocess.Popen(
                [*(host.prefix if host else []), *map(str, command)],
                env=self.env | {name: str(value) for name, value in (env or {}).items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._logs[process] = log
        self.callback(_stop, process)
        return process

    def finish(self, *processes):
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE)
            if process.returncode != 0:
                output = "\n".join(log.read_text() for log in self._logs.values())
                pytest.fail(f"{process.args} gave {process.returncode}\n{output}", pytrace=False)

    def run(self, *command, **options):
        self.finish(self.start(*command, **options))


def _stop(process):
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


class Mpi:
    """An MPI that `pip install --prefix build/launchers/NAME NAME mpi4py` has installed."""

    def __init__(self, name):
        self.name = name
        self._home = _MPI / name
        self._mpiexec = self._home / "bin" / "mpiexec"
        if not self._mpiexec.exists():
            pytest.skip(f"{self._mpiexec} is not installed; `make test` installs it")

    @property
    def mpi4py(self):
        """The environment in which a program can import it."""
        (packages,) = self._home.glob("lib*/python*/site-packages")
        path = f"{packages}:{os.environ.get('PYTHONPATH', '')}"
        return {"PYTHONPATH": path, "MPI4PY_LIBMPI": min(self._home.glob("lib/libmpi.so.*"))}

    def on_one_host(self, size):
        if self.name == "mpich":
            return [self._mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", size]
        return [self._mpiexec, "--oversubscribe", "--bind-to", "none", "-n", size]

    def in_allocation(self, size):
        return [self._mpiexec, "--bind-to", "none", "-n", size]

    def across(self, folder, slots):
        """`slots` maps each netns.Host to its number of ranks. Run it on the first."""
        shell = folder / "remote-shell"
        with contextlib.chdir(folder):
            cases = "".join(f"{host.name}) to='{' '.join(host.prefix)}';; " for host in slots)
        shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
            f'case "$1" in {cases}esac\nshift\nexec $to sh -c "$*"\n'
        )
        shell.chmod(0o755)
        hosts = ",".join(f"{host.name}:{count}" for host, count in slots.items())
        if self.name == "mpich":
            options = ["-launcher", "ssh", "-launcher-exec", shell, "-hosts", hosts]
        else:
            options = ["--prtemca", "plm_ssh_agent", shell, "--host", hosts, "--bind-to", "none"]
        return [self._mpiexec, *options, "-n", sum(slots.values())]
