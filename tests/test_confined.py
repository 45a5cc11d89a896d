"""A job in a container's conditions: not root, a small /dev/shm, one core, and no ptrace."""

import contextlib
import os
import pathlib
import secrets
import subprocess
import sys

import pytest
from polling import LONG, eventually

from coterie._system import cores

# A seccomp filter that refuses ptrace, process_vm_readv, process_vm_writev and pidfd_getfd.
CONFINE = """
import ctypes, os, platform, struct, sys

calls = {"x86_64": [101, 310, 311, 438], "aarch64": [117, 270, 271, 438]}[platform.machine()]
LOAD, IF_EQUAL, RETURN, REFUSE, ALLOW = 0x20, 0x15, 0x06, 0x50001, 0x7FFF0000
steps = [(LOAD, 0, 0, 0)]
for call in calls:
    steps += [(IF_EQUAL, 0, 1, call), (RETURN, 0, 0, REFUSE)]
steps.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0  # No new privileges.
assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""

JOB = """
import ctypes, os
import numpy as np
import coterie

space = os.statvfs("/dev/shm")
assert os.getuid() != 0 and space.f_blocks * space.f_frsize == 64 << 20
assert len(os.sched_getaffinity(0)) == 1 and ctypes.CDLL(None).ptrace(0, 0, 0, 0) == -1

world = coterie.init()
for x in np.empty(10 << 20), world.empty(10 << 20):  # Each is larger than /dev/shm.
    x[:] = world.rank
    assert (world.all_reduce(x, out=x) == 3).all()
for step in range(3):  # The second would be pulled from its sender's memory.
    sending = world.send(np.full(50_000, step), (world.rank + 1) % 3, async_op=True)
    assert (world.recv((world.rank - 1) % 3) == step).all()
    sending.wait()
with world.window(x) as window:
    window.fetch_add(1, 0)
    world.barrier()
print(world.broadcast(x[0]))
"""


def test_a_confined_job_is_right(tmp_path):
    if os.getuid() != 0 or subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("needs root, to mount /dev/shm and change user")
    (tmp_path / "job.py").write_text(JOB)
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    # That user may only read root's files, among which this Python may be.
    command += ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    command += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command += [sys.executable, "-c", CONFINE, "-m", "coterie", "run", "-n", "3", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] 6.0" for rank in range(3)]


ON_A_QUOTA = """
import os
import numpy as np
import coterie
from coterie._system import cores

assert cores.cpu_quota() == cores.usable_cores() == 1 and os.environ["OMP_NUM_THREADS"] == "1"
world = coterie.init()
assert world._planner.topology.crowded  # So no rank spins, and uses up the other's time.
assert all(world.all_reduce(step) == 2 * step for step in range(1000))
for x in np.empty(1 << 20), world.empty(1 << 20):
    x[:] = world.rank + 1
    assert (world.all_reduce(x, out=x) == 3).all()
print(world.broadcast(x[0]))
"""

ONE_CORE = [  # In cgroups of version 2, and of version 1.
    {"cpu.max": "100000 100000"},
    {"cpu.cfs_period_us": "100000", "cpu.cfs_quota_us": "100000"},
]


def inside(cgroup):
    """Put before a command, to run it in that cgroup."""
    return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"]


def members_of(cgroup):
    return list(map(int, (cgroup / "cgroup.procs").read_text().split()))


def limit_to_one_core(cgroup):
    """False if it has no CPU controller, or may not be entered."""
    for settings in ONE_CORE:
        if all((cgroup / name).exists() for name in settings):
            for name, value in settings.items():
                (cgroup / name).write_text(value)
            return subprocess.run([*inside(cgroup), "true"], timeout=LONG).returncode == 0
    return False


def remove(cgroup):
    eventually(lambda: not members_of(cgroup), LONG)
    cgroup.rmdir()


@pytest.fixture
def one_core():
    """A new, empty cgroup beneath this process's own, with a quota of one core."""
    with contextlib.ExitStack() as cleanup:
        found = []
        with contextlib.suppress(OSError):
            found = list(map(pathlib.Path, cores._cpu_cgroups("/proc/self")))
        for parent in found:
            cgroup = parent / f"coterie-test-{secrets.token_hex(8)}"
            try:
                if os.getpid() not in members_of(parent):
                    continue
                cgroup.mkdir()
                cleanup.callback(remove, cgroup)
                if not limit_to_one_core(cgroup):
                    continue
            except OSError:
                continue
            yield cgroup
            return
    pytest.skip("may not make a cgroup with a CPU quota beneath its own")


def test_a_job_under_a_quota_of_one_core_is_right(one_core, tmp_path, monkeypatch):
    if cores.usable_cores() < 2:
        pytest.skip("has one core already, so the quota would change nothing")
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.delenv(name)
    (tmp_path / "job.py").write_text(ON_A_QUOTA)
    command = [*inside(one_core), sys.executable, "-m", "coterie", "run", "-n", "2", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(done.stdout.splitlines()) == ["[0] 3.0", "[1] 3.0"]
    counters = dict(map(str.split, (one_core / "cpu.stat").read_text().splitlines()))
    assert int(counters["nr_periods"]) > 0  # The kernel has held the job to it.
