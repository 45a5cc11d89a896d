"""Finds this user's ranks on this host. They register nowhere, so nothing is left when they die."""

from __future__ import annotations

import contextlib
import os
import re

_LISTENS = 0x10000


def local_ranks() -> dict[str, int]:
    """The name of each one's socket, and its pid.

    Anyone can take a name, so one counts only if a process of this user holds the socket.
    """
    names = _listeners()
    found: dict[str, int] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc") if names else []):
        with contextlib.suppress(OSError):  # It has just exited, or can't be looked into.
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                found |= {names[each]: int(pid) for each in _descriptors(pid) if each in names}
    return found


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped a process on this host."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    except OSError:
        return False


def _listeners() -> dict[str, str]:
    """Names like a rank's, by what a descriptor of that socket links to."""
    like_a_rank = re.compile(f"@coterie-{os.geteuid()}-rank-[0-9a-f]{{32}}")
    with open("/proc/net/unix", errors="replace") as table:
        rows = [row for row in map(str.split, table) if len(row) == 8]
    return {
        f"socket:[{inode}]": name[1:]
        for _, _, _, flags, _, _, inode, name in rows
        if like_a_rank.fullmatch(name) and flags == f"{_LISTENS:08X}"
    }


def _descriptors(pid: str) -> list[str]:
    targets = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return targets
