"""One module for each launcher: how to recognise it, and where its ranks meet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from coterie._bootstrap.rank_info import RankInfo
from coterie._system import settings


@dataclass(frozen=True)
class Launcher:
    """`marks` are variables that differ between its jobs, `daemons` the parents of its tasks."""

    shows: Callable[[], bool]
    rank_info: Callable[[], RankInfo]
    marks: tuple[str, ...]
    daemons: tuple[str, ...] = ()


def setting(name: str) -> str:
    if not (value := settings.get(name)):
        raise ValueError(
            f"{name} is not set, though the launcher's other variables are. Pass its whole "
            "environment on to each rank, or else pass rank=, size= and address= to init."
        )
    return value


def number(name: str) -> int:
    if not (value := setting(name)).isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)
