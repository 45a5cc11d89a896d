"""This process's ancestors, as /proc shows them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    start: int  # In ticks since boot. With the pid, it tells processes of two containers apart.

    def read(self, entry: str) -> str | None:
        """None if the process is gone, or another user's."""
        return _read(self.pid, entry)

    def environment(self) -> dict[str, str] | None:
        """What it was started with."""
        if (text := self.read("environ")) is None:
            return None
        return dict(entry.partition("=")[::2] for entry in text.split("\0"))


def ancestors() -> Iterator[Process]:
    """From the parent upwards."""
    pid = os.getppid()
    while pid and (status := _read(pid, "stat")):
        name, _, rest = status.partition("(")[2].rpartition(")")
        fields = rest.split()
        yield Process(pid, name, int(fields[19]))
        pid = int(fields[1])


def nearest(names: tuple[str, ...]) -> Process | None:
    return next((process for process in ancestors() if process.name in names), None)


def _read(pid: int, entry: str) -> str | None:
    try:
        with open(f"/proc/{pid}/{entry}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return None
