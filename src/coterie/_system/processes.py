"""Processes, as /proc shows them. One that is gone, or another user's, shows nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    name: str
    start: int  # In ticks since boot. With the pid, it tells processes of two containers apart.


def ancestors() -> Iterator[Process]:
    """From the parent upwards."""
    pid = os.getppid()
    while pid and (status := _status(pid)):
        yield Process(pid, status[0], int(status[20]))
        pid = int(status[2])


def descendants(pid: int) -> list[int]:
    children = [each for each in of_this_user() if (_status(each) or [""] * 3)[2] == str(pid)]
    return [each for child in children for each in (child, *descendants(child))]


def nearest_ancestor(names: tuple[str, ...]) -> Process | None:
    return next((process for process in ancestors() if process.name in names), None)


def of_this_user() -> list[int]:
    pids = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                pids.append(int(pid))
    return pids


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped it."""
    status = _status(pid)
    return status is not None and status[1] in ("T", "t")


def command_line(pid: int) -> str:
    return _read(pid, "cmdline") or ""


def environment(pid: int) -> dict[str, str] | None:
    """What it was started with."""
    if (text := _read(pid, "environ")) is None:
        return None
    return dict(entry.partition("=")[::2] for entry in text.split("\0"))


def libraries(name: str, pid: int | str = "self") -> list[str]:
    """The paths of those that it has loaded whose names begin with `name`."""
    lines = (_read(pid, "maps") or "").splitlines()
    return list(dict.fromkeys(line.split(maxsplit=5)[-1] for line in lines if f"/{name}" in line))


def open_files(pid: int) -> list[str]:
    """What its descriptors link to."""
    targets = []
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return targets


def _status(pid: int) -> list[str] | None:
    """The fields of its `stat` from the name on. The name may hold blanks and brackets."""
    if not (text := _read(pid, "stat")):
        return None
    name, _, rest = text.partition("(")[2].rpartition(")")
    return [name, *rest.split()]


def _read(pid: int | str, entry: str) -> str | None:
    try:
        with open(f"/proc/{pid}/{entry}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return None
