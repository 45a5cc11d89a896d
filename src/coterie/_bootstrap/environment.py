"""Finds this process's seat in the environment that its launcher made."""

from __future__ import annotations

import os

from coterie._bootstrap import sockets
from coterie._bootstrap.venue import LocalVenue, Seat, TcpVenue


def find_seat() -> Seat | None:
    """None if no launcher started this process."""
    if "RANK" not in os.environ and "WORLD_SIZE" not in os.environ:
        return None
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if job := os.environ.get("_COTERIE_JOB"):
        return Seat(rank, size, LocalVenue(job), job, "coterie")
    if size == 1:
        return Seat(rank, size, LocalVenue(""), "", "environment")
    host, port = sockets.parse_address(f"{_setting('MASTER_ADDR')}:{_number('MASTER_PORT')}")
    return Seat(rank, size, TcpVenue(host, port), str(port), "environment")


def _setting(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise ValueError(
            f"{name} is not set. A launcher must set all of RANK, WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT, or else pass rank=, size= and address= to init."
        )
    return value


def _number(name: str) -> int:
    if not (value := _setting(name)).isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)
