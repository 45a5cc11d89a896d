"""Looking at other processes from a test."""

import os
import select

from faulting import is_alive

# Leaves a child, a child in a session of its own, and an orphaned daemon. Prints their pids,
# its own and its parent's.
BREED = """
def breed():
    import subprocess
    child = subprocess.Popen(["sleep", "100"])
    loner = subprocess.Popen(["sleep", "100"], start_new_session=True)
    daemon = subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True)
    print(os.getppid(), os.getpid(), child.pid, loner.pid, int(daemon))
"""


def alive(pids):
    return list(filter(is_alive, pids))


def numbers(text):
    return [int(word) for word in text.split() if word.isdigit()]


def read_lines(process, count):
    """Exactly `count` lines, leaving the rest for `communicate`."""
    data = b""
    for _ in range(count):
        data += read_until(process.stdout.fileno(), b"\n")
    return data.decode()


def read_until(fd, ending):
    data = b""
    while not data.endswith(ending):
        assert select.select([fd], [], [], 30)[0], f"no {ending!r} after {data!r}"
        byte = os.read(fd, 1)
        assert byte, f"the stream ended after {data!r}"
        data += byte
    return data
