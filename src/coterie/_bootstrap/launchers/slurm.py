"""Slurm's srun.

It has nowhere to publish an address unless a cluster has set up an MPI plug-in. But every task
knows the step's nodes and its id, so rank 0 takes the first free port of a series made from that.
"""

from __future__ import annotations

import errno
import hashlib
import itertools
import os
import re
import socket
import subprocess
from collections.abc import Iterator

from coterie._bootstrap import sockets
from coterie._bootstrap.launchers import Launcher, number, probing, setting
from coterie._bootstrap.rank_info import LocalAddress, RankInfo, single_rank_info
from coterie._errors import CoterieError
from coterie._system import processes, settings

PORTS = range(20000, 30000)  # Below Kubernetes' node ports and the kernel's ephemeral ones.
_TRIES = 8
_DAEMONS = ("slurmstepd",)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
# From here up, ids mark a batch script, salloc's shell, or a login adopted by the job.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

_NAME = r"(?:[^\[\],\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def expand(nodes: str) -> Iterator[str]:
    """The names in a compressed list such as "gpu[08-10,12],rack[1-2]n[1-4]-ib,login"."""
    if not re.fullmatch(rf"{_NAME}(?:[,\s]+{_NAME})*", nodes.strip()):
        raise ValueError(f"{nodes!r} is not a list of Slurm nodes")
    for name in re.findall(_NAME, nodes):
        parts = re.split(r"[\[\]]", name)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for low, _, high in (each.partition("-") for each in ranges.split(",")):
        if int(high or low) < int(low):
            raise ValueError(f"the range {low}-{high} of Slurm nodes runs backwards")
        numbers += [str(n).zfill(len(low)) for n in range(int(low), int(high or low) + 1)]
    return numbers


def is_one_task() -> bool:
    return _size() == 1


def _in_step() -> bool:
    step = settings.get(_either("SLURM_STEP_ID", "SLURM_STEPID"))
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return False
    # A script that a task submitted inherits that task's variables.
    daemon = processes.nearest_ancestor(_DAEMONS)
    return daemon is None or ".batch]" not in processes.command_line(daemon.pid)


def _in_interactive_shell() -> bool:
    """Whether the step's task is a shell that was given a terminal, and no script or command."""
    if not settings.get("SLURM_PTY_PORT"):
        return False
    inside = list(itertools.takewhile(lambda p: p.name not in _DAEMONS, processes.ancestors()))
    if not inside or inside[-1].name not in _SHELLS:
        return False
    arguments = processes.command_line(inside[-1].pid).split("\0")[1:-1]
    return all(each.startswith("-") for each in arguments)


def _size() -> int:
    return number(_either("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"))


def _either(name: str, older: str) -> str:
    return older if settings.get(older) and not settings.get(name) else name


def _rank_info() -> RankInfo:
    rank, size = number("SLURM_PROCID"), _size()
    if size == 1:
        return single_rank_info(rank, "slurm")
    if _in_interactive_shell():
        raise CoterieError(
            f"this program was typed into the shell of `srun --pty`, which is task {rank} of "
            f"{size}, and no other task will run it. Start it on all of them with "
            "`srun --overlap`, or start the shell with `-n 1`."
        )
    step = setting(_either("SLURM_STEP_ID", "SLURM_STEPID"))
    job = f"Slurm step {setting(_either('SLURM_JOB_ID', 'SLURM_JOBID'))}.{step}"
    nodes = list(dict.fromkeys(expand(setting(_either("SLURM_STEP_NODELIST", "SLURM_NODELIST")))))
    if len(nodes) == 1:
        return RankInfo(rank, size, LocalAddress(f"{job} {nodes[0]}"), job, "slurm")
    # Every other distribution starts with the first node.
    arbitrary = settings.get("SLURM_DISTRIBUTION").startswith("arbitrary")
    return RankInfo(rank, size, StepAddress(job, nodes if arbitrary else nodes[:1]), job, "slurm")


class StepAddress:
    """Rank 0 is on one of `nodes`, at one of `ports`."""

    def __init__(self, job: str, nodes: list[str]) -> None:
        digest = hashlib.sha256(job.encode()).digest()
        self.ports = [PORTS[int.from_bytes(digest[i::_TRIES]) % len(PORTS)] for i in range(_TRIES)]
        self._job = job
        self._nodes = nodes
        self._addresses: dict[str, list[str]] = {}

    def listen(self) -> socket.socket:
        for port in self.ports:
            try:
                return sockets.listen_tcp(probing.bound_to(self._nodes[0]), port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise CoterieError(f"rank 0 of {self} can't listen: {error}") from None
        raise CoterieError(f"rank 0 of {self} can't listen: the ports {self.ports} are all taken")

    def connect(self, timeout: float) -> socket.socket:
        for node in self._nodes:
            if node not in self._addresses:
                self._addresses[node] = _addresses(node, timeout)
        addresses = list(itertools.chain(*self._addresses.values()))
        places = [(address, port) for port in self.ports for address in addresses]
        return probing.connect_to_rank_0(places, self._job, timeout)

    def __str__(self) -> str:
        return self._job + (f" on {self._nodes[0]}" if len(self._nodes) == 1 else "")


def _addresses(node: str, timeout: float) -> list[str]:
    """A node's name need not be a host's. The controller knows, but is shared, so it comes last."""
    try:
        return sockets.resolve(node)
    except OSError as error:
        failure = OSError(f"the node name {node} doesn't resolve ({error})")
    try:
        command = ["scontrol", "--oneliner", "show", "node", node]
        done = subprocess.run(command, capture_output=True, timeout=max(timeout, 1.0))
    except (OSError, subprocess.TimeoutExpired):
        raise failure from None
    if address := re.search(rb"\bNodeAddr=(\S+)", done.stdout):
        return sockets.resolve(os.fsdecode(address[1]))
    raise failure


LAUNCHER = Launcher(
    _in_step, _rank_info, ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"), _DAEMONS
)
