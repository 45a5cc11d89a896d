"""A job in a container's conditions: not root, a small /dev/shm, one core, and no ptrace."""

import os
import subprocess
import sys

import pytest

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
