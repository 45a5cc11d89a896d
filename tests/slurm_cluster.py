"""A private Slurm cluster, whose nodes are network namespaces and whose files are temporary."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import tempfile

import netns
import pytest
from jobs import Jobs
from polling import LONG, eventually

_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sbatch", "salloc", "sinfo", "scontrol")

# The last node's name is no host's.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0(10.77.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MpiDefault=none
MailProg=/bin/true
NodeName=node[0-1] NodeAddr=10.77.0.[1-2] CPUs=8
NodeName=alias NodeHostname=node2 NodeAddr=10.77.0.3 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def slurm_cluster():
    """Gives the hosts, and the environment that Slurm's commands need there."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"Slurm is not installed: there is no {missing[0]}")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(netns.Network(3)).hosts
        home = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        home.chmod(0o755)
        (home / "slurm.conf").write_text(_CONFIGURATION.format(home=home))
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        env = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": _PATH}
        daemons = stack.enter_context(Jobs(home))
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        socket = home / "munge.socket"
        daemons.start("munged", "--foreground", "--force", f"--socket={socket}", *files, env=env)
        eventually(socket.exists, LONG)
        daemons.start("slurmctld", "-D", host=hosts[0], env=env)
        for host, name in zip(hosts, ["node0", "node1", "alias"], strict=True):
            (home / name).mkdir()
            daemons.start("slurmd", "-D", "-N", name, host=host, env=env)

        def all_are_idle():
            command = [*hosts[0].prefix, "sinfo", "--noheader", "--format=%D %t"]
            return subprocess.run(command, env=env, capture_output=True).stdout == b"3 idle\n"

        eventually(all_are_idle, LONG)
        yield hosts, env
